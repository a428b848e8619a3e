"""Which format a model writes, as its template shows or as the user says."""

from collections.abc import Collection
from dataclasses import dataclass

from sooner.text.formats.calls import Calls
from sooner.text.formats.cursor import Cursor, Parse
from sooner.text.formats.families import gemma4, glm, harmony, hermes, lfm2, llama, mistral, qwen_xml
from sooner.text.formats.reasoning import THINK, Thinking
from sooner.text.formats.scribe import Scribe

_CALLS: list[tuple[Calls, tuple[str, ...], tuple[str, ...]]] = [
    (harmony.CALLS, ("<|channel|>", "<|message|>"), ("openai",)),
    (gemma4.CALLS, ("<|tool_call>",), ("gemma4",)),
    (glm.CALLS, ("</arg_key><arg_value>",), ("glm47",)),
    (glm.CALLS_IN_LINES, ("<arg_key>", "<arg_value>"), ("glm45",)),
    (qwen_xml.SEED_CALLS, ("<seed:tool_call>",), ("seed_oss",)),
    (qwen_xml.CALLS, ("<function=", "<parameter="), ("qwen3_xml", "qwen3_coder", "step3p5")),
    (mistral.CALLS_WITH_IDS, ("[TOOL_CALLS]", "[CALL_ID]"), ("mistral",)),
    (mistral.CALLS, ("[TOOL_CALLS]", "[ARGS]"), ("mistral",)),
    (mistral.LISTED_CALLS, ("[TOOL_CALLS]",), ("mistral",)),
    (lfm2.CALLS, ("<|tool_call_start|>",), ("lfm2",)),
    (lfm2.CALLS, ("List of tools: ",), ()),
    (hermes.CALLS, ("<tool_call>",), ("hermes",)),
    (llama.CALLS, ("ipython",), ("llama3_json", "llama4_json")),
]
"""With what a template in that format mentions, and vLLM's names for it. The first that fits is taken."""
_LOOKALIKES = [(llama.CALLS, "<function="), (hermes.CALLS, "<tool_calls>"), (hermes.CALLS, "<use_mcp_tool>")]
"""What gives away a template that mentions a format and has another: Functionary's, Apriel's and MiroThinker's."""
_THINKING: list[tuple[Thinking, tuple[str, ...]]] = [
    (harmony.THINKING, ("openai_gptoss",)),
    (gemma4.THINKING, ("gemma4",)),
    (mistral.THINKING, ("mistral",)),
    (qwen_xml.SEED_THINKING, ("seed_oss",)),
    (THINK, ("deepseek_r1", "deepseek_v3", "qwen3", "glm45", "nemotron_v3", "olmo3", "step3p5")),
]
TOOL_PARSERS = ("auto", *sorted({name for *_, names in _CALLS for name in names}))
REASONING_PARSERS = ("auto", "none", *sorted({name for _, names in _THINKING for name in names}))


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    thinking: Thinking | None = THINK
    """None leaves the reasoning in the text."""
    calls: Calls = hermes.CALLS
    reasons: bool = False
    """Whether anything shows that the model does."""
    takes_tools: bool = False
    """Whether the template is given the tools. If not, they are spelled out in the messages."""
    has_unknown_calls: bool = False
    """Whether the template has tools, in a format that is none of these."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self.calls.markers, *(self.thinking.markers if self.thinking else ()))

    @property
    def frames_turns(self) -> bool:
        """Whether its markers also begin and end the turns of others."""
        return self.calls is harmony.CALLS or self.thinking is harmony.THINKING

    def read(self, cursor: Cursor, scribe: Scribe, *, is_reasoning: bool) -> Parse[None]:
        """A whole reply."""
        if self.thinking:
            yield from self.thinking.read(cursor, scribe, self.calls, is_open=is_reasoning)
        yield from self.calls.read(cursor, scribe)
        scribe.text.flush()


def detect_format(
    template: str, added_tokens: Collection[str], tool_parser: str = "auto", reasoning_parser: str = "auto"
) -> ChatFormat:
    named = [(calls, signs) for calls, signs, names in _CALLS if tool_parser == "auto" or tool_parser in names]
    fitting = [calls for calls, signs in named if all(sign in template for sign in signs)]
    if tool_parser != "auto":
        fitting.append(named[-1][0])
    elif fitting and any(fitting[0] is calls and sign in template for calls, sign in _LOOKALIKES):
        fitting = []
    has_tools = "tools" in template

    def is_shown(one: Thinking) -> bool:
        return (
            all(marker in template or marker in added_tokens for marker in one.markers[:2]) or one.closing in template
        )

    if reasoning_parser == "auto":
        shown = [one for one, _ in _THINKING if one.markers[0] in template]
        shown += [one for one, _ in _THINKING if not one.is_certain and is_shown(one)]
    else:
        shown = [one for one, names in _THINKING if reasoning_parser in names]
    return ChatFormat(
        thinking=None if reasoning_parser == "none" else next(iter(shown), THINK),
        calls=fitting[0] if fitting and has_tools else hermes.CALLS,
        reasons=bool(shown),
        takes_tools=bool(fitting and has_tools),
        has_unknown_calls=(has_tools or "tool_calls" in template) and not fitting,
    )
