"""Models whose random weights are made on the device, as they are read."""

import json
import tempfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from sooner.backends.block_formats import EXPONENT, BlockFormat
from sooner.backends.blocks import Blocks, Rows, grouped_format
from sooner.backends.gguf_types import GGUF_FORMATS
from sooner.weights.checkpoint import Checkpoint

BLOCK_FORMATS = GGUF_FORMATS | {
    "AWQ": grouped_format("AWQ", 4, torch.float16, 128, has_zeros=True),
    "W4A16": grouped_format("W4A16", 4, torch.bfloat16, 128),
    "W8A8": grouped_format("W8A8", 8, torch.float32, None),
    "FP8": grouped_format("FP8", 8, torch.float32, 128, is_float=True),
}
"""GGUF's types, and a layout of each kind that safetensors come in."""
STORED = "random_weights"
"""In a configuration: one of those, or Q4_K_M. Without it, the weights are bfloat16."""
_SIX_BITS_IN_Q4_K_M = ("v_proj", "down_proj", "lm_head")
_DISTINCT_ROWS = 2048
_SCRATCH = tempfile.TemporaryDirectory(prefix="sooner-")


def random_tensor(name: str, shape: tuple[int, ...], device: str | None = None) -> torch.Tensor:
    """In bfloat16. A matrix keeps the size of its input."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    mean, spread = (0.0, shape[-1] ** -0.5) if len(shape) > 1 else (0.0 if "bias" in name else 1.0, 0.1)
    if name.endswith("A_log"):  # Some heads forget at once, and some remember the whole text.
        mean, spread = -2.5, 2.0
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(mean, spread, generator=generator)


@lru_cache(8)
def random_blocks(format: BlockFormat, rows: int, inputs: int) -> Blocks:
    """They too keep the size of their input."""
    generator = torch.Generator().manual_seed(rows)

    def whole(low: int, high: int, span: int, dtype: torch.dtype = torch.int8) -> torch.Tensor:
        return torch.randint(low, high, (rows, -(-inputs // span)), generator=generator, dtype=dtype)

    codes = whole(0, 2**format.bits, 1, torch.uint8)
    planes = {name: whole(1, 8, span) for name, (_, span) in format.planes.items()}
    if format.codes == "fp8":
        codes[codes & 127 == 127] = 1  # Those are NaN.
    signs = 2 * whole(0, 2, format.scales.span) - 1

    def scaled(factor: float, count: int) -> Blocks:
        scales = planes["scales"] * signs * factor
        own = {"scales": scales.abs().log2().round() + 128 if format.scales.dtype == EXPONENT else scales}
        own |= {"minimums": planes["minimums"] * signs * factor * 2 ** (format.bits - 1)} if format.minimums else {}
        typed = {name: plane[:count].to(format.planes[name].dtype) for name, plane in (planes | own).items()}
        return Blocks.from_planes(format, codes[:count], **typed)

    return scaled(1 / float(scaled(1.0, 16).dequantise().square().mean().sqrt()) / inputs**0.5, rows)


class RandomCheckpoint(Checkpoint):
    """It has whatever is asked for, and an MTP head if the family has one."""

    def __init__(self, folder: Path, *_: object) -> None:
        super().__init__(folder)
        self._stored = json.loads((folder / "config.json").read_text()).get(STORED)
        self.kv_type = torch.float16 if self._stored else torch.bfloat16

    @property
    def names(self) -> Collection[str]:
        return ("mtp.pre_fc_norm_hidden.weight",)

    def dtype(self, name: str) -> torch.dtype | BlockFormat:
        if not self._stored or not any(part in name for part in ("_proj", "lm_head", "embed_tokens")):
            return torch.bfloat16
        if self._stored == "Q4_K_M":
            return BLOCK_FORMATS["Q6_K" if any(part in name for part in _SIX_BITS_IN_Q4_K_M) else "Q4_K"]
        return BLOCK_FORMATS[self._stored]

    def stored_type(self, name: str) -> str:
        return "BF16"

    def shape(self, name: str) -> tuple[int, ...]:
        raise self._lacks([name])

    def require(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        pass

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return random_tensor(name, shape, "cpu")

    def read_runs(self, name: str, shape: tuple[int, ...], rows: range) -> Iterator[Rows]:
        if not isinstance(format := self.dtype(name), BlockFormat):
            yield random_tensor(f"{name} {rows.start}", (len(rows), shape[-1]))
            return
        # Blocks come from the host, which would take minutes to make billions. So their rows repeat.
        blocks = random_blocks(format, min(len(rows), _DISTINCT_ROWS), shape[-1])
        for first in rows[::_DISTINCT_ROWS]:
            yield blocks[: rows.stop - first]


def model_folder(config: Mapping[str, Any]) -> Path:
    """It holds no weights and no tokenizer."""
    text = json.dumps(config)
    (folder := Path(_SCRATCH.name, f"{config['model_type']}-{zlib.crc32(text.encode()):x}")).mkdir(exist_ok=True)
    (folder / "config.json").write_text(text)
    safetensors.torch.save_file({}, folder / "model.safetensors")
    return folder
