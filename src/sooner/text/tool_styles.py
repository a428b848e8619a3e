"""How a model is told of its tools, and the grammar that makes it call one."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sooner.sampling.grammar import JSON_LAYOUT
from sooner.text.tokenizer import Tokenizer
from sooner.text.tool_calls import CLOSE, OPEN, JsonParser, TaggedParser, ToolParser

Message = dict[str, Any]

_INSTRUCTIONS = f"""You can call these functions:
{{functions}}

To call one, write its name and arguments as JSON in tags:
{OPEN}
{{{{"name": "the_function", "arguments": {{{{"its_parameter": "a value"}}}}}}}}
{CLOSE}"""


@dataclass(frozen=True)
class ToolStyle:
    parser: Callable[[Collection[str]], ToolParser]
    arguments_key: str
    is_tagged: bool

    def grammar(
        self,
        functions: Sequence[Mapping[str, Any]],
        tokenizer: Tokenizer,
        *,
        several: bool,
        or_schema: str | None = None,
    ) -> str:
        """Lark for a call of one of `functions`, or else for an answer in the JSON schema `or_schema`."""
        body = f"({' | '.join(f'call_{index}' for index in range(len(functions)))})"
        if self.is_tagged:
            body = f'{_tag(OPEN, tokenizer)} "\\n" {body} "\\n" {_tag(CLOSE, tokenizer)}'
        rules = ["start: call" + ' ("\\n" call)*' * (several and self.is_tagged), f"call: {body}"]
        for index, function in enumerate(functions):
            opening = f'{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "{self.arguments_key}": '
            rules.append(f'call_{index}: {json.dumps(opening, ensure_ascii=False)} arguments_{index} "}}"')
            rules.append(
                f"arguments_{index}: {_json_rule(_arguments_schema(function), lenient=not function.get('strict'))}"
            )
        if or_schema is not None:
            rules[0] += " | answer"
            rules.append(f"answer: {_json_rule(json.loads(or_schema), lenient=False)}")
        return "\n".join(["%llguidance {}", *rules])


STYLES = {
    "hermes": ToolStyle(TaggedParser, "arguments", is_tagged=True),
    "llama3_json": ToolStyle(JsonParser, "parameters", is_tagged=False),
}


def detect_style(tokenizer: Tokenizer) -> str | None:
    """The style that the chat template teaches, if it takes tools and it is one of ours."""
    if tokenizer.template_mentions("tools") and tokenizer.template_mentions(OPEN):
        return (
            None if tokenizer.template_mentions("<function=") or tokenizer.template_mentions("<arg_key>") else "hermes"
        )
    return "llama3_json" if tokenizer.template_mentions("tools") and tokenizer.template_mentions("ipython") else None


def spell_out_tools(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Tools, calls and results as ordinary text in the tagged style, for a template that would drop them."""
    spelled: list[Message] = []
    follows_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            content = f"<tool_response>\n{content}\n</tool_response>"
            content = f"{spelled.pop()['content']}\n{content}" if follows_result else content
        follows_result = role == "tool"
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        content = "\n".join([content] * bool(content) + [f"{OPEN}\n{call}\n{CLOSE}" for call in calls])
        others = {key: value for key, value in message.items() if key not in ("tool_calls", "tool_call_id")}
        spelled.append(others | {"role": "user" if role == "tool" else role, "content": content})
    if tools:
        functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        system = [spelled.pop(0)["content"]] if spelled and spelled[0]["role"] == "system" else []
        spelled.insert(
            0, {"role": "system", "content": "\n\n".join([*system, _INSTRUCTIONS.format(functions=functions)])}
        )
    return spelled


def _tag(tag: str, tokenizer: Tokenizer) -> str:
    """A tag that is a token of its own has to be named by its id."""
    ids = tokenizer.encode(tag, add_special_tokens=False)
    return f"<[{ids[0]}]>" if len(ids) == 1 else json.dumps(tag)


def _arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    listed, required = schema.get("properties"), schema.get("required")
    if not isinstance(listed, dict) or schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
        return schema
    if isinstance(required, list):
        schema["properties"] = listed | {name: {} for name in map(str, required) if name not in listed}
    # A function has no use for arguments that it does not name.
    return {"additionalProperties": False, **schema}


def _json_rule(schema: Mapping[str, Any], *, lenient: bool) -> str:
    own = schema.get("x-guidance")
    options = JSON_LAYOUT | {"lenient": lenient} | (own if isinstance(own, dict) else {})
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"
