"""The interface between the engine and a way of accepting guesses."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from sooner.sampling.noise import Stream
from sooner.sampling.policy import Policy, Site, draw_tokens
from sooner.sampling.sampler import Row
from sooner.tree import DraftTree


class Claim(NamedTuple):
    """One request's guesses, and where their logits are. Node -1 is the root."""

    tree: DraftTree
    first_row: int
    """The row that follows the root; node i's row is `first_row + 1 + i`."""
    position: int
    """Of the first token to come."""
    policy: Policy

    def site(self, node: int) -> Site:
        return Site(self.policy, self.first_row + 1 + node, self.tree.tokens_to(node))

    def sample(self, logits: torch.Tensor, node: int) -> int:
        """The token that plain decoding would write after `node`, or -1 if the logits are not finite."""
        return draw_tokens(logits, [self.site(node)])[0]

    def probs(self, logits: torch.Tensor, node: int) -> Row | None:
        """The model's distribution after `node` under the request's options, or None if the logits are not finite."""
        return self.policy.probs(logits[self.first_row + 1 + node], self.tree.tokens_to(node))

    def uniform(self, node: int) -> float:
        """The number from 0 to 1 that decides whether `node` passes."""
        return self.policy.uniform(Stream.ACCEPT, node)

    def redraw(self, weights: Row, node: int) -> int:
        """A token to follow `node` in place of its rejected children."""
        return self.policy.pick(weights, Stream.RESIDUAL, node)


@dataclass(slots=True)
class Verdict:
    path: list[int] = field(default_factory=list)
    """The accepted nodes, from the top down."""
    tokens: list[int] = field(default_factory=list)
    """Theirs, then one more from the model, which is -1 if its logits are not finite."""

    def fits(self, tree: DraftTree, vocab_size: int) -> bool:
        *guessed, last = self.tokens or [vocab_size]
        is_path = not (guessed or self.path) or (tree.follow(guessed) == self.path and len(guessed) == len(self.path))
        return is_path and -1 <= last < vocab_size


class Verifier(ABC):
    keeps_text = False
    """Whether every token is the model's own draw. Only then does the planner run, and do drafts share its noise."""
    takes_samples = False
    """Whether it uses `tree.proposals`. Draft models then sample their guesses."""
    takes_sampled_trees = True
    """False if it can use only one chain of samples."""

    @abstractmethod
    def verify(self, claims: Sequence[Claim], logits: torch.Tensor) -> list[Verdict]:
        """One verdict for each claim of the batch."""
