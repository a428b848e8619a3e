"""Attention to the groups of tokens that an indexer picks. Every rank has the whole indexer, and picks alike."""

from dataclasses import replace
from typing import Any, NamedTuple

from sooner.backends.base import Indexer, Norm, Rope, Value
from sooner.layers.attention import Attention, Heads
from sooner.layers.builder import Builder
from sooner.layers.forward import Forward


class IndexShape(NamedTuple):
    heads: int
    size: int
    group_tokens: int
    groups: int
    """How many are chosen."""


class SparseAttention(Attention):
    rope: Rope

    def __init__(self, b: Builder, heads: Heads, rope: Rope, index: IndexShape, **details: Any) -> None:
        super().__init__(b, heads, rope, **details)
        b = b / "indexer"
        self._qk = b.matrix({"q_proj": index.heads * index.size, "k_proj": index.size}, fused="index_qk_proj")
        norms = b.norm("q_layernorm", index.size), b.norm("k_layernorm", index.size)
        self._indexer = Indexer(b.cache(0, 1, index.size, 0), index.heads, index.group_tokens, index.groups, *norms)
        self._group_rope = replace(rope, shift=1 - index.group_tokens)

    def _attend(self, forward: Forward[Value], x: Value, norm: Norm | None) -> Value:
        ops, rotations, group_rotations = forward.ops, forward.rotations(self.rope), forward.rotations(self._group_rope)
        assert rotations is not None
        assert group_rotations is not None
        qkv, qk = ops.linear(x, self.qkv, norm), ops.linear(x, self._qk, norm)
        return ops.sparse_attention(qkv, qk, rotations, group_rotations, self.spec, self._indexer)
