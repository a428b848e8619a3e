"""Attention with grouped queries, whose heads the ranks share."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch

from sooner.backends.base import SIGMOID, AttentionSpec, Norm, Reach, Rope, Value
from sooner.layers.builder import Builder, head_rows, shifted
from sooner.layers.forward import Forward
from sooner.layers.residual import AddingBranch


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


class Attention(AddingBranch):
    def __init__(
        self,
        b: Builder,
        heads: Heads,
        rope: Rope | None,
        window: int | Reach = 0,
        *,
        bias: bool = False,
        output_bias: bool | None = None,
        qk_norm: bool = False,
        value_norm: bool = False,
        scale: float | Sequence[float] | None = None,
        scale_period: int = 1,
        sinks: bool = False,
        gated: bool = False,
        keys_as_values: bool = False,
        reads: int | None = None,
        inputs: int | None = None,
    ) -> None:
        """`output_bias` is as `bias` unless given, and `scale` is the usual one; `AttentionSpec` tells of several.

        With `reads`, it has queries alone, and attends to the cache of that number. If it is `gated`, each head's
        query is followed by as many scores, whose sigmoids scale its result.
        """
        is_reader = reads is not None
        own_queries, own_keys = b.shard.heads(heads.queries), b.shard.heads(heads.keys)
        queries, keys = _rows(heads.queries, own_queries, heads.size), _rows(heads.keys, own_keys, heads.size)
        projections: Literal["keys_and_values", "keys_as_values", "none"]
        projections = "none" if is_reader else "keys_as_values" if keys_as_values else "keys_and_values"
        self.kv_parts = dict.fromkeys(
            () if is_reader else ("k_proj",) if keys_as_values else ("k_proj", "v_proj"), keys
        )
        stored_queries: tuple[int, *tuple[range, ...]] = queries
        self.gates = None
        if gated:
            total, rows = 2 * queries[0], [shifted(range(heads.size), 2 * head * heads.size) for head in own_queries]
            stored_queries = (total, *rows)
        self.qkv = b.matrix({"q_proj": stored_queries, **self.kv_parts}, inputs, fused="qkv_proj", has_bias=bias)
        if gated:
            self.gates = b.matrix(
                {"q_proj": (total, *(shifted(one, heads.size) for one in rows))}, inputs, has_bias=bias
            )
        self.output = b.matrix(
            {"o_proj": b.hidden_size}, queries, has_bias=bias if output_bias is None else output_bias
        )
        if is_reader:  # Some checkpoints keep the projections that sharing has made useless.
            b.ignore("k_proj", "v_proj", "k_norm")

        reach = window if isinstance(window, Reach) else Reach(window, b.first_position)
        if scale is None:  # In float32, as the kernels round it.
            scale = float(1 / np.sqrt(np.float32(heads.size)))
        b.ropes.update([rope] if rope else [])
        self.rope, self.writes_cache = rope, reads is None
        self.spec: AttentionSpec = AttentionSpec(
            cache=b.cache(len(own_queries), len(own_keys), heads.size, reach.window) if reads is None else reads,
            scales=tuple(scale) if isinstance(scale, Sequence) else (scale,),
            scale_period=scale_period,
            reach=reach,
            projections=projections,
            query_norm=b.norm("q_norm", heads.size) if qk_norm else None,
            key_norm=b.norm("k_norm", heads.size) if qk_norm and not is_reader else None,
            value_norm=Norm(torch.ones(heads.size), b.norm_epsilon) if value_norm else None,
            sinks=b.tensor("sinks", heads.queries)[own_queries.start : own_queries.stop] if sinks else None,
        )

    def __call__(self, forward: Forward[Value], x: Value, norm: Norm | None, residual: Value | None = None) -> Value:
        attended = self._attend(forward, x, norm)
        if self.gates is not None:
            attended = forward.ops.multiply(forward.ops.linear(x, self.gates, norm), attended, SIGMOID)
        return forward.project(attended, self.output, residual)

    def _attend(self, forward: Forward[Value], x: Value, norm: Norm | None) -> Value:
        rotations = forward.rotations(self.rope)
        return forward.ops.attention(forward.ops.linear(x, self.qkv, norm), rotations, self.spec)


def _rows(count: int, kept: range, size: int) -> tuple[int, range]:
    return count * size, head_rows(kept, size)
