"""Compiles one grammar and follows its answers, in a helper process.

llguidance's own limits miss some grammars: a long chain of references overflows its stack, and a long row of optional
parts takes all memory, at any point of the answer. Most of its calls also hold the GIL.
"""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import llguidance
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from sooner.errors import RequestError, one_line
from sooner.sampling.constrain import constrain
from sooner.sampling.grammar_limits import ANSWER_BYTES, MEMORY_BYTES, SECONDS
from sooner.sampling.places import Allowed, Place, failure
from sooner.sampling.structure import JSON_LAYOUT, StructuredOutputs
from sooner.system import limits
from sooner.tree import DraftTree

# Copies of a matcher share its lexer, with its cache, its fuel and its errors. Under the lexer's limits, guesses and
# other answers would decide where an answer fails, so time and memory bound it instead. Each copy has its own parser.
_PARSER_LIMITS = LLParserLimits(initial_lexer_fuel=2**60, step_lexer_fuel=2**60, max_lexer_states=2**30)
_UNENFORCEABLE = ("Unimplemented keys", "Unknown format", "oneOf constraints")
_BE_LENIENT = 'remove that, or add "x-guidance": {"lenient": true} to the schema to leave it unenforced'


class GrammarWorker:
    """One helper indexes the vocabulary. Each grammar is compiled in a branch of it."""

    def __init__(self) -> None:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A branch would lack the threads.
        self._answers: dict[int, dict[tuple[int, ...], Place]] = {}
        """For each, the place after its text, and those after paths of guesses."""

    def index(self, tokenizer_json: str, vocab_size: int, eos_token_ids: list[int]) -> None:
        try:
            self._vocabulary = _index(tokenizer_json, vocab_size, eos_token_ids)
        except ValueError as error:
            raise RequestError(
                f"grammars cannot read this tokenizer ({one_line(error)}); drop structured_outputs"
            ) from None

    def compile(self, structure: StructuredOutputs) -> tuple[Allowed, int | None]:
        """What may come first, and the token that has to start the grammar."""
        self._base_bytes = limits.data_bytes()
        self._renew_limits()
        try:
            matcher = LLMatcher(self._vocabulary, _source(structure), log_level=0, limits=_PARSER_LIMITS)
            awaited = self._vocabulary.tokenize_str(structure.starts_after or "", parse_special=True)
        except Exception as error:  # The converter from GBNF raises plain exceptions.
            raise RequestError(f"the grammar cannot be read ({one_line(error)[:300]}); correct it") from None
        if cause := failure(matcher):
            remedy = _BE_LENIENT if any(phrase in cause for phrase in _UNENFORCEABLE) else "correct it"
            raise RequestError(f"the schema or grammar cannot be used ({cause}); {remedy}")
        if structure.starts_after is not None and len(awaited) != 1:
            raise RequestError(f"starts_after must be one token of this model, not {structure.starts_after!r}")
        self._start = Place(matcher, self._vocabulary).with_mask()
        if fault := self._start.allowed.fault:
            raise RequestError(fault)
        return self._start.allowed, awaited[0] if awaited else None

    def advance(
        self, ended: Iterable[int], answer: int, tokens: Sequence[int], query: tuple[int, ...] | DraftTree, *bounds: Any
    ) -> Allowed | DraftTree:
        """Forgets the `ended` answers and extends one. Returns what may follow a path, or a tree's legal part."""
        for number in ended:
            self._answers.pop(number, None)
        places = self._answers.setdefault(answer, {(): self._start})
        self._renew_limits()
        if tokens:
            place = places[()]
            for length, token in enumerate(tokens, 1):
                known = places.get(tuple(tokens[:length])) if length < len(places) else None
                place = known or self._after(place, token)
            places = self._answers[answer] = {(): place}
        if isinstance(query, DraftTree):
            return constrain(query, places[()], *bounds)
        for length, token in enumerate(query):
            if query[: length + 1] not in places:
                places[query[: length + 1]] = self._after(places[query[:length]], token)
        return places[query].allowed

    def _after(self, place: Place, token: int) -> Place:
        self._renew_limits()
        return place.after(token)

    def _renew_limits(self) -> None:
        limits.limit(SECONDS, self._base_bytes + MEMORY_BYTES + ANSWER_BYTES * len(self._answers))


def _index(source: str, vocab_size: int, eos_token_ids: list[int]) -> LLTokenizer:
    with suppress(ValueError):
        return LLTokenizer(source, vocab_size, eos_token_ids)
    # A tokenizer may add tokens, such as one for padding, that the model has no row for.
    stored = json.loads(source)
    stored["added_tokens"] = [added for added in stored["added_tokens"] if added["id"] < vocab_size]
    return LLTokenizer(json.dumps(stored), vocab_size, eos_token_ids)


def _source(structure: StructuredOutputs) -> str:
    if structure.regex is not None:
        return LLMatcher.grammar_from_regex(structure.regex)
    if structure.choice is not None:  # As one terminal, since the parser takes only 2,000 alternatives.
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, structure.choice))}")
    if structure.grammar is not None:
        return llguidance.grammar_from("grammar", structure.grammar)
    return LLMatcher.grammar_from_json_schema(structure.json or '{"type": "object"}', defaults=JSON_LAYOUT)
