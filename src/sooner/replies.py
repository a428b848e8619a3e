"""What a request gives back."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from sooner.errors import RequestError
from sooner.notebook import reply_html

FinishReason = Literal["stop", "length", "abort", "error"]

_REPR_CHARACTERS = 60


@dataclass(slots=True)
class Stats:
    """Raw counts for one request. The first token comes from the prompt's pass, and all others from decoding steps."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Prompt tokens that were found in the prefix cache."""
    output_tokens: int = 0
    steps: int = 0
    drafted_tokens: int = 0
    """Guesses that the model verified."""
    drafted_by: dict[str, int] = field(default_factory=dict)
    accepted_by: dict[str, int] = field(default_factory=dict)
    """Guesses that became output, by drafter."""
    acceptance_histogram: list[int] = field(default_factory=list)
    """Of the steps that had guesses, how many accepted none, one, two and so on."""
    preemptions: int = 0
    queue_seconds: float = 0.0
    first_token_seconds: float = 0.0
    decode_seconds: float = 0.0

    @property
    def accepted_tokens(self) -> int:
        return sum(self.accepted_by.values())

    @property
    def tokens_per_step(self) -> float:
        """1 for plain decoding; 5 if chains of four guesses are always right."""
        return (self.output_tokens - 1) / self.steps if self.steps else 1.0

    @property
    def tokens_per_second(self) -> float:
        """After the first token."""
        return (self.output_tokens - 1) / self.decode_seconds if self.decode_seconds else 0.0


def tokens_per_step(stats: Sequence[Stats]) -> float:
    """Over several requests."""
    steps = sum(one.steps for one in stats)
    return sum(one.output_tokens - 1 for one in stats) / steps if steps else 1.0


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    """1 for the likeliest token."""
    decoded_token: str


Logprobs = dict[int, Logprob]
"""At one position, by token id: the token that stands there, then the likeliest ones."""


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str
    """A JSON object."""

    def to_dict(self) -> dict[str, Any]:
        """As it stands among a message's `tool_calls`."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(slots=True, repr=False)
class Reply:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    """Including the token that stopped it."""
    finish_reason: FinishReason = "error"
    stop_reason: str | int | None = None
    """The stop string or the id from `stop_token_ids` that ended it."""
    error: str | None = None
    logprobs: Sequence[Logprobs] | None = None
    prompt_logprobs: Sequence[Logprobs | None] | None = None
    """None for the first token, which nothing predicts."""
    prompt_token_ids: list[int] = field(default_factory=list)
    seed: int | None = None
    """Passing it again repeats the text."""
    stats: Stats = field(default_factory=Stats)
    content: str = ""
    """`text`, without a chat's reasoning and calls."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    _parsed: Any = field(default=None, compare=False)
    _parse_error: str | None = field(default=None, compare=False)
    _written: tuple[Sequence[str], Sequence[str | None]] | None = field(default=None, compare=False)
    """Each token's text, and the drafter that guessed it."""

    @property
    def parsed(self) -> Any:
        """The answer as an instance of the Pydantic class that was its schema, or else as plain JSON values.

        None if no JSON was asked for, or the model called tools. If it was cut short, this raises RequestError.
        """
        if error := self.error or self._parse_error:
            raise RequestError(error)
        return self._parsed

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        if self.error:
            return f"<Reply error={self.error!r}>"
        text = self.content or self.text
        return f"<Reply {text[:_REPR_CHARACTERS]!r}{'...' * (len(text) > _REPR_CHARACTERS)} ({self._summary})>"

    def _repr_html_(self) -> str:
        written = zip(*self._written, strict=True) if self._written else [(self.text, None)]
        return reply_html(written, self.error or self._summary)

    @property
    def _summary(self) -> str:
        count, calls = len(self.token_ids), [f"calls {call.name!r}" for call in self.tool_calls]
        ending = ["cut short"] * (self.finish_reason in ("length", "abort"))
        return ", ".join(
            [f"{count:,} token{'s' * (count != 1)}", f"{self.stats.accepted_tokens:,} guessed", *calls, *ending]
        )

    def to_dict(self) -> dict[str, Any]:
        """The fields and the derived figures, ready for JSON."""
        fields = asdict(replace(self, logprobs=None, prompt_logprobs=None, _parsed=None, _written=None))
        del fields["_parsed"], fields["_parse_error"], fields["_written"]
        fields["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        has_parts = {"reasoning": self.reasoning, "tool_calls": self.tool_calls}
        has_content = any(has_parts.values()) or self.content not in ("", self.text)
        for name, value in (has_parts | {"content": has_content}).items():
            if not value:
                del fields[name]
        for name, positions in (("logprobs", self.logprobs), ("prompt_logprobs", self.prompt_logprobs)):
            if positions is not None:
                fields[name] = [
                    scores and {token: asdict(one) for token, one in scores.items()} for scores in positions
                ]
        for name in ("accepted_tokens", "tokens_per_step", "tokens_per_second"):
            fields["stats"][name] = getattr(self.stats, name)
        return fields


class Piece(str):
    """The text that one token made ready to show. It is empty while a character or a stop string is incomplete."""

    token_id: int | None
    """None on a last piece that ends the reply without a token."""
    drafter: str | None
    """The drafter that guessed the token, if one did."""
    logprobs: Logprobs | None
    reply: Reply | None
    """Set on the last piece."""
    content: str
    """What it adds to the reply's `content`. Likewise the next two; a call comes once it is whole."""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()

    def __new__(
        cls,
        text: str,
        token_id: int | None = None,
        drafter: str | None = None,
        logprobs: Logprobs | None = None,
        reply: Reply | None = None,
    ) -> Self:
        piece = super().__new__(cls, text)
        piece.token_id, piece.drafter, piece.logprobs, piece.reply = token_id, drafter, logprobs, reply
        piece.content = str(text)
        return piece

    @property
    def text(self) -> str:
        return str(self)
