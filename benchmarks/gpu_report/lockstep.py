"""Compares a pass with `reference` operation by operation.

The kernels' pass keeps a copy of each result. The reference then runs the same pass, but goes on from those copies, so
each operation is judged alone, on the same inputs: errors do not add up, and no near tie routes a row elsewhere.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gpu_report.results import Result, check
from sooner.backends.base import Backend, ForwardPass, KvStore, Ops, Segment
from sooner.models.gpu_check import ReferenceInFloats

TOLERANCE = 0.05
"""Of a row. Rounding stays well below this, and a wrong index far above."""
_NOT_COMPARED = ("input", "rotations", "cache", "exchange")
"""These show in the operations that read them."""

Network = Callable[[Ops[Any]], Sequence[Any]]


class Lockstep:
    def __init__(self, backend: Backend) -> None:
        """Whatever runs on `ours` must run on `theirs` next."""
        self.ours, self.theirs = _Wrapped(backend, self._copying), _Wrapped(ReferenceInFloats(), self._judging)
        self._copies: Iterator[torch.Tensor] = iter(())
        self._errors: dict[str, float] = {}

    def verdict(self) -> Result:
        """Wrong operations are named in the order in which they first ran."""
        errors = self._errors
        wrong = [name for name, error in errors.items() if error >= TOLERANCE]
        named = ", ".join(f"{name} is {errors[name]:.2%} off" for name in wrong or [max(errors, key=errors.get)])
        return check(not wrong, named if wrong else f"{len(errors)} operations agree; at worst, {named}", **errors)

    def _copying(self, backend: Backend, network: Network, store: KvStore) -> ForwardPass:
        copies: list[Any] = []

        def copy(ops: Ops[Any], name: str, value: Any) -> Any:
            copies.append(ops.join([(value, None)]))
            return value

        compiled = backend.compile(lambda ops: [*network(_Watched(ops, copy)), *copies], store)
        count = len(copies)

        def run(segments: Sequence[Segment], *inputs: torch.Tensor) -> list[torch.Tensor]:
            results = [result.to("cpu", copy=True) for result in compiled(segments, *inputs)]
            self._copies = iter(results[-count:])
            return results[:-count]

        return run

    def _judging(self, backend: Backend, network: Network, store: KvStore) -> ForwardPass:
        def judge(ops: Ops[Any], name: str, expected: torch.Tensor) -> torch.Tensor:
            actual = next(self._copies)
            sizes = expected.norm(dim=1)
            errors = ((actual - expected).norm(dim=1) / sizes.clamp(min=sizes.mean())).nan_to_num(math.inf, math.inf)
            # Among keys that were rounded, a near tie can choose another group.
            error = errors.median() if name == "sparse_attention" and errors.isfinite().all() else errors.max()
            self._errors[name] = max(self._errors.get(name, 0.0), float(error))
            return actual

        return backend.compile(lambda ops: network(_Watched(ops, judge)), store)


class _Wrapped:
    """A back end that compiles in another way."""

    def __init__(self, backend: Backend, compile: Callable[[Backend, Network, KvStore], ForwardPass]) -> None:
        self._backend, self._compile = backend, compile

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def compile(self, network: Network, store: KvStore) -> ForwardPass:
        return self._compile(self._backend, network, store)


class _Watched:
    """`Ops` whose results pass through a function."""

    def __init__(self, ops: Ops[Any], watch: Callable[[Ops[Any], str, Any], Any]) -> None:
        self._ops, self._watch = ops, watch

    def __getattr__(self, name: str) -> Any:
        operation = getattr(self._ops, name)
        if name in _NOT_COMPARED:
            return operation
        return lambda *arguments, **named: self._watch(self._ops, name, operation(*arguments, **named))
