"""Which tokens a structured answer allows next. A helper process works that out, and a slow one is not awaited."""

import itertools
import math
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sooner.errors import RequestError, SoonerError
from sooner.sampling.constrain import SOURCE
from sooner.sampling.grammar_hosts import FAIR_SECONDS, Host, Question
from sooner.sampling.grammar_limits import TOO_COSTLY
from sooner.sampling.places import Allowed
from sooner.sampling.prelude import Prelude
from sooner.system.helper import HelperEndedError
from sooner.tree import DraftTree

STARVED_SECONDS = 0.5
"""The longest wait for a quick grammar whose helper gets no core."""
IDLE_SECONDS = 0.02
"""The longest wait for slow grammars when nothing else can run. New requests are taken in after it."""
STEP_SHARE = 0.1
"""Of a step's time, what the batch will wait for slow grammars."""

_LATE = Allowed(fault="the mask is not ready")
_numbers = itertools.count()


class Rule(NamedTuple):
    allowed: Allowed

    def mask(self, logits: NDArray[np.float32]) -> None:
        """Rule out the illegal tokens, in place."""
        forced, bits, fault, also, but = self.allowed
        if fault:
            raise RequestError(fault)
        spared = [(token, logits[token]) for token in also]
        if forced:
            logits[: forced[0]] = logits[forced[0] + 1 :] = -np.inf
        elif bits:
            illegal = np.unpackbits(~np.frombuffer(bits, np.uint8), count=len(logits), bitorder="little")
            np.putmask(logits, illegal.view(bool), -np.inf)
        for token, logit in [*spared, *((token, -np.inf) for token in but if token < len(logits))]:
            logits[token] = logit


