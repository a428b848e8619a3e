"""The default verifier: sample as plain decoding would, for as long as the logits are already there."""

from collections.abc import Sequence

import torch

from sooner.sampling.policy import Site, draw_tokens
from sooner.tree import ROOT
from sooner.verifiers.base import Claim, Verdict, Verifier


class MatchVerifier(Verifier):
    """Every token is the model's own draw, so the text is the same for any tree."""

    keeps_text = True

    def verify(self, claims: Sequence[Claim], logits: torch.Tensor) -> list[Verdict]:
        verdicts = [Verdict() for _ in claims]
        walks = [(claim, claim.tree.children(), verdict, ROOT) for claim, verdict in zip(claims, verdicts, strict=True)]
        while walks:
            tokens = self._choose(logits, [(claim, node, verdict.tokens) for claim, _, verdict, node in walks])
            deeper = []
            for (claim, children, verdict, node), token in zip(walks, tokens, strict=True):
                verdict.tokens.append(token)
                if (child := children.get((node, token))) is not None:
                    verdict.path.append(child)
                    deeper.append((claim, children, verdict, child))
            walks = deeper
        return verdicts

    def _choose(self, logits: torch.Tensor, places: Sequence[tuple[Claim, int, list[int]]]) -> list[int]:
        """The token after each (claim, node, tokens down to the node)."""
        return draw_tokens(
            logits, [Site(claim.policy, claim.first_row + 1 + node, path) for claim, node, path in places]
        )
