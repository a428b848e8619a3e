"""Rejection sampling, on chains and trees."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from sooner.sampling.noise import Stream
from sooner.sampling.sampler import UNDRAWABLE, Row
from sooner.tree import ROOT, DeviceProposals
from sooner.verifiers.base import Claim, Verdict
from sooner.verifiers.match import MatchVerifier, ending_at

if TYPE_CHECKING:
    from sooner.sampling.device import DeviceSampler


class RejectionVerifier(MatchVerifier):
    """Accepts a sampled child with chance min(1, p/q). Each rejection leaves max(p - q, 0) for the next sibling.

    For children that were not sampled, q is one-hot, and that comes to drawing from p and seeing whether it is one of
    them. So those are matched, which is quicker and leaves the text as it was.
    """

    keeps_text = False
    takes_samples = True

    def _decide_on_device(
        self, claims: Sequence[Claim], logits: torch.Tensor, sampler: "DeviceSampler"
    ) -> dict[int, Verdict]:
        decided = super()._decide_on_device(claims, logits, sampler)
        chosen = {index: one for index, one in enumerate(claims) if isinstance(one.tree.proposals, DeviceProposals)}
        draws, uniforms = [], []
        for claim in chosen.values():
            policy, length = claim.policy, len(claim.tree)
            draws += [
                policy.keyed_draw(claim.first_row + 1 + node, Stream.RESIDUAL, node) for node in range(ROOT, length - 1)
            ]
            draws.append(policy.draw(claim.first_row + length, length))
            uniforms += [0.0, *map(claim.uniform, range(length))]
        if chosen:
            decided |= ending_at(chosen, sampler.reject(logits, [one.tree for one in chosen.values()], draws, uniforms))
        return decided

    def _choose(self, logits: torch.Tensor, places: Sequence[tuple[Claim, int, list[int]]]) -> list[int]:
        matched = iter(super()._choose(logits, [place for place in places if place[1] not in place[0].tree.proposals]))
        return [
            self._contest(claim, logits, node) if node in claim.tree.proposals else next(matched)
            for claim, node, _ in places
        ]

    def _contest(self, claim: Claim, logits: torch.Tensor, node: int) -> int:
        tree, p = claim.tree, claim.probs(logits, node)
        if p is None:
            return UNDRAWABLE
        q = tree.proposals[node].copy()
        for child in (child for child, parent in enumerate(tree.parents) if parent == node):
            token = tree.tokens[child]
            q /= q.sum()
            if claim.uniform(child) * float(q[token]) < float(p[token]):
                return token
            p = self._residual(p, q)
            q[token] = 0
        return claim.redraw(p, node)

    def _residual(self, p: Row, q: Row) -> Row:
        excess: Row = np.maximum(p - q, 0)
        # Nothing is left only if the two are equal but for rounding.
        return excess / total if (total := excess.sum()) > 0 else p
