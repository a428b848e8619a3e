"""Tries the GPU's kernels on one small random layer, before they are trusted with a model."""

from dataclasses import dataclass, replace

import torch

from sooner.backends.base import SILU, Backend, KvSpec, Matrix, Ops, Rope, Segment, Value
from sooner.backends.block_formats import BlockFormat, MatrixFormat, MixedFormat
from sooner.backends.blocks import Blocks
from sooner.backends.gpu.backend import TritonBackend
from sooner.backends.gpu.batch import SPLIT
from sooner.backends.reference import ReferenceBackend
from sooner.cache.pages import pages_for
from sooner.errors import SoonerError, one_line
from sooner.layers.attention import Attention, Heads
from sooner.layers.builder import Builder
from sooner.layers.embedding import Embedding
from sooner.layers.forward import Forward
from sooner.layers.mlp import Mlp
from sooner.layers.residual import pre_norm
from sooner.sampling.device import DeviceSampler
from sooner.sampling.sampler import Draw, Sampler
from sooner.tree import DraftTree
from sooner.weights.wanted import WantedMatrix

TOLERANCE = 0.1
"""Rounding stays far below this, and a wrong index far above."""
_WIDTH = 128
_TREE = DraftTree([5, 6, 7, 8], [-1, 0, 0, 2], [1.0] * 4)
_PATH = _TREE.path(3)


def find_fault(backend: TritonBackend, kv: KvSpec, dtype: MatrixFormat) -> str | None:
    """The layer has the model's types and head shape, so the same kernels are compiled as will run it."""
    group = kv.heads // kv.kv_heads
    spec = replace(kv, heads=2 * group, kv_heads=2, window=0)
    # The prompt ends just before a run of attention does. The interpreter is too slow for that.
    length = SPLIT - 2 if backend.device.type == "cuda" else 3
    try:
        in_tree, in_turn = _logits(backend, spec, dtype, length)
        expected, _ = _logits(ReferenceBackend(), spec, dtype, length)
        if not (error := float((in_tree.cpu() - expected).norm() / expected.norm())) < TOLERANCE:
            return f"their logits are {error:.0%} off"
        if not torch.equal(in_tree, in_turn):
            return "a token's logits depend on its batch"
        return _sampling_fault(DeviceSampler(backend.guesses), in_tree)
    except SoonerError:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {one_line(error)[:300]}"


@dataclass(frozen=True)
class _RandomWeights:
    backend: Backend
    dtype: MatrixFormat
    generator: torch.Generator

    def matrix(self, wanted: WantedMatrix) -> Matrix:
        spec = wanted.spec(self.dtype.bands[0].format if isinstance(self.dtype, MixedFormat) else self.dtype)
        if isinstance(spec.dtype, BlockFormat):
            shape = (spec.experts * spec.outputs * (1 + spec.gated), spec.inputs)
            blocks = Blocks.at_random(spec.dtype, shape, 1.5 / spec.inputs**0.5, self.generator)
            return self.backend.load_matrix(spec, [blocks], None)
        weights = torch.randn(1 + spec.gated, spec.outputs, spec.inputs, generator=self.generator)
        return self.backend.load_matrix(spec, weights * 1.5 / spec.inputs**0.5, None)

    def tensor(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.ones(shape)


def _logits(backend: Backend, kv: KvSpec, dtype: MatrixFormat, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Of a path through a tree and the token after it; and of the same tokens, fed one at a time."""
    b = Builder(_RandomWeights(backend, dtype, torch.Generator().manual_seed(0)), _WIDTH, 1e-6)
    embedding, rope = Embedding(b, "table", _WIDTH), Rope(tuple(0.8**pair for pair in range(kv.head_dim // 2)))
    attention, mlp = pre_norm(b, Attention(b, Heads(kv.heads, kv.kv_heads, kv.head_dim), rope), Mlp(b, _WIDTH, SILU))

    def layer(ops: Ops[Value]) -> list[Value]:
        shared = Forward(ops)
        return [ops.select_outputs(mlp(shared, attention(shared, embedding(shared))))]

    store, pages = backend.kv_store([kv]), range(pages_for(length + len(_TREE) + 1))
    forward = backend.compile(layer, store)
    store.allocate(len(pages))
    forward([Segment.chain(pages, 0, [token % _WIDTH for token in range(length)], 0)])
    in_tree = [forward([Segment(pages, length, _TREE.tokens, _TREE.parents, len(_TREE))])[0][_PATH]]
    store.move([length + node for node in _PATH], range(length, length + len(_PATH)))
    in_tree.append(forward([Segment.chain(pages, length + len(_PATH), [9], 1)])[0].clone())
    tokens = enumerate([*_TREE.tokens_to(_PATH[-1]), 9], length)
    in_turn = [forward([Segment.chain(pages, start, [token], 1)])[0].clone() for start, token in tokens]
    return torch.cat(in_tree), torch.cat(in_turn)


def _sampling_fault(sampler: DeviceSampler, logits: torch.Tensor) -> str | None:
    draws = [Draw(0), Draw(1, 2.0, key=2**63 + 1), Draw(2, 2.0, 20, 0.8, key=5), Draw(3, 2.0, min_p=0.3, key=6)]
    expected = Sampler().draw(logits, draws)
    tree = DraftTree([expected[0], expected[1] ^ 1, expected[1]], [-1, 0, 0], [1.0] * 3)
    if sampler.draw(logits, draws) != expected or sampler.walk(logits, [tree], draws) != [(2, expected[3])]:
        return "they draw other tokens than the CPU"
    return None
