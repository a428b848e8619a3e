"""The interface between the engine and a way of accepting guesses."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from sooner.sampling.params import SamplingParams
from sooner.tree import DraftTree


class Claim(NamedTuple):
    """One request's guesses, and where their logits are."""

    tree: DraftTree
    first_row: int
    """The row that follows the root; node i's row is `first_row + 1 + i`."""
    position: int
    """Of the first token to come."""
    params: SamplingParams
    seed: int


@dataclass(slots=True)
class Verdict:
    path: list[int] = field(default_factory=list)
    """The accepted nodes, from the top down."""
    tokens: list[int] = field(default_factory=list)
    """Theirs, then one more from the model, which may be UNDRAWABLE."""


class Verifier(ABC):
    @abstractmethod
    def verify(self, claims: Sequence[Claim], logits: torch.Tensor) -> list[Verdict]:
        """One verdict for each claim of the batch."""
