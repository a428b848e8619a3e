"""What a network takes on a device beyond the sizes of its matrices, which are the CPU's."""

from collections.abc import Iterable

import torch

from sooner.backends.base import MatrixSpec
from sooner.backends.gpu.packing import packed_bytes
from sooner.options import GPU_CHUNK_SIZE, GPU_GRAPH_ROWS, Options

_LOGIT_BYTES = 4


def extra_bytes(device: torch.device, specs: Iterable[MatrixSpec], vocab_size: int) -> int:
    """A GPU's layouts are a little larger, and its graphs keep room for their logits."""
    if device.type == "cpu":
        return 0
    return sum(packed_bytes(spec) - spec.bytes for spec in specs) + _LOGIT_BYTES * GPU_GRAPH_ROWS * vocab_size


def chunk_bytes(device: torch.device, options: Options, vocab_size: int) -> int:
    """What is kept free for the logits of a whole chunk."""
    return 0 if device.type == "cpu" else _LOGIT_BYTES * (options.chunk_size or GPU_CHUNK_SIZE) * vocab_size
