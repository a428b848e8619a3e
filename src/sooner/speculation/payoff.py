"""Decides whether a drafter is worth running, from the time that it has cost and saved."""

from collections import Counter
from collections.abc import Sequence

from sooner.drafters.base import DraftContext

PROBE_SHARE = 0.006
"""The share of all time that a drafter may waste on showing that it has begun to pay."""
TRIAL_CALLS = 8
LONG_TRIAL_CALLS, LONG_TRIAL_TOKENS = 100, 3
"""A hard passage says little, so a trial goes on for this many calls while it has lost less than these tokens' time."""
FIRST_TOUCH_SECONDS = 0.05
"""A drafter's first work also maps its memory, which can take as long as dozens of calls. This much is forgiven."""
HORIZON_STEPS = 60
"""The most steps of a request over which its catching up may pay."""
_SMOOTHING = 0.1
_RESERVE_STEPS = 4


class Payoff:
    """A drafter that pays runs freely. One that does not runs on a small allowance, which its losses draw down."""

    def __init__(self) -> None:
        self._gains: dict[int, tuple[float, int]] = {}  # by batch size class: seconds per request and step, samples
        self._balance = 0.0
        self._profit = 0.0  # what calls have really saved lately, net
        self._stalled_size = 0  # the size class whose gain would need catch-ups that it cannot afford
        self._saving_for = 0.0
        self._calls = 0
        self._step_seconds = 0.0
        self._seconds_per_token = 0.0
        self._wanted: Counter[DraftContext] = Counter()  # steps in which cheaper drafters left room for this one
        self._usually_wanted = float(HORIZON_STEPS)

    def gain(self, batch: int) -> float:
        """The net seconds saved per request and step, at the nearest batch size that has been tried."""
        size = batch.bit_length()
        if size not in self._gains:
            size = min(self._gains, key=lambda known: abs(known - size), default=size)
        return self._gains.get(size, (0.0, 0))[0]

    def is_open(self, batch: int) -> bool:
        pays = self.gain(batch) > 0 and batch.bit_length() != self._stalled_size
        return pays or self._balance > 0 or self._is_on_trial(batch)

    def admit(self, contexts: Sequence[DraftContext], backlogs: Sequence[int], batch: int) -> list[DraftContext]:
        """The requests for which an open gate's drafter can afford to catch up."""
        # The first calls see a planner that knows little, so their gain is no ground for investing.
        gain, balance = self.gain(batch) if self._calls >= TRIAL_CALLS else 0.0, self._balance
        admitted: list[DraftContext] = []
        self._saving_for = 0.0
        for backlog, context in sorted(zip(backlogs, contexts, strict=True), key=lambda pair: pair[0]):
            cost = backlog * self._seconds_per_token
            is_tried = not admitted and self._is_on_trial(batch, cost)
            if not backlog or cost < gain * self._steps_left(context) or is_tried:
                admitted.append(context)
            elif 0 < cost < balance:
                admitted.append(context)
                balance -= cost
            else:
                self._saving_for = self._saving_for or cost
        return admitted

    def record_wanted(self, contexts: Sequence[DraftContext]) -> None:
        self._wanted.update(contexts)

    def record_end(self, context: DraftContext) -> None:
        if steps := self._wanted.pop(context, 0):
            self._usually_wanted += 0.4 * (min(steps, HORIZON_STEPS) - self._usually_wanted)

    def record_catch_up(self, tokens: int, seconds: float) -> None:
        measured = seconds / tokens
        # No accident halves the time, so an estimate that high is replaced, as is a missing one.
        weight = min(tokens / 256, 1.0) if 0 < self._seconds_per_token < 2 * measured else 1.0
        self._seconds_per_token += weight * (measured - self._seconds_per_token)
        self._balance -= self._charge(seconds)

    def record_call(self, batch: int, eligible: int, admitted: int, saved_seconds: float, seconds: float) -> None:
        seconds = self._charge(seconds)
        self._balance += saved_seconds - seconds
        self._calls += 1
        if self._calls == 1:  # Its cost is unknown, and its saving was priced by a prompt's pass.
            return
        self._profit += _SMOOTHING * (saved_seconds - seconds - self._profit)
        is_stalled = self._calls > TRIAL_CALLS and admitted < eligible and self._profit < 0
        self._stalled_size = batch.bit_length() if is_stalled else 0
        # A call for a few requests bears the whole fixed cost. For all, that would be shared, and each would add
        # about the work of two tokens.
        cost = min(seconds / eligible + 2 * self._seconds_per_token * (1 - admitted / eligible), seconds / admitted)
        gain, samples = self._gains.get(batch.bit_length(), (0.0, 0))
        gain += max(1 / (samples + 1), _SMOOTHING) * (saved_seconds / admitted - cost - gain)
        self._gains[batch.bit_length()] = (gain, samples + 1)

    def record_step(self, seconds: float) -> None:
        """Past profit buys little patience: the balance is capped, unless a catch-up is being saved for."""
        self._balance = min(self._balance + PROBE_SHARE * seconds, _RESERVE_STEPS * seconds + self._saving_for)
        self._step_seconds = min(seconds, 1.2 * self._step_seconds or seconds)  # A prompt's pass barely raises it.

    def _charge(self, seconds: float) -> float:
        return seconds if self._calls else max(seconds - FIRST_TOUCH_SECONDS, 0.0)

    def _is_on_trial(self, batch: int, spending: float = 0.0) -> bool:
        is_cheap = spending - self._balance < LONG_TRIAL_TOKENS * self._step_seconds / batch
        return self._calls < (LONG_TRIAL_CALLS if is_cheap else TRIAL_CALLS)

    def _steps_left(self, context: DraftContext) -> float:
        """As many as other requests had, or as this one has had already."""
        steps = min(max(self._usually_wanted, self._wanted[context]), HORIZON_STEPS)
        if context.params.max_tokens is None:
            return steps
        return min((context.prompt_length + context.params.max_tokens - len(context.tokens)) / 2, steps)
