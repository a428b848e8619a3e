"""How each method lays out a matrix's codes, scales and zero points."""

import math
from collections.abc import Iterator

import torch

from sooner.backends.gguf_types import GGUF_FORMATS
from sooner.backends.quantise import GROUP
from sooner.weights.checkpoint import FLOAT_TYPES
from sooner.weights.quantised.config import Scheme
from sooner.weights.quantised.stored_matrix import MisfitError, StoredMatrix

FP8 = "F8_E4M3"
_RUN_WEIGHTS = 1 << 21
_AWQ_PLACES = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])
"""Of each of eight neighbouring outputs, among a word's nibbles."""


class ByteMatrix(StoredMatrix):
    """FP8 or int8, a weight in each byte."""

    def _inspect(self) -> None:
        name, is_float = self._codes, self._typed(self._codes, FP8, "I8") == FP8
        self.label, self.shape = "FP8" if is_float else "W8", self._sized(name, 2, 3)
        table, shard, _ = name.rpartition(".shard_")  # The parts of a table share one scale.
        stem = f"{table}.weight" if shard else name
        self.scales = f"{stem}_scale_inv" if f"{stem}_scale_inv" in self._files else f"{stem}_scale"
        self.zeros, self.order = self._optional("weight_zero_point"), self._optional("weight_g_idx")
        if len(self.shape) == 3 and self._grid() == (2, 1) and name.endswith("gate_up_proj") and is_float:
            self.scheme = Scheme(8, -(-self.shape[1] // 2), is_float=True)  # One for the gate, and one for its partner.
        else:
            self._choose(self._grid(), (4, 8), is_float=is_float)
        self.scheme = self.scheme._replace(bits=8)

    def _read_codes(self, rows: range) -> Iterator[torch.Tensor]:
        for run in self._files.read_bytes(self._codes, self.shape[-1], rows):
            yield run if self.scheme.is_float else run ^ 128

    def _read_zeros(self) -> torch.Tensor:
        assert self.zeros
        zeros = self._whole(self.zeros, *self._files.shape(self.scales)).view(self._read_scales().shape)
        self._typed(self.zeros, *["I8"] if self._has_zeros else ("I8", FP8, *FLOAT_TYPES))
        return zeros if self._has_zeros else zeros.float()


class PackedMatrix(ByteMatrix):
    """compressed-tensors packs codes along the inputs, and zero points along the outputs."""

    def _inspect(self) -> None:
        self._typed(self._codes, "I32")
        self._typed(sizes := self._beside("weight_shape"), "I32", "I64")
        *rows, words = self._sized(self._codes, 2)
        self.shape = (*rows, int(self._whole(sizes, 2)[1]))
        self.scales = self._beside("weight_scale")
        self.zeros, self.order = self._optional("weight_zero_point"), self._optional("weight_g_idx")
        if not (widths := tuple(bits for bits in (4, 8) if -(-self.shape[-1] * bits // 32) == words)):
            raise MisfitError(f"{sizes} does not fit its codes")
        self._choose(self._grid(), widths)
        self.label = f"W{self.scheme.bits}"

    def _read_codes(self, rows: range) -> Iterator[torch.Tensor]:
        for run in self._files.read_bytes(self._codes, 4 * self._files.shape(self._codes)[-1], rows):
            yield _unpack(run, self.scheme.bits)[:, : self.shape[-1]]

    def _read_zeros(self) -> torch.Tensor:
        assert self.zeros
        if self._files.stored_type(self.zeros) != "I32":
            return super()._read_zeros()
        bits, (outputs, groups) = self.scheme.bits, self._read_scales().shape
        words = self._whole(self.zeros, -(-outputs * bits // 32), groups)
        return _centred(_unpack(words.T, bits)[:, :outputs].T, bits)


class Mxfp4Matrix(StoredMatrix):
    """gpt-oss's experts."""

    def _inspect(self) -> None:
        *rows, groups, size = self._sized(self._codes, 4)
        self.shape, self.scales = (*rows, groups * GROUP), self._codes.removesuffix("blocks") + "scales"
        if 2 * size != GROUP or {*map(self._files.stored_type, (self._codes, self.scales))} != {"U8"}:
            raise MisfitError("it is not in blocks of 16 bytes, with a byte for each scale")
        self._choose(self._grid(), (4,), is_float=True)
        self.format = GGUF_FORMATS["MXFP4"]

    def _read_codes(self, rows: range) -> Iterator[torch.Tensor]:
        return (_unpack(run, 4) for run in self._files.read_bytes(self._codes, self.shape[-1] // 2, rows))

    def _read_scales(self) -> torch.Tensor:
        return self._whole(self.scales).flatten(0, 1)


class GptqMatrix(StoredMatrix):
    """Every tensor has a column for each output. Codes are packed along the inputs, zero points along the outputs."""

    def _inspect(self) -> None:
        self.scales, self.zeros, self.order = self._beside("scales"), self._beside("qzeros"), self._optional("g_idx")
        self._typed(self._codes, "I32")
        (words, outputs), (groups, scaled) = self._sized(self._codes, 2), self._sized(self.scales, 2)
        bits = 32 * self._sized(self.zeros, 2)[1] // outputs
        self.label, self.shape = f"GPTQ{bits}", (outputs, words * 32 // max(bits, 1))
        self._choose((scaled, groups), (bits,))

    def _read_codes(self, rows: range) -> Iterator[torch.Tensor]:
        words = self._whole(self._codes)
        return (_unpack(words[:, run.start : run.stop].T, self.scheme.bits) for run in self._cut(rows))

    def _read_scales(self) -> torch.Tensor:
        self._typed(self.scales, *FLOAT_TYPES)
        return self._whole(self.scales).T

    def _read_zeros(self) -> torch.Tensor:
        bits, words = self.scheme.bits, self._zero_words()
        if (
            self._quantisation.lowers_zeros
        ):  # To whole words, as GPTQModel does: a zero of 0 has borrowed from the next.
            words = words + sum(1 << shift for shift in range(0, 32, bits))
        return _centred(_unpack(words, bits).T, bits)

    def _zero_words(self) -> torch.Tensor:
        assert self.zeros
        self._typed(self.zeros, "I32")
        groups, outputs = self._files.shape(self.scales)
        return self._whole(self.zeros, groups, -(-outputs * self.scheme.bits // 32))

    def _cut(self, rows: range) -> Iterator[range]:
        height = math.ceil(_RUN_WEIGHTS / self.shape[-1] / 64) * 64
        return (rows[first : first + height] for first in range(0, len(rows), height))


class AwqMatrix(GptqMatrix):
    """Its codes, too, are packed along the outputs, in an order of its own."""

    def _inspect(self) -> None:
        self.scales, self.zeros = self._beside("scales"), self._optional("qzeros")
        self._typed(self._codes, "I32")
        (inputs, words), (groups, outputs) = self._sized(self._codes, 2), self._sized(self.scales, 2)
        self.label, self.shape = "AWQ4", (8 * words, inputs)
        self._choose((outputs, groups), (4,))

    def _read_codes(self, rows: range) -> Iterator[torch.Tensor]:
        words = self._whole(self._codes)
        for run in self._cut(rows):
            yield _unpack_awq(words[:, run.start // 8 : -(-run.stop // 8)])[run.start % 8 :][: len(run)]

    def _read_zeros(self) -> torch.Tensor:
        return _centred(_unpack_awq(self._zero_words()), 4)


def _unpack(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """Along each row, the lowest bits first."""
    stored = packed.flatten().contiguous().view(torch.uint8).view(len(packed), -1)
    if bits == 8:
        return stored
    pairs = stored.short()
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def _unpack_awq(words: torch.Tensor) -> torch.Tensor:
    """A row for each output."""
    shifted = words.T.contiguous()[:, None] >> (4 * _AWQ_PLACES.int())[:, None]
    return shifted.to(torch.uint8).bitwise_and_(15).flatten(0, 1)


def _centred(codes: torch.Tensor, bits: int) -> torch.Tensor:
    return (codes.short() - (1 << bits - 1)).to(torch.int8)
