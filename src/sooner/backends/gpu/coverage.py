"""Tells which of a model's operations the Triton kernels lack, before any weight is read."""

from collections.abc import Callable, Sequence
from typing import Any

from sooner.backends.base import AttentionSpec, KvSpec, Ops, Rope

_LACKING = {
    "add": "scaled or normed sums",
    "scale": "multipliers",
    "cap": "capped logits",
    "multiply": "separate gates",
    "columns": "inputs for each layer",
    "weigh": "gated shared experts",
    "repeat": "residual streams",
    "sparse_attention": "sparse attention",
}


def missing_operations(forward: Callable[[Ops[Any]], object], caches: Sequence[KvSpec]) -> list[str]:
    """The matrices in `forward` are their specs."""
    probe: Any = _Probe(caches)
    forward(probe)
    if len({(cache.heads, cache.kv_heads, cache.head_dim) for cache in caches}) > 1:
        probe.missing.add("heads of several shapes")
    return sorted(probe.missing)


class _Probe:
    """`Ops` that compute nothing."""

    def __init__(self, caches: Sequence[KvSpec]) -> None:
        self._caches = caches
        self.missing: set[str] = set()

    def __getattr__(self, name: str) -> Callable[..., object]:
        if name in _LACKING:
            self.missing.add(_LACKING[name])
        return lambda *arguments, **named: arguments[0]

    def attention(self, qkv: object, rope: Rope | None, spec: AttentionSpec) -> object:
        turned = 2 * len(rope.inverse_frequencies) if rope else 0
        needs = {
            "heads that RoPE turns in part or not at all": turned < self._caches[spec.cache].head_dim,
            "LongRoPE": rope and rope.long_frequencies,
            "attention sinks": spec.sinks is not None,
            "shared keys and values": spec.projections != "keys_and_values",
            "normed queries or keys alone": (spec.query_norm is None) != (spec.key_norm is None)
            and spec.projections != "none",
            "normed values": spec.value_norm,
            "scores that grow with the position": len(spec.scales) > 1,
        }
        self.missing.update(name for name, is_needed in needs.items() if is_needed)
        return qkv
