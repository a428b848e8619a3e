"""The helper processes that run grammars: one for each grammar in use, which all its answers share."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any

from sooner.errors import RequestError, SoonerError
from sooner.sampling.grammar_limits import TOO_COSTLY
from sooner.sampling.places import Allowed
from sooner.sampling.structure import StructuredOutputs
from sooner.system.helper import Helper, HelperEndedError
from sooner.system.imports import require

MOST_COMPILING = 2
MOST_REMEMBERED = 64
MOST_IDLE = 8
FAIR_SECONDS = 0.003
"""The CPU time that a question may take on average. Masks for JSON take a tenth of it."""
SLOW_SECONDS = 0.03
"""A grammar is slow while it is this far beyond its fair time."""
MOST_DEBT_SECONDS = 0.2
"""So that one that has become quick again is soon forgiven."""


@dataclass(eq=False)
class Question:
    """About the answer `number`, whose text is `tokens[start:end]`. `query` holds the rest of what `advance` takes."""

    number: int
    tokens: Sequence[int]
    start: int
    end: int
    query: tuple[Any, ...]
    result: Any = None
    """A HelperEndedError if it ended the helper, or a SoonerError if there is none to ask."""


class Host:
    """A compiled grammar. If its helper ends, the next question starts another, which follows each answer anew."""

    def __init__(self, hosts: "GrammarHosts", structure: StructuredOutputs) -> None:
        self._hosts, self._structure = hosts, structure
        helper = hosts.branch()
        self.start: Allowed
        self.awaited: int | None
        try:
            self.start, self.awaited = helper.call("compile", structure)
        except SoonerError:
            helper.close()
            raise
        self.fair_seconds = FAIR_SECONDS
        self._helper: Helper | None = helper
        self._questions: deque[Question] = deque()
        self._asked: Question | None = None
        self._is_compiling = False
        self._followed: dict[int, int] = {}
        """For each answer that has asked, the end of the text that the helper has."""
        self._ended: list[int] = []
        self._debt = 0.0

    @property
    def is_slow(self) -> bool:
        return self._debt > SLOW_SECONDS

    def ask(self, question: Question) -> Question:
        if not self._followed:
            self._hosts.mark_busy(self)
        self._followed.setdefault(question.number, 0)
        self._questions.append(question)
        self._send()
        return question

    def wait(self, question: Question, seconds: float) -> bool:
        """Whether the question has its result."""
        deadline = time.monotonic() + seconds
        while question.result is None:
            assert self._helper
            if not self._helper.wait(deadline - time.monotonic()):
                return False
            self._receive(self._helper)
            self._send()
        return True

    def wait_while_quick(self, question: Question, seconds: float) -> bool:
        """Quickness is judged by CPU time, so that a busy machine makes no grammar slow."""
        deadline = time.monotonic() + seconds
        while not self.wait(question, 0 if self.is_slow else SLOW_SECONDS / 3):
            assert self._helper
            if self.is_slow or time.monotonic() > deadline or self._helper.seconds_so_far() > SLOW_SECONDS:
                self._debt = max(self._debt, SLOW_SECONDS + FAIR_SECONDS)
                return False
        return True

    def release(self, number: int) -> None:
        if self._followed.pop(number, None) is None:
            return
        self._questions = deque(question for question in self._questions if question.number != number)
        self._ended.append(number)
        if self._followed:
            return
        if self._helper and not (self._asked or self._is_compiling or self._helper.gives_way):
            self._hosts.mark_idle(self)
        else:
            self.end_helper()

    def end_helper(self) -> None:
        if self._helper:
            self._helper.close()
        self._helper, self._asked, self._is_compiling = None, None, False
        self._followed, self._ended = dict.fromkeys(self._followed, 0), []

    def _send(self) -> None:
        """One question at a time, so that sending never waits for a busy helper."""
        while self._questions and not (self._asked or self._is_compiling):
            try:
                if self._helper is None:
                    self._helper, self._is_compiling = self._hosts.branch(), True
                    self._helper.ask("compile", self._structure)
                    return
                question = self._asked = self._questions.popleft()
                tokens = question.tokens[max(question.start, self._followed[question.number]) : question.end]
                ended, self._ended, self._followed[question.number] = self._ended, [], question.end
                self._helper.ask("advance", ended, question.number, tokens, *question.query)
            except (HelperEndedError, SoonerError) as error:
                self._fail(error)

    def _receive(self, helper: Helper) -> None:
        try:
            result = helper.answer()
        except (HelperEndedError, SoonerError) as error:
            self._fail(error)
            return
        if self._asked:
            self._asked.result = result
            self._debt = min(max(self._debt + helper.seconds - self.fair_seconds, 0), MOST_DEBT_SECONDS)
            if self._debt == MOST_DEBT_SECONDS:
                helper.give_way()
        self._asked, self._is_compiling = None, False

    def _fail(self, error: Exception) -> None:
        if self._asked or self._questions:
            (self._asked or self._questions.popleft()).result = error.with_traceback(None)
        self.end_helper()


class GrammarHosts:
    """Any thread may call `compile`. The vocabulary is indexed for the first grammar, which takes a moment."""

    def __init__(self, tokenizer_json: Callable[[], str], vocab_size: int, eos_token_ids: Set[int]) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._eos_token_ids = sorted(token for token in eos_token_ids if token < vocab_size)
        self._trunk: Helper | None = None
        self._trunk_lock = threading.Lock()
        self._is_closed = False
        self._turns = threading.Semaphore(MOST_COMPILING)
        self._lock = threading.Lock()
        self._remembered: OrderedDict[tuple[StructuredOutputs, str | None], Host | None] = OrderedDict()
        """None stands for a grammar that is too costly."""
        self._idle: list[Host] = []

    def compile(self, structure: StructuredOutputs, cache_salt: str | None) -> Host:
        """Each salt has its own, or a quick answer would tell that another tenant uses the same schema."""
        if not self._eos_token_ids:
            raise RequestError("this model names no end-of-text token to end a structured answer; set eos_token_id")
        key = (structure.without_class(), cache_salt)
        try:
            host = self._recall(key)
        except KeyError:
            with self._turns:
                host = self._compile(key)
        if host is None:
            raise RequestError(TOO_COSTLY)
        return host

    def branch(self) -> Helper:
        with self._trunk_lock:
            if self._is_closed:
                raise RequestError("the engine has stopped; send the request again later")
            try:
                if not (self._trunk and self._trunk.is_idle):
                    require("llguidance", "a structured answer", RequestError)
                    from sooner.sampling.grammar_worker import GrammarWorker

                    trunk = Helper.spawn(GrammarWorker)
                    trunk.may_give_way = False  # Its branches would inherit the lower priority.
                    trunk.call("index", self._tokenizer_json(), self._vocab_size, self._eos_token_ids)
                    self._trunk = trunk
                return self._trunk.branch()
            except HelperEndedError:
                raise RequestError("the helper process for grammars has ended; check the memory, and retry") from None

    def mark_busy(self, host: Host) -> None:
        with self._lock:
            if host in self._idle:
                self._idle.remove(host)

    def mark_idle(self, host: Host) -> None:
        with self._lock:
            self._idle.append(host)
            if len(self._idle) > MOST_IDLE:
                self._idle.pop(0).end_helper()

    def close(self) -> None:
        with self._trunk_lock, self._lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop().end_helper()
            self._remembered.clear()
            if self._trunk:
                self._trunk.close()

    def _recall(self, key: tuple[StructuredOutputs, str | None]) -> Host | None:
        with self._lock:
            self._remembered.move_to_end(key)
            return self._remembered[key]

    def _compile(self, key: tuple[StructuredOutputs, str | None]) -> Host | None:
        try:
            return self._recall(key)  # Another thread's turn may have been for the same.
        except KeyError:
            pass
        try:
            self.mark_idle(host := Host(self, key[0]))
        except HelperEndedError:
            host = None
        with self._lock:
            self._remembered[key] = host
            if len(self._remembered) > MOST_REMEMBERED:
                self._remembered.popitem(last=False)
        return host
