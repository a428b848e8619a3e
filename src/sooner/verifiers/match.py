"""The default verifier: sample as plain decoding would, for as long as the logits are already there."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

import torch

from sooner.sampling.policy import Site, draw_tokens
from sooner.tree import ROOT
from sooner.verifiers.base import Claim, Verdict, Verifier

if TYPE_CHECKING:
    from sooner.sampling.device import DeviceSampler


class MatchVerifier(Verifier):
    """Every token is the model's own draw, so the text is the same for any tree."""

    keeps_text = True

    def verify(self, claims: Sequence[Claim], logits: torch.Tensor) -> list[Verdict]:
        decided = {}
        if claims and (sampler := claims[0].policy.sampler).is_on_device:
            decided = self._decide_on_device(claims, logits, cast("DeviceSampler", sampler))
        walked = iter(self._walk([claim for index, claim in enumerate(claims) if index not in decided], logits))
        return [decided.get(index) or next(walked) for index in range(len(claims))]

    def _decide_on_device(
        self, claims: Sequence[Claim], logits: torch.Tensor, sampler: "DeviceSampler"
    ) -> dict[int, Verdict]:
        """Draws at every node at once, for the claims whose draws do not depend on the tokens before them."""
        chosen = {
            index: one
            for index, one in enumerate(claims)
            if not (one.policy.adjusts_within(len(one.tree)) or one.tree.proposals)
        }
        draws = [
            claim.policy.draw(row, depth)
            for claim in chosen.values()
            for row, depth in enumerate([0, *claim.tree.depths()], claim.first_row)
        ]
        return ending_at(chosen, sampler.walk(logits, [one.tree for one in chosen.values()], draws)) if chosen else {}

    def _walk(self, claims: Sequence[Claim], logits: torch.Tensor) -> list[Verdict]:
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


def ending_at(claims: Mapping[int, Claim], ends: Sequence[tuple[int, int]]) -> dict[int, Verdict]:
    """From each claim's last accepted node, and the token after it."""
    return {
        index: Verdict(claim.tree.path(node), [*claim.tree.tokens_to(node), token])
        for (index, claim), (node, token) in zip(claims.items(), ends, strict=True)
    }
