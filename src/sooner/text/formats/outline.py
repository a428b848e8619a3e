"""What the engine knows of a chat's reply before it is written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from sooner.sampling.budget import Budget
from sooner.sampling.params import SamplingParams
from sooner.sampling.prelude import Prelude
from sooner.sampling.structure import StructuredOutputs
from sooner.text.formats.chat_format import ChatFormat
from sooner.text.formats.marks import Marks
from sooner.text.formats.reasoning import Preamble


class Encoder(Protocol):
    """A tokenizer, as far as an outline needs it."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def token_bytes(self, token: int) -> bytes: ...


@dataclass(frozen=True, kw_only=True)
class Outline:
    format: ChatFormat
    marks: Marks
    reasoning: Literal["open", "possible", "over"]
    """At the end of the prompt."""
    opens_answer: bool
    """Whether the reply is a text of its own, and not the rest of a message."""
    tools: Mapping[str, Any] = field(default_factory=dict)
    """The parameters of those whose calls are read, by name."""
    several_calls: bool = True
    has_call_grammar: bool = False
    """Whether the request's grammar was made from its tools."""
    may_be_text: bool = False
    """Whether that grammar also takes any text, and so binds only the calls."""
    fixed_texts: Sequence[Sequence[int]] = ()
    """The stretches that are the same in every call of one of its tools, if it is free to call them."""

    @classmethod
    def after(cls, prompt: str, form: ChatFormat, marks: Marks, *, opens_answer: bool) -> Outline:
        ending, thinking = prompt[-256:].rstrip(), form.thinking
        outline = cls(format=form, marks=marks, reasoning="over", opens_answer=opens_answer)
        if thinking and ending.endswith(thinking.opening):
            return replace(outline, reasoning="open")
        is_possible = thinking and form.reasons and opens_answer and not ending.endswith(thinking.closing)
        return replace(outline, reasoning="possible") if is_possible else outline

    def under(self, params: SamplingParams) -> Outline:
        """A grammar waits for a token. Reasoning that ends in plain text has to give way to it."""
        structure, thinking = StructuredOutputs.from_option(params.structured_outputs), self.format.thinking
        if not structure or not thinking:
            return self
        # A caller's grammar may demand the space that is otherwise trimmed from the start of an answer.
        outline = replace(self, opens_answer=self.opens_answer and self.has_call_grammar)
        if structure.starts_after:
            return outline
        source = "" if self.has_call_grammar else structure.grammar or ""
        covers_reply = self.reasoning == "possible" and any(one in source for one in ("<[", *thinking.markers))
        return replace(outline, reasoning="over") if covers_reply or thinking.closing not in self.marks.ids else outline

    def preamble(self, stops: Sequence[str]) -> Preamble | None:
        """A stop string that holds the closing marker is meant for the reasoning."""
        thinking = self.format.thinking
        if not thinking or not stops or any(thinking.closing in stop for stop in stops):
            return None
        return Preamble(thinking, is_open=self.reasoning == "open")

    def prelude(self, tokenizer: Encoder) -> Prelude | None:
        """The reasoning, as what comes before a grammar's text."""
        if not (thinking := self.format.thinking) or self.reasoning == "over":
            return None
        opening = () if self.reasoning == "open" else self._encode(thinking.opening, tokenizer)
        gaps = [ids[0] for gap in ("\n", "\n\n") if len(ids := self._encode(gap, tokenizer)) == 1]
        return Prelude(
            closing=self.marks.ids[thinking.closing],
            opening=opening,
            is_optional=bool(opening) and not thinking.is_certain,
            bridge=self._encode(self._bridge, tokenizer),
            gaps=() if thinking.bridge else tuple(gaps),
        )

    def budget(self, tokens: int, tokenizer: Encoder) -> Budget | None:
        if not (thinking := self.format.thinking) or self.reasoning == "over":
            return None
        opening = "" if self.reasoning == "open" else thinking.opening
        closing = self._encode(thinking.closing, tokenizer)
        opener = self.marks.ids.get(thinking.markers[0]) if opening else None

        def is_reasoning(reply: Sequence[int]) -> bool:
            text = b"".join(map(tokenizer.token_bytes, reply)).decode(errors="replace")
            is_closed = closing[0] in reply if thinking.closing in self.marks.ids else thinking.closing in text
            return text.lstrip().startswith(opening) and opener in (None, *reply) and not is_closed

        ending = closing + self._encode(self._bridge, tokenizer)
        return Budget(len(self._encode(opening, tokenizer)) + tokens, ending, is_reasoning)

    @property
    def _bridge(self) -> str:
        assert self.format.thinking
        has_headers = self.format.takes_tools and (self.has_call_grammar or bool(self.fixed_texts))
        return self.format.thinking.bridge + ("" if has_headers else self.format.thinking.answer_opening)

    def _encode(self, literal: str, tokenizer: Encoder) -> tuple[int, ...]:
        return tuple(tokenizer.encode(literal, add_special_tokens=False))
