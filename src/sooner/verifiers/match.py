"""The default verifier: sample as plain decoding would, for as long as the logits are already there."""

from collections.abc import Sequence

import torch

from sooner.sampling.sampler import Draw, Sampler
from sooner.tree import ROOT
from sooner.verifiers.base import Claim, Verdict, Verifier


class MatchVerifier(Verifier):
    """Every token is the model's own draw, so the text is the same for any tree."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def verify(self, claims: Sequence[Claim], logits: torch.Tensor) -> list[Verdict]:
        verdicts = [Verdict() for _ in claims]
        walks = [(claim, claim.tree.children(), verdict, ROOT) for claim, verdict in zip(claims, verdicts, strict=True)]
        while walks:
            draws = [
                Draw.for_target(
                    claim.first_row + 1 + node, claim.params, claim.seed, claim.position + len(verdict.path)
                )
                for claim, _, verdict, node in walks
            ]
            deeper = []
            for (claim, children, verdict, node), token in zip(walks, self._sampler.draw(logits, draws), strict=True):
                verdict.tokens.append(token)
                if (child := children.get((node, token))) is not None:
                    verdict.path.append(child)
                    deeper.append((claim, children, verdict, child))
            walks = deeper
        return verdicts
