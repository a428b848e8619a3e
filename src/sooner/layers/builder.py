"""What a layer declares its weights and caches to. One run of it takes stock of a model, and another loads it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch

from sooner.backends.base import KvSpec, Matrix, Norm, Rope, StateShape
from sooner.backends.quantise import GROUP
from sooner.weights.wanted import Part, Supplier, WantedMatrix, WantedNgrams


class Shard(NamedTuple):
    """One rank's share of the heads, inner units and vocabulary. Hidden states are whole on every rank."""

    rank: int = 0
    size: int = 1

    def heads(self, count: int) -> range:
        """With fewer heads than ranks, neighbours keep the same one."""
        first = self.rank * count // self.size
        return range(first, first + max(count // self.size, 1))

    def units(self, count: int) -> range:
        """Whole groups where possible, so that quantised weights round as on one rank."""
        grain = GROUP if count >= GROUP * self.size else 1
        first, end = (-(-count // grain) * rank // self.size * grain for rank in (self.rank, self.rank + 1))
        return range(first, min(end, count))

    def tokens(self, count: int) -> range:
        return range(count)[self.rank * self.most_tokens(count) :][: self.most_tokens(count)]

    def most_tokens(self, count: int) -> int:
        return -(-count // self.size)


WHOLE = Shard()


@dataclass(frozen=True)
class Builder:
    """`builder / "name"` is the builder of the module with that name."""

    supplier: Supplier
    hidden_size: int
    norm_epsilon: float
    shard: Shard = WHOLE
    norm_offset: float = 0.0
    """Added to the stored weights of every norm."""
    first_position: int = 0
    """Attention passes over those before it."""
    states: list[StateShape] = field(default_factory=list)
    caches: list[KvSpec] = field(default_factory=list)
    ngram_tables: list[WantedNgrams] = field(default_factory=list)
    ropes: set[Rope] = field(default_factory=set)
    ignored: list[str] = field(default_factory=list)
    prefix: str = ""

    def __truediv__(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def matrix(
        self,
        parts: Mapping[str, int | tuple[int, *tuple[range, ...]]],
        inputs: int | tuple[int, range] | None = None,
        *,
        fused: str | None = None,
        **details: Any,
    ) -> Matrix:
        """The linear layers named in `parts`, with their outputs. `inputs` is the hidden size unless given.

        A size that ranks share comes with the ranges that this one keeps. `details` are those of `WantedMatrix`.
        """
        count, [kept] = _with_kept(inputs or self.hidden_size)
        sizes = {self.prefix + name: _with_kept(outputs) for name, outputs in parts.items()}
        named = tuple(Part(name, outputs, rows) for name, (outputs, ranges) in sizes.items() for rows in ranges)
        fused = fused and self.prefix + fused
        return self.supplier.matrix(WantedMatrix(parts=named, inputs=count, kept_inputs=kept, fused=fused, **details))

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        return self.supplier.tensor(self.prefix + name, shape)

    def norm(self, name: str, width: int | None = None) -> Norm:
        weight = self.tensor(f"{name}.weight", width or self.hidden_size)
        return Norm(weight + self.norm_offset if self.norm_offset else weight, self.norm_epsilon)

    def ignore(self, *modules: str) -> None:
        """These may be stored, though they are not used."""
        self.ignored.extend(f"{self.prefix}{name}." for name in modules)

    def cache(self, heads: int, kv_heads: int, head_dim: int, window: int) -> int:
        """Its number. Whoever loads the model chooses its type."""
        self.caches.append(KvSpec(heads, kv_heads, head_dim, torch.float32, window))
        return len(self.caches) - 1

    def state(self, shape: StateShape) -> int:
        """Its number."""
        self.states.append(shape)
        return len(self.states) - 1


def shifted(kept: range, by: int) -> range:
    return range(kept.start + by, kept.stop + by)


def head_rows(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)


def _with_kept(size: int | tuple[int, *tuple[range, ...]]) -> tuple[int, Sequence[range]]:
    return (size, [range(size)]) if isinstance(size, int) else (size[0], size[1:])
