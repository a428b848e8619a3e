"""Accepts guesses at given rates, whatever the model says. For capacity tests only."""

import logging
from collections.abc import Sequence
from itertools import pairwise

import torch

from sooner.checks import check_number
from sooner.errors import OptionError
from sooner.sampling.policy import draw_tokens
from sooner.tree import ROOT
from sooner.verifiers.base import Claim, Verdict, Verifier

logger = logging.getLogger("sooner")

MAX_LENGTH = 513


class SyntheticVerifier(Verifier):
    """`rates[i]` is the chance that the first i + 1 guesses all pass. `length` is the mean of tokens per step."""

    takes_sampled_trees = False

    def __init__(self, *, length: float | None = None, rates: Sequence[float] | float | None = None) -> None:
        if (length is None) == (rates is None):
            raise OptionError("synthetic needs either length or rates; write synthetic:length=3 or rates=[0.8,0.5]")
        if length is not None:
            whole, fraction = divmod(check_number("synthetic's length", length, 1, MAX_LENGTH) - 1, 1)
            rates = [1.0] * int(whole) + [fraction] * (fraction > 0)
        listed = rates if isinstance(rates, list | tuple) else [rates]
        self.rates = [check_number("each of synthetic's rates", rate, 0, 1) for rate in listed]
        if any(later > earlier for earlier, later in pairwise(self.rates)):
            raise OptionError(f"synthetic's rates must be non-increasing, not {self.rates}")
        logger.warning(
            "the synthetic verifier accepts guesses blindly: THE TEXT IS MEANINGLESS; use it only for load tests"
        )

    def verify(self, claims: Sequence[Claim], logits: torch.Tensor) -> list[Verdict]:
        paths = [claim.tree.first_chain()[: sum(claim.uniform(ROOT) < rate for rate in self.rates)] for claim in claims]
        sites = [claim.site(path[-1] if path else ROOT) for claim, path in zip(claims, paths, strict=True)]
        return [
            Verdict(path, [*site.path, token])
            for path, site, token in zip(paths, sites, draw_tokens(logits, sites), strict=True)
        ]
