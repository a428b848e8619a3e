"""The steps along the residual stream."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

from sooner.backends.base import Norm, Value
from sooner.layers.builder import Builder
from sooner.layers.forward import Forward


class Step(Protocol):
    @property
    def writes_cache(self) -> bool:
        """After the last step that does, only the rows that need logits go on."""

    def __call__(self, forward: Forward[Value], x: Value) -> Value:
        """May overwrite `x`."""


class Branch(Protocol):
    @property
    def writes_cache(self) -> bool: ...

    def __call__(self, forward: Forward[Value], x: Value, norm: Norm | None) -> Value:
        """Its result on `norm(x)`."""


class AddingBranch(ABC):
    """One whose last product can add to the stream as it goes."""

    writes_cache = False

    @abstractmethod
    def __call__(self, forward: Forward[Value], x: Value, norm: Norm | None, residual: Value | None = None) -> Value:
        """Its result on `norm(x)`, added to `residual` if there is one, which it may overwrite."""


@dataclass(frozen=True)
class Residual:
    """x + after(branch(before(x))) * factor"""

    before: Norm | None
    branch: Branch
    after: Norm | None = None
    factor: float = 1.0

    @property
    def writes_cache(self) -> bool:
        return self.branch.writes_cache

    def __call__(self, forward: Forward[Value], x: Value) -> Value:
        if self.after is None and self.factor == 1 and isinstance(self.branch, AddingBranch):
            return self.branch(forward, x, self.before, residual=x)
        return forward.ops.add(x, self.branch(forward, x, self.before), self.after, self.factor)


@dataclass(frozen=True)
class Scale:
    factor: float
    writes_cache = False

    def __call__(self, forward: Forward[Value], x: Value) -> Value:
        return x if self.factor == 1 else forward.ops.scale(x, self.factor)


def pre_norm(b: Builder, attention: Branch, mlp: Branch, factor: float = 1.0) -> list[Step]:
    """A layer with a norm before each branch."""
    return [
        Residual(b.norm("input_layernorm"), attention, factor=factor),
        Residual(b.norm("post_attention_layernorm"), mlp, factor=factor),
    ]


def sandwich_norm(b: Builder, attention: Branch, mlp: Branch) -> list[Step]:
    """A layer with norms before and after each branch."""
    return [
        Residual(b.norm("input_layernorm"), attention, b.norm("post_attention_layernorm")),
        Residual(b.norm("pre_feedforward_layernorm"), mlp, b.norm("post_feedforward_layernorm")),
    ]
