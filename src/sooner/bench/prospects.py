"""What might be faster than anything that a benchmark tried."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from sooner.bench.advice import choose
from sooner.bench.figures import Result, by_concurrency
from sooner.loading.pairing import SMALLER_BY
from sooner.speculation.draft_choices import WEIGHTLESS

FEW_REQUESTS = 4
"""With more in flight, the machine has little time to spare for guesses, however good."""
GOOD_WITHOUT_WEIGHTS, GOOD_WITH_WEIGHTS = 1.5, 1.2
"""Speed-ups of decoding from which nothing more is suggested."""


class Prospects(NamedTuple):
    model: str
    can_train: bool
    partner: str | None
    """A published drafter that is known to suit the model."""

    def suggest(self, results: Sequence[Result]) -> str | None:
        concurrency, group = next(iter(by_concurrency(results).items()))
        best, tried = choose(group), {name for result in group for name in result.drafters}
        if not best or not tried or concurrency > FEW_REQUESTS:
            return None
        figures, has_weights = best.overall, not tried <= WEIGHTLESS.keys()
        speedup = figures.decode_speedup
        if not speedup or speedup.overall >= (GOOD_WITH_WEIGHTS if has_weights else GOOD_WITHOUT_WEIGHTS):
            return None
        if figures.ttft_seconds > (figures.tpot_seconds or 0) * (figures.output_tokens / figures.requests - 1):
            return (
                "Most of the time went into reading the prompts, which no drafter speeds up. "
                "If your real answers are longer, raise --max-tokens."
            )
        train = f"`sooner train {shlex.quote(self.model)} --data PROMPTS --out DRAFTER`"
        if has_weights:
            own = f"The drafters gained little here. One that is trained on such prompts may gain more: {train}."
            return own if self.can_train else None
        small = f"SMALL_MODEL, which needs the same tokenizer and at most 1/{SMALLER_BY} of the size"
        return (
            "Only drafters without weights ran, and they help mostly where text repeats. "
            f"A draft model may gain more: try --draft {self.partner or small}."
        ) + f" Or train a drafter on your own prompts: {train}." * self.can_train
