"""Block verification (Sun et al., arXiv 2403.10444): a chain of samples is judged as a whole."""

from collections.abc import Sequence

import numpy as np
import torch

from sooner.sampling.sampler import Row
from sooner.tree import ROOT
from sooner.verifiers.base import Claim, Verdict
from sooner.verifiers.match import MatchVerifier


class BlockVerifier(MatchVerifier):
    """A likely token can make up for an unlikely one before it, so at least as many pass as under rejection sampling.

    Guesses that were not sampled have nothing to gain from that, and are matched.
    """

    keeps_text = False
    takes_samples = True
    takes_sampled_trees = False

    def verify(self, claims: Sequence[Claim], logits: torch.Tensor) -> list[Verdict]:
        matched = iter(super().verify([claim for claim in claims if ROOT not in claim.tree.proposals], logits))
        return [self._judge(claim, logits) if ROOT in claim.tree.proposals else next(matched) for claim in claims]

    def _judge(self, claim: Claim, logits: torch.Tensor) -> Verdict:
        tree = claim.tree
        nodes = [ROOT, *tree.first_chain()]
        # The last node that passes wins. `survival` is the paper's running product, capped at 1.
        survival, depth = 1.0, 0
        accepted, residual = 0, None
        while depth + 1 < len(nodes) and (q := tree.proposals.get(node := nodes[depth])) is not None:
            if (p := claim.probs(logits, node)) is None:
                break
            excess: Row = np.maximum(np.float32(survival) * p - q, 0)
            mass = float(excess.sum())
            if survival == 1 or claim.uniform(node) * (mass + 1 - survival) < mass:
                accepted, residual = depth, excess if mass > 0 else p
            depth += 1
            token = tree.tokens[nodes[depth]]
            survival = min(1.0, survival * float(p[token]) / float(q[token]))
        if claim.uniform(nodes[depth]) < survival:
            accepted, residual = depth, None
        node = nodes[accepted]
        last = claim.sample(logits, node) if residual is None else claim.redraw(residual, node)
        return Verdict(nodes[1 : accepted + 1], [*tree.tokens_to(node), last])
