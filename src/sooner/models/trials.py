"""One call of each kind that a model's pass makes, cut down so that all of them can be tried in a moment."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import is_dataclass, replace
from typing import Any, NamedTuple, cast

import torch

from sooner.backends.base import AttentionSpec, DeltaRule, Indexer, Norm, Ops, Rope, Routing
from sooner.layers.forward import Forward
from sooner.models.layout import DecoderLayout
from sooner.weights.wanted import WantedMatrix

# A matrix of this size is multiplied as any larger one is.
_MOST_OUTPUTS, _MOST_INPUTS = 16384, 1024
_MOST_OF_EXPERT = 128
_ALIGNMENT = 16
"""A kernel is compiled anew for sizes that this does not divide."""


class Operand(NamedTuple):
    """Stands for a value: these rotations, or else any numbers."""

    width: int
    rope: Rope | None = None


class Trial(NamedTuple):
    """A method of `Ops`. Its matrices are `WantedMatrix`, and its values `Operand`."""

    name: str
    arguments: tuple[Any, ...]


def list_trials(layout: DecoderLayout, length: int) -> list[Trial]:
    """Windows and indexers take effect within a text of this length."""
    noter = _Noter(layout, length)
    layout.architecture.build(_RandomTensors(), layout.shard)(Forward(cast("Ops[Operand]", noter)))
    return list(noter.trials.values())


class _RandomTensors:
    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def matrix(self, wanted: WantedMatrix) -> WantedMatrix:
        return wanted

    def tensor(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator)


class _Noter:
    """`Ops` that compute only the widths of their results."""

    def __init__(self, layout: DecoderLayout, length: int) -> None:
        self.trials: dict[Hashable, Trial] = {}
        self._layout, self._length = layout, length

    def __getattr__(self, name: str) -> Callable[..., Operand]:
        """The operations that keep the width of their first argument."""
        return lambda *arguments, **_: self._note(name, arguments[0].width, *arguments)

    def input(self, width: int) -> Operand:
        return Operand(width)

    def rotations(self, rope: Rope) -> Operand:
        return Operand(2 * len(rope.inverse_frequencies), rope)

    def select_outputs(self, x: Operand) -> Operand:
        return x

    def join(self, parts: Sequence[tuple[Operand, Norm | None]]) -> Operand:
        """A norm is that of a single stream."""
        for x, norm in parts:
            if norm:
                self._note("norm_streams", x.width, x, 1, norm)
        return Operand(sum(x.width for x, _ in parts))

    def columns(self, x: Operand, first: int, width: int) -> Operand:
        return self._note("columns", width, x, first % _ALIGNMENT, width)

    def scale(self, x: Operand, factor: float) -> Operand:
        return self._note("scale", x.width, Operand(_cut(x.width, _MOST_OUTPUTS)), factor)

    def cap(self, x: Operand, limit: float) -> Operand:
        return self._note("cap", x.width, Operand(_cut(x.width, _MOST_OUTPUTS)), 1.0)

    def repeat(self, x: Operand, streams: int) -> Operand:
        return self._note("repeat", x.width * streams, x, streams)

    def sum_streams(self, x: Operand, streams: int, factor: float = 1.0) -> Operand:
        return self._note("sum_streams", x.width // streams, x, streams, factor)

    def compare_streams(self, x: Operand, y: Operand, streams: int) -> Operand:
        return self._note("compare_streams", streams, x, y, streams)

    def embed(self, table: WantedMatrix) -> Operand:
        return self._note("embed", len(table.kept_inputs), _corner(table, _MOST_INPUTS, _MOST_INPUTS))

    def linear(self, x: Operand, matrix: WantedMatrix, norm: Norm | None = None) -> Operand:
        corner = _corner(matrix, _MOST_OUTPUTS, _MOST_INPUTS)
        return self._note("linear", _outputs(matrix), _input(corner), corner, _norm_before(corner, norm))

    def add_linear(self, residual: Operand, x: Operand, matrix: WantedMatrix) -> Operand:
        corner = _corner(matrix, _MOST_OUTPUTS, _MOST_INPUTS)
        return self._note("add_linear", residual.width, Operand(_outputs(corner)), _input(corner), corner)

    def experts(
        self,
        x: Operand,
        norm: Norm | None,
        scores: Operand,
        routing: Routing,
        gate_up: WantedMatrix,
        down: WantedMatrix,
        residual: Operand | None,
    ) -> Operand:
        """Without the residual, which would hide their small results."""
        first = _corner(gate_up, 2 * _MOST_OF_EXPERT, _MOST_OF_EXPERT)
        matrices = first, _corner(down, _MOST_OF_EXPERT, _MOST_OF_EXPERT)
        arguments = (_input(first), _norm_before(first, norm), scores, routing, *matrices, None)
        return self._note("experts", _outputs(down), *arguments)

    def attention(self, qkv: Operand, rotations: Operand | None, spec: AttentionSpec) -> Operand:
        cache = self._layout.caches[spec.cache]
        spec = replace(spec, reach=spec.reach._replace(window=min(spec.reach.window, self._length // 2)))
        if spec.projections == "none":  # Of caches that are alike, only the first is sure to be written.
            return self._note(
                "attention", qkv.width, qkv, rotations, replace(spec, cache=self._layout.caches.index(cache))
            )
        return self._note("attention", cache.heads * cache.head_dim, qkv, rotations, spec)

    def sparse_attention(
        self, qkv: Operand, qk: Operand, turns: Operand, group_turns: Operand, spec: AttentionSpec, indexer: Indexer
    ) -> Operand:
        cache, groups = self._layout.caches[spec.cache], max(self._length // indexer.group_tokens // 4, 1)
        arguments = (qkv, qk, turns, group_turns, spec, indexer._replace(groups=groups))
        return self._note("sparse_attention", cache.heads * cache.head_dim, *arguments)

    def delta_rule(self, x: Operand, rates: Operand, spec: DeltaRule) -> Operand:
        return self._note("delta_rule", len(spec.decay_rates) * len(spec.norm.weight), x, rates, spec)

    def _note(self, name: str, width: int, *arguments: Any) -> Operand:
        self.trials.setdefault((name, self._kind_of(arguments)), Trial(name, arguments))
        return Operand(width)

    def _kind_of(self, item: Any) -> Hashable:
        """What is left of an argument without its numbers and its layer."""
        if isinstance(item, torch.Tensor | float):
            return getattr(item, "shape", None)
        if isinstance(item, WantedMatrix):
            return self._layout.reader.spec(item), item.has_bias
        if is_dataclass(item) or hasattr(item, "_asdict"):
            fields = vars(item) if is_dataclass(item) else item._asdict()
            stores: dict[str, Sequence[Hashable]] = {"cache": self._layout.caches, "state": self._layout.states}
            return tuple(stores[name][own] if name in stores else self._kind_of(own) for name, own in fields.items())
        return tuple(map(self._kind_of, item)) if isinstance(item, tuple) else cast("Hashable", item)


def _cut(size: int, most: int) -> int:
    return min(size, max(most - most % _ALIGNMENT, _ALIGNMENT) + size % _ALIGNMENT)


def _corner(wanted: WantedMatrix, outputs: int, inputs: int) -> WantedMatrix:
    """About so many of its first rows and columns, which keep their stored format."""
    each = outputs // len(wanted.parts)
    parts = tuple(part._replace(kept=part.kept[: _cut(len(part.kept), each)]) for part in wanted.parts)
    return replace(wanted, parts=parts, kept_inputs=wanted.kept_inputs[: _cut(len(wanted.kept_inputs), inputs)])


def _outputs(wanted: WantedMatrix) -> int:
    return wanted.spec(torch.float32).outputs


def _input(wanted: WantedMatrix) -> Operand:
    return Operand(len(wanted.kept_inputs))


def _norm_before(wanted: WantedMatrix, norm: Norm | None) -> Norm | None:
    return norm and norm._replace(weight=norm.weight[: len(wanted.kept_inputs)])
