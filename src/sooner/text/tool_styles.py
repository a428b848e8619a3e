"""How a model is told of its tools, and the grammar that makes it call one."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sooner.sampling.grammar import JSON_LAYOUT
from sooner.text.spelled_tools import spell_out_tools as spell_out_tools
from sooner.text.tokenizer import Tokenizer
from sooner.text.tool_calls import CLOSE, OPEN, JsonParser, TaggedParser, ToolParser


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
