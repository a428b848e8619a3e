"""What a chat's tools ask of the engine: a grammar, or the text that needs no guessing."""

import json
import re
from collections.abc import Sequence

from sooner.chat.errors import BodyError
from sooner.chat.job import ChatJob, Tool
from sooner.chat.limits import check_schema_size
from sooner.sampling.structure import StructuredOutputs
from sooner.text.formats.calls import WrittenCall
from sooner.text.formats.lark import Lark
from sooner.text.formats.schemas import Schema, without_hard_patterns
from sooner.text.tokenizer import Tokenizer

_TEXT, _NUMBER = "\ue000", 9182736450
"""They stand for values while a call is written out."""
_VALUE = re.compile(f"{_TEXT}| ?{_NUMBER}")
_MOST_STRETCHES, _MOST_KEYS = 1024, 32


def callable_tools(job: ChatJob) -> list[Tool]:
    tools = [tool for tool in job.tools if job.forced_tool in (None, tool.name)]
    if not tools and _requires_call(job):
        raise BodyError(
            "tool_choice asks for a function that is not among the tools; add it there", param="tool_choice"
        )
    return [] if job.tool_choice == "none" else tools


def allows_text(job: ChatJob) -> bool:
    """Whether the answer may be any text at all."""
    return not (_requires_call(job) or job.params.structured_outputs)


def _requires_call(job: ChatJob) -> bool:
    return job.tool_choice == "required" or job.forced_tool is not None


def call_grammar(job: ChatJob, tools: Sequence[Tool], tokenizer: Tokenizer) -> StructuredOutputs | None:
    """A call if one is required. Otherwise a call may take the place of JSON, or of text if a tool is strict."""
    asked = StructuredOutputs.from_option(job.params.structured_outputs)
    is_required = _requires_call(job)
    answer = None if is_required or not asked else asked.json or (asked.json_object and '{"type": "object"}')
    may_be_text = allows_text(job) and any(tool.strict for tool in tools)
    if not tools or not (is_required or answer or may_be_text):
        return None
    calls, lark, rules = tokenizer.format.calls, Lark(tokenizer.marks), {}
    for tool in tools:
        lark.is_lenient = not tool.strict
        rules[tool.name] = lark.rule(calls.call.rule(lark, tool.name, _enforced_schema(tool)))
    start = calls.rule(lark, rules, several=job.several_calls and job.forced_tool is None, may_be_text=may_be_text)
    if answer:
        lark.is_lenient = False
        start += f" | {calls.answer_rule(lark, lark.json(json.loads(answer)))}"
    check_schema_size(source := lark.source(start), "tools")
    return StructuredOutputs(grammar=source)


def fixed_texts(tools: Sequence[Tool], tokenizer: Tokenizer) -> list[list[int]]:
    """What stands around the values in a call with just the required arguments."""
    stretches: dict[str, None] = {}
    for tool in tools:
        schema = Schema(tool.parameters)
        named = schema.properties
        keys = [key for key in named if key in schema.required][:_MOST_KEYS] or list(named)[:1]
        arguments = {key: _TEXT if "string" in named[key].kinds() else _NUMBER for key in keys}
        written = tokenizer.format.calls.write([WrittenCall(tool.name, arguments, _TEXT)])
        stretches |= dict.fromkeys(filter(None, _VALUE.split(written)))
    return [tokenizer.encode(text, add_special_tokens=False) for text in list(stretches)[:_MOST_STRETCHES]]


def _enforced_schema(tool: Tool) -> Schema:
    given = tool.parameters or {"properties": {}}
    schema = {"type": "object", **(given if tool.strict else without_hard_patterns(given))}
    listed = schema.get("properties")
    if not isinstance(listed, dict) or schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
        return Schema(schema)
    schema["properties"] = listed | {name: {} for name in Schema(schema).required if name not in listed}
    # A function has no use for arguments that it does not name.
    return Schema({"additionalProperties": False, **schema})
