"""Which tokens a structured answer allows next, through llguidance."""

import json
import threading
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from typing import Any, NamedTuple

import llguidance
import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from sooner.errors import RequestError, one_line
from sooner.sampling.structure import StructuredOutputs

# Free whitespace cuts the forced runs short, and small models get lost in it. A schema's "x-guidance" overrides this.
JSON_LAYOUT: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
_UNENFORCEABLE = ("Unimplemented keys", "Unknown format", "oneOf constraints")
_BE_LENIENT = 'remove that, or add "x-guidance": {"lenient": true} to the schema to leave it unenforced'


class GrammarState(NamedTuple):
    """A place in a grammar. Moving on gives a new state, so that branches can share what lies above them."""

    matcher: LLMatcher
    awaited: int | None
    """The token that has yet to start the grammar."""

    def copy(self) -> "GrammarState":
        return GrammarState(self.matcher.deep_copy(), self.awaited)

    def after(self, token: int) -> "GrammarState":
        if self.awaited is not None:
            return GrammarState(self.matcher, None if token == self.awaited else self.awaited)
        state = self.copy()
        state.matcher.consume_token(token)
        return state

    def allows(self, token: int) -> bool:
        return self.awaited is not None or self.matcher.validate_tokens([token]) == 1

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        return [] if self.awaited is not None or self.matcher.is_stopped() else self.matcher.compute_ff_tokens()

    def mask(self, logits: NDArray[np.float32]) -> None:
        """Rule out the illegal tokens, in place."""
        if self.awaited is not None:
            return
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        if self.matcher.is_error():
            raise RequestError(f"the grammar failed ({_first_line(self.matcher.get_error())}); simplify it")
        np.putmask(logits, np.unpackbits(~bits, count=len(logits), bitorder="little").view(bool), -np.inf)


class Grammar:
    """Follows one request's output, and any guesses after it."""

    def __init__(self, start: GrammarState, tokens: Sequence[int]) -> None:
        self._tokens = tokens
        self._length = len(tokens)
        self._states: dict[tuple[int, ...], GrammarState] = {(): start}

    def at(self, path: Sequence[int] = ()) -> GrammarState:
        if self._length < len(self._tokens):
            self._states = {(): self._follow(self._tokens[self._length :])}
            self._length = len(self._tokens)
        return self._follow(path)

    def _follow(self, path: Sequence[int]) -> GrammarState:
        key: tuple[int, ...] = ()
        state = self._states[key]
        for token in path:
            key += (token,)
            state = self._states[key] = self._states.get(key) or state.after(token)
        return state


class GrammarCompiler:
    """Threads may share one. The vocabulary is indexed for the first grammar, which takes a moment."""

    def __init__(self, tokenizer_json: Callable[[], str], vocab_size: int, eos_token_ids: Set[int]) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._eos_token_ids = sorted(token for token in eos_token_ids if token < vocab_size)
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, structure: StructuredOutputs, tokens: Sequence[int]) -> Grammar:
        """The grammar of what will be appended to `tokens`."""
        vocabulary = self._indexed_vocabulary()
        try:
            matcher = LLMatcher(vocabulary, grammar_source(structure), log_level=0)
            awaited = vocabulary.tokenize_str(structure.starts_after or "", parse_special=True)
        except Exception as error:  # The converter from GBNF raises plain exceptions.
            raise RequestError(f"the grammar cannot be read ({one_line(error)[:300]}); correct it") from None
        if matcher.is_error():
            cause = _first_line(matcher.get_error())
            remedy = _BE_LENIENT if any(phrase in cause for phrase in _UNENFORCEABLE) else "correct it"
            raise RequestError(f"the schema or grammar cannot be used ({cause}); {remedy}")
        if structure.starts_after is not None and len(awaited) != 1:
            raise RequestError(f"starts_after must be one token of this model, not {structure.starts_after!r}")
        return Grammar(GrammarState(matcher, awaited[0] if awaited else None), tokens)

    def _indexed_vocabulary(self) -> LLTokenizer:
        if not self._eos_token_ids:
            raise RequestError("this model names no end-of-text token to end a structured answer; set eos_token_id")
        with self._lock:
            if self._vocabulary is None:
                try:
                    self._vocabulary = self._index(self._tokenizer_json())
                except ValueError as error:
                    raise RequestError(
                        f"grammars cannot read this tokenizer ({one_line(error)}); drop structured_outputs"
                    ) from None
            return self._vocabulary

    def _index(self, source: str) -> LLTokenizer:
        with suppress(ValueError):
            return LLTokenizer(source, self._vocab_size, self._eos_token_ids)
        # A tokenizer may add tokens, such as one for padding, that the model has no row for.
        stored = json.loads(source)
        stored["added_tokens"] = [added for added in stored["added_tokens"] if added["id"] < self._vocab_size]
        return LLTokenizer(json.dumps(stored), self._vocab_size, self._eos_token_ids)


def grammar_source(structure: StructuredOutputs) -> str:
    if structure.regex is not None:
        return LLMatcher.grammar_from_regex(structure.regex)
    if structure.choice is not None:
        return llguidance.grammar_from("choice", json.dumps(structure.choice))
    if structure.grammar is not None:
        return llguidance.grammar_from("grammar", structure.grammar)
    return LLMatcher.grammar_from_json_schema(structure.json or '{"type": "object"}', defaults=JSON_LAYOUT)


def _first_line(message: str) -> str:
    """llguidance follows the cause with the whole grammar and its state."""
    return " ".join(message.partition("<state>")[0].split())[:300]
