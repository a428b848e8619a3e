"""Rows of a matrix that came quantised, on their way from a file to a back end."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from sooner.backends.block_formats import CHUNK, EXPONENT, BlockFormat, Plane
from sooner.backends.gguf_types import GGUF_FORMATS
from sooner.backends.quantise import GROUP


@dataclass(frozen=True, eq=False)
class Blocks:
    stored: BlockFormat
    arrays: Mapping[str, torch.Tensor]
    """Each has a row for each row: "raw", a GGUF type's bytes; or "codes", one in each byte, and the planes."""
    groups: torch.Tensor
    """The stored groups of 32 columns that make up a row."""
    inputs: int

    @classmethod
    def from_gguf(cls, type_name: str, raw: torch.Tensor) -> "Blocks":
        """`raw` is uint8, with a row of whole blocks for each row. It is not copied."""
        import gguf

        size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
        if raw.shape[1] % block_bytes:
            raise ValueError(f"rows of {raw.shape[1]} bytes are not whole blocks of {type_name}")
        inputs = raw.shape[1] // block_bytes * size
        return cls(GGUF_FORMATS[type_name], {"raw": raw}, torch.arange(inputs // GROUP), inputs)

    @classmethod
    def from_planes(cls, format: BlockFormat, codes: torch.Tensor, **planes: torch.Tensor) -> "Blocks":
        """`codes` is uint8. A plane has a row for each row, or one for all, and likewise a column for each span."""
        rows, inputs = codes.shape
        if format.codes == "fp8" and (codes & 127).max() == 127:  # The kernels would take it for 480.
            raise ValueError("a weight is NaN")
        arrays = {"codes": functional.pad(codes, (0, -inputs % GROUP)) if inputs % GROUP else codes}
        for name, (dtype, span) in format.planes.items():
            if planes[name].dtype != dtype:
                raise ValueError(f"the {name} of {format} must be {dtype}")
            arrays[name] = planes[name].expand(rows, -(-arrays["codes"].shape[1] // span))
        return cls(format, arrays, torch.arange(-(-inputs // GROUP)), inputs)

    @classmethod
    def from_groups(cls, format: BlockFormat, codes: torch.Tensor, group: int, **planes: torch.Tensor) -> "Blocks":
        """As `from_planes`, with a column for every `group` inputs. `grouped_format` gives the format."""
        places = torch.arange(0, codes.shape[1], format.scales.span) // group
        return cls.from_planes(format, codes, **{name: plane[:, places] for name, plane in planes.items()})

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, rows: slice | torch.Tensor) -> "Blocks":
        return replace(self, arrays={name: array[rows] for name, array in self.arrays.items()})

    def columns(self, kept: range) -> "Blocks":
        """They must start at a multiple of 32."""
        if kept.start % GROUP or not 0 <= kept.start < kept.stop <= self.inputs:
            raise ValueError(f"quantised rows cannot be cut to {kept}")
        return replace(self, groups=self.groups[kept.start // GROUP : -(-kept.stop // GROUP)], inputs=len(kept))

    def gather_groups(self, groups: Sequence[int] | torch.Tensor) -> "Blocks":
        """These groups of 32 columns, in this order. `BlockFormat.in_runs` gives the format that holds them."""
        return replace(self, groups=self.groups[torch.as_tensor(groups)], inputs=len(groups) * GROUP)

    def fits(self, format: BlockFormat) -> bool:
        """Whether `format` is the stored one, with spans so short that the gathered groups share its entries."""
        longest = max(span for _, span in format.planes.values())
        if format != self.stored.in_runs(longest):
            return False
        if longest <= GROUP:
            return True
        entries = self.groups.numpy() // (max(span for _, span in self.stored.planes.values()) // GROUP)
        return bool((entries == entries[:: longest // GROUP].repeat(longest // GROUP)[: len(entries)]).all())

    def dequantise(self) -> torch.Tensor:
        """In float32."""
        if "raw" in self.arrays:
            import gguf

            kind = gguf.GGMLQuantizationType[self.stored.name]
            weights = torch.from_numpy(gguf.dequantize(self.arrays["raw"].numpy(), kind))
        else:
            weights = (self._levels() - self._plane("zeros", 0)) * (self._plane("scales") * self._plane("subscales"))
            weights -= self._plane("minimums", 0) * self._plane("subminimums")
        return weights.reshape(len(self), -1, GROUP)[:, self.groups].flatten(1)[:, : self.inputs]

    def _levels(self) -> torch.Tensor:
        codes, format = self.arrays["codes"], self.stored
        if format.table:
            return torch.tensor(format.table, dtype=torch.float32)[codes.int()]
        if format.codes == "fp8":
            return codes.view(torch.float8_e4m3fn).float()
        return codes.float() - (0 if format.minimums else 2 ** (format.bits - 1))

    def _plane(self, name: str, absent: float = 1) -> torch.Tensor | float:
        if name not in self.arrays:
            return absent
        dtype, span = self.stored.planes[name]
        values = (self.arrays[name].double() - 128).exp2() if dtype == EXPONENT else self.arrays[name]
        return values.float().repeat_interleave(span, dim=1)[:, : self.arrays["codes"].shape[1]]


def grouped_format(
    name: str, bits: int, scale_type: torch.dtype, group: int | None, *, has_zeros: bool = False, is_float: bool = False
) -> BlockFormat:
    """Whole numbers of 4 or 8 bits, or E4M3, with a scale for every `group` inputs, or for each row."""
    span = math.gcd(group or CHUNK, CHUNK)
    if span < GROUP or bits not in (4, 8) or (is_float and (bits != 8 or has_zeros)):
        raise ValueError(f"{name} with {bits} bits in groups of {group} has no layout")
    zeros = Plane(torch.int8, span) if has_zeros else None
    return BlockFormat(
        name, "fp8" if is_float else "bits4" if bits == 4 else "bits8", Plane(scale_type, span), zeros=zeros
    )


Rows = torch.Tensor | Blocks


def dequantised(rows: Rows) -> torch.Tensor:
    return rows.dequantise() if isinstance(rows, Blocks) else rows