class Grammar:
    """Follows what is appended to one request's `tokens`, and any guesses after it. Only the stepping thread may."""

    def __init__(
        self,
        host: Host,
        tokens: Sequence[int],
        prelude: Prelude | None = None,
        endings: Iterable[int] = (),
        stops: Iterable[int] = (),
    ) -> None:
        """The grammar's own `starts_after` takes the place of `prelude`. `endings` may not come within `prelude`.

        `stops` may come wherever the endings may.
        """
        self.host = host
        self.waits = True
        """Whether `at` waits for a slow mask. If not, such a mask fails."""
        self._number = next(_numbers)
        self._tokens = tokens
        self._length = len(tokens)
        self._prelude = prelude if host.awaited is None else Prelude(closing=host.awaited)
        self._stage, self._endings = 0, tuple(endings) if host.awaited is None else ()
        self._stops = tuple(stops)
        self._start = None if self._prelude else len(tokens)
        """Where the grammar's text starts, once that is known."""
        self._known: dict[tuple[int, ...], Allowed] = {} if self._prelude else {(): host.start}
        self._next: Question | None = None
        self._losses = 0

    @property
    def takes_guesses(self) -> bool:
        """Guesses multiply a grammar's work, unless it forces them."""
        return not self._losses and (not self.host.is_slow or bool(self.at().allowed.forced))

    def is_ready(self, seconds: float | None = 0.0) -> bool:
        """Whether the next mask is known, after waiting that long; with None, for as long as the grammar is quick."""
        self._catch_up()
        while self._recall(()) is None:
            self._next = self._next or self._ask(())
            if not self._wait(self._next, seconds):
                return False
            self._learn((), self._next)
            self._next = None
        return True

    def at(self, path: Sequence[int] = ()) -> Rule:
        if not self.is_ready(math.inf if self.waits else 0):
            return Rule(_LATE)
        key = tuple(path)
        while (allowed := self._recall(key)) is None:
            if not self.waits and (self._losses or self.host.is_slow):
                return Rule(_LATE)
            if not self._wait(question := self._ask(key), math.inf if self.waits else None):
                return Rule(_LATE)
            self._learn(key, question)
        if self._stops and any(map(allowed.has_bit, self._endings)):
            allowed = allowed._replace(also=allowed.also + self._stops)
        return Rule(allowed)

    def constrain(self, tree: DraftTree, max_nodes: int, max_depth: int, min_prob: float) -> DraftTree:
        """The legal guesses, likeliest first, with the tokens that the grammar forces added wherever they follow."""
        room = min(max_nodes, max_depth)
        forced = self.at().allowed.forced[:room]
        if self._start is None and (not forced or self.at().allowed.also):
            return tree.prune(max_nodes, max_depth, min_prob)
        if self._start is not None and tree and len(forced) < room and not self.host.is_slow:
            question = self._ask(tree, max_nodes, max_depth, min_prob)
            if self._wait(question, None) and isinstance(question.result, DraftTree):
                return question.result
            self._losses += question.result is not None
        chain = DraftTree.chain(forced, 1.0)
        chain.sources = [SOURCE] * len(forced)
        return chain

    def release(self) -> None:
        self.host.release(self._number)
        self._known, self._next = {}, None

    def _catch_up(self) -> None:
        if new := tuple(self._tokens[self._length :]):
            allowed = self._recall(new)
            if self._start is None and self._prelude:
                self._stage, start = self._prelude.follow(self._stage, new)
                self._start = None if start is None else self._length + start
            self._known = {} if allowed is None or self._start is None else {(): allowed}
            self._length += len(new)

    def _recall(self, path: tuple[int, ...]) -> Allowed | None:
        """What may follow the path, if that is known without asking."""
        if self._start is None and self._prelude:
            stage, start = self._prelude.follow(self._stage, path)
            if start is None:
                return self._prelude.allowed(stage, self.host.start, self._endings)
            if start == len(path):
                return self.host.start
        if path in self._known:
            return self._known[path]
        for length in reversed(range(len(path))):
            if (above := self._known.get(path[:length])) is not None:
                below = len(path) - length
                is_in_run = len(above.forced) > below and above.forced[:below] == path[length:]
                return Allowed(above.forced[below:]) if is_in_run else None
        return None

    def _ask(self, query: tuple[int, ...] | DraftTree, *bounds: Any) -> Question:
        start = self._start
        if start is None:  # The grammar starts within the path.
            assert isinstance(query, tuple)
            assert self._prelude
            start, query = self._length, query[self._prelude.follow(self._stage, query)[1] :]
        return self.host.ask(Question(self._number, self._tokens, start, self._length, (query, *bounds)))

    def _wait(self, question: Question, seconds: float | None) -> bool:
        if seconds is None:
            return self.host.wait_while_quick(question, STARVED_SECONDS)
        return self.host.wait(question, seconds)

    def _learn(self, path: tuple[int, ...], question: Question) -> None:
        """Guesses or other answers may be why the helper ended. So the request has one more try, without guesses."""
        if isinstance(result := question.result, Allowed):
            self._known[path] = result
            return
        self._losses += 1
        if isinstance(result, SoonerError) or self._losses > 1:
            self._known[path] = Allowed(fault=TOO_COSTLY if isinstance(result, HelperEndedError) else str(result))


def await_masks(grammars: Sequence[Grammar], step_seconds: float, *, has_other_work: bool) -> list[Grammar]:
    """Those whose masks are late, and which have to sit the step out."""
    for grammar in grammars:
        grammar.host.fair_seconds = max(FAIR_SECONDS, STEP_SHARE * step_seconds)
    asked = [grammar for grammar in grammars if not grammar.is_ready()]  # The helpers work side by side.
    slow = [grammar for grammar in asked if not grammar.is_ready(None)]
    is_alone = not has_other_work and all(grammar.host.is_slow for grammar in grammars)
    deadline = time.monotonic() + max(STEP_SHARE * step_seconds, IDLE_SECONDS if is_alone else 0)
    return [grammar for grammar in slow if not grammar.is_ready(deadline - time.monotonic())]
