"""Keeps a faulty drafter from harming a request."""

import logging
import math
import operator
from array import array
from collections.abc import Callable, Sequence
from itertools import count
from typing import TypeVar

import numpy as np

from sooner.drafters.base import DraftContext, Drafter, Outcome
from sooner.errors import one_line
from sooner.sampling.sampler import Row
from sooner.tree import ROOT, DeviceProposals, DraftTree

logger = logging.getLogger("sooner")

Result = TypeVar("Result")

TRIAL_STEPS, FEWEST_HITS = 64, 2
"""A drafter with weights whose first guesses pass less often than this has been misread, or is for another model."""
_FAIR_PRICE = 0.2
"""Above this, a sound drafter may well offer nothing."""


class FaultIsolation:
    def __init__(self, drafter: Drafter, vocab_size: int) -> None:
        self.drafter = drafter
        self.name = drafter.name
        self.faults = 0
        self._vocab_size = vocab_size
        self._trials_left, self._hits = TRIAL_STEPS if drafter.page_bytes else 0, 0
        self._on_trial: dict[DraftContext, DraftTree] = {}

    def call(self, method: Callable[[Drafter], Result]) -> Result | None:
        try:
            return method(self.drafter)
        except Exception as error:
            self._report(error)
            return None

    def draft(self, contexts: Sequence[DraftContext], *, sampled: bool = False) -> list[tuple[DraftContext, DraftTree]]:
        """The trees that are sound and not empty, with their contexts."""
        drafted = self.call(lambda drafter: list(zip(contexts, drafter.draft(contexts), strict=True))) or []
        sound = []
        for context, tree in drafted:
            try:
                if len(tree.tokens):
                    checked = self._checked(tree)
                    if sampled:
                        _check_limits(checked, context)
                        checked.proposals = self._checked_proposals(tree)
                    sound.append((context, checked))
            except Exception as error:
                self._report(error)
        if self._trials_left:
            owed = [
                one for one, _ in drafted if one.min_prob < _FAIR_PRICE and len(one.tokens) < self.drafter.longest_text
            ]
            self._on_trial = dict.fromkeys(owed, DraftTree()) | dict(sound)
        return sound

    def judge(self, outcomes: Sequence[Outcome]) -> None:
        """A useless drafter leaves the text right, so nothing else would show it."""
        for outcome in outcomes if self._on_trial else ():
            if self._trials_left and (tree := self._on_trial.get(outcome.context)) is not None:
                self._hits += (ROOT, outcome.new_tokens[0]) in tree.children()
                self._trials_left -= 1
                if not self._trials_left and self._hits < FEWEST_HITS:
                    logger.warning("drafter %s almost never guesses right; `sooner check` looks for why", self.name)
        self._on_trial = {}

    def _checked(self, tree: DraftTree) -> DraftTree:
        """A copy in plain ints and floats."""
        tokens, parents = array("i", tree.tokens).tolist(), array("i", tree.parents).tolist()
        probs = array("d", tree.probs).tolist()
        if not len(tokens) == len(parents) == len(probs):
            raise ValueError("a tree's tokens, parents and probs differ in length")
        if min(tokens) < 0 or max(tokens) >= self._vocab_size:
            raise ValueError("a guessed token is outside the vocabulary")
        if min(parents) < ROOT or not all(map(operator.lt, parents, count())):
            raise ValueError("a node comes before its parent")
        if min(probs) < 0 or not math.isfinite(sum(probs)):
            raise ValueError("a probability is negative or not finite")
        return DraftTree(tokens, parents, probs)

    def _checked_proposals(self, tree: DraftTree) -> dict[int, Row]:
        if isinstance(tree.proposals, DeviceProposals):
            return tree.proposals
        proposals = {parent: np.asarray(probs, np.float32) for parent, probs in tree.proposals.items()}
        for probs in proposals.values():
            if probs.shape != (self._vocab_size,) or not (probs.min() >= 0 and abs(probs.sum() - 1) < 1e-3):
                raise ValueError("a proposal is not a distribution over the vocabulary")
        for token, parent in zip(tree.tokens, tree.parents, strict=True):
            if parent in proposals and not proposals[parent][token]:
                raise ValueError("a sampled token has no probability in its proposal")
        return proposals

    def _report(self, error: Exception) -> None:
        self.faults += 1
        if self.faults == 10 ** int(math.log10(self.faults)):  # The 1st, 10th, 100th and so on.
            times = f" ({self.faults} times so far)" if self.faults > 1 else ""
            cause = f"{type(error).__name__}: {one_line(error)}"
            logger.warning(
                "drafter %s failed and was skipped%s, which leaves the text as it is: %s", self.name, times, cause
            )
            logger.debug("where it failed", exc_info=error)


def _check_limits(tree: DraftTree, context: DraftContext) -> None:
    depth = max(tree.depths())
    if len(tree) > context.max_nodes or depth > context.max_depth or (depth < len(tree) and not context.may_branch):
        raise ValueError("a sampled tree exceeds max_nodes, max_depth or may_branch, and cannot be pruned")
    if len(tree.children()) < len(tree):
        raise ValueError("siblings share a token, though they must be drawn without replacement")
