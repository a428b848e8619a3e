"""Random quantised weights of every format, with what an independent decoder makes of them."""

import gguf
import numpy as np
import torch

from sooner.backends.blocks import Blocks, grouped_format
from sooner.backends.gguf_types import GGUF_FORMATS

GROUPED = {
    "W8A8": (8, torch.float32, None, {}),
    "W8A16": (8, torch.float16, 64, {"has_zeros": True}),
    "W4A16": (4, torch.bfloat16, 96, {}),
    "AWQ": (4, torch.float32, 128, {"has_zeros": True}),
    "FP8": (8, torch.float32, 128, {"is_float": True}),
}
NAMES = [*GGUF_FORMATS, *GROUPED]


def random_blocks(name, rows, inputs, seed=0, *, is_tame=True):
    """Tame weights are of one order of magnitude. Others have any bits at all."""
    if name in GROUPED:
        return _random_groups(name, rows, inputs, torch.Generator().manual_seed(seed))
    kind, rng = gguf.GGMLQuantizationType[name], np.random.default_rng(seed)
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    with np.errstate(all="ignore"):
        raw = rng.integers(256, size=(4096 if is_tame else rows * inputs // size, block_bytes), dtype=np.uint8)
        if is_tame:
            largest = np.abs(gguf.dequantize(raw, kind)).max(axis=1)
            usable = raw[np.argsort(np.nan_to_num(np.abs(np.log(largest * 5)), nan=np.inf))[:64]]
            raw = rng.choice(usable, rows * inputs // size)
        raw = raw.reshape(rows, -1)
        return Blocks.from_gguf(name, torch.from_numpy(raw)), torch.from_numpy(gguf.dequantize(raw, kind))


def _random_groups(name, rows, inputs, generator):
    bits, scale_type, group, options = GROUPED[name]
    format, group = grouped_format(name, bits, scale_type, group, **options), group or inputs
    codes = torch.randint(2**bits, (rows, inputs), generator=generator, dtype=torch.uint8)
    shape, levels = (rows, -(-inputs // group)), codes.float() - 2 ** (bits - 1)
    planes = {"scales": (torch.randn(shape, generator=generator) / 2 ** (bits + 2)).to(scale_type)}
    if format.codes == "fp8":
        codes[codes & 127 == 127] = 1  # Those are NaN.
        levels = codes.view(torch.float8_e4m3fn).float()
    if format.zeros:
        planes["zeros"] = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, generator=generator).char()
        levels -= planes["zeros"].repeat_interleave(group, dim=1)[:, :inputs]
    weights = levels * planes["scales"].float().repeat_interleave(group, dim=1)[:, :inputs]
    return Blocks.from_groups(format, codes, group, **planes), weights
