"""OpenAI's responses."""

import json
import time
from collections.abc import Iterator
from functools import cached_property

from fastapi import Response

from sooner.chat.job import ChatJob
from sooner.sampling.params import SamplingParams
from sooner.server.apis.exchange import AnswerExchange, new_id
from sooner.server.apis.history import pack
from sooner.server.apis.responses_body import CUSTOM_ARGUMENT, ResponsesBody
from sooner.server.apis.responses_store import ID_PREFIX, KEEP
from sooner.server.dialects import RESPONSES_PATH, dialect_of
from sooner.server.errors import ApiError
from sooner.server.preparer import Preparer
from sooner.server.scores import Json
from sooner.text.events import CallArguments, CallBroken, CallEnd, CallStart, Event, Finish, Reasoning, Text

# For each type of item: its id's prefix, and the stem of the events that carry its text.
_ITEMS = {
    "message": ("msg_", "output_text"),
    "reasoning": ("rs_", "reasoning_text"),
    "function_call": ("fc_", "function_call_arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input"),
}
_CALL_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "store"}


class Responses(AnswerExchange[ResponsesBody]):
    path, body_type, id_prefix = RESPONSES_PATH, ResponsesBody, ID_PREFIX
    count_path = f"{RESPONSES_PATH}/input_tokens"

    def __init__(self, body: ResponsesBody, model_name: str) -> None:
        super().__init__(body, model_name)
        self._created = int(time.time())
        self._events_sent = 0
        self._items: list[Json] = []
        """Those that are done."""
        self._open: Json | None = None
        self._parts: list[str] = []
        self._custom_call: Json | None = None
        """It is held back until it is whole: any part of free text would pass for all of it."""
        self._custom_parts: list[str] = []
        self._final: Json = {}

    def job(self, params: SamplingParams) -> ChatJob:
        return self.body.to_job(params)

    def count(self, preparer: Preparer) -> Json:
        return {"object": "response.input_tokens"} | super().count(preparer)

    def too_long(self, error: ApiError) -> Response:
        """Codex looks for the code only within a stream, which is where OpenAI puts it."""
        if not self.body.stream:
            return super().too_long(error)
        return Response(self.opening() + self.failure(error), media_type="text/event-stream")

    def opening(self) -> bytes:
        return self._frame({"type": "response.created", "response": self._head}) + self.pulse({})

    def pulse(self, progress: Json) -> bytes:
        """Codex's idle timeout takes no notice of comments."""
        return self._frame({"type": "response.in_progress", "response": self._head, **progress})

    def failure(self, error: ApiError) -> bytes:
        report = dialect_of(self.path).end_stream(error, self._events_sent)
        self._events_sent += 1
        cause = {
            "code": error.code or ("invalid_prompt" if error.status < 500 else "server_error"),
            "message": str(error),
        }
        failed = self._head | {"status": "failed", "error": cause, "output": self._items}
        return report + self._frame({"type": "response.failed", "response": failed})

    def _frame(self, event: Json) -> bytes:
        self._events_sent += 1
        return super()._frame(event | {"sequence_number": self._events_sent - 1})

    def _write(self, event: Event) -> Iterator[Json]:
        match event:
            case Text(text):
                yield from self._add({"type": "message", "role": "assistant", "content": []}, text)
            case Reasoning(text):
                yield from self._add({"type": "reasoning", "summary": [], "content": []}, text)
            case CallStart():
                if (call := self._call_item(event))["type"] == "custom_tool_call":
                    self._custom_call, self._custom_parts = call, []
                else:
                    yield from self._enter(call)
            case CallArguments(text) if self._custom_call:
                self._custom_parts.append(text)
            case CallArguments(text):
                yield self._delta(text)
            case CallEnd() | CallBroken() if self._custom_call:
                yield from self._end_custom_call(self._custom_call, event)
            case CallEnd() | CallBroken():  # A broken call's arguments are never JSON, so no client can run it.
                yield from self._leave(is_whole=isinstance(event, CallEnd))
            case Finish(reason):
                yield from self._leave(is_whole=reason != "length")
                yield self._finish(is_whole=reason != "length")

    def _call_item(self, start: CallStart) -> Json:
        offer = self.body.offers.get(start.name)
        kind = "custom_tool_call" if offer and offer.own.type == "custom" else "function_call"
        item = {"type": kind, "call_id": start.id, "name": offer.own.name if offer else start.name}
        return item | {_CALL_FIELDS[kind]: ""} | ({"namespace": offer.namespace} if offer and offer.namespace else {})

    def _end_custom_call(self, call: Json, end: CallEnd | CallBroken) -> Iterator[Json]:
        self._custom_call, written = None, "".join(self._custom_parts)
        if isinstance(end, CallEnd) and isinstance(
            text := json.loads(written, parse_int=float).get(CUSTOM_ARGUMENT), str
        ):
            yield from self._add(call, text)
            yield from self._leave()
        else:
            yield from self._write(Text(end.text if isinstance(end, CallBroken) else written))

    def _add(self, item: Json, text: str) -> Iterator[Json]:
        if not self._open or self._open["type"] != item["type"]:
            yield from self._enter(item)
        yield self._delta(text)

    def _enter(self, item: Json) -> Iterator[Json]:
        yield from self._leave()
        self._open = item = {"id": new_id(_ITEMS[item["type"]][0]), **item, "status": "in_progress"}
        yield {"type": "response.output_item.added", "output_index": len(self._items), "item": item}
        if "content" in item:
            yield self._within("content_part.added", part=self._part(""))

    def _delta(self, text: str) -> Json:
        self._parts.append(text)
        return self._of_text("delta", delta=text)

    def _leave(self, *, is_whole: bool = True) -> Iterator[Json]:
        if not self._open:
            return
        item, text = self._open | {"status": "completed" if is_whole else "incomplete"}, "".join(self._parts)
        if name := _CALL_FIELDS.get(item["type"]):
            item[name] = text
            if is_whole:
                yield self._of_text("done", **{name: text, "name": item["name"]})
        else:
            item["content"] = [self._part(text)]
            yield self._of_text("done", text=text)
            yield self._within("content_part.done", part=item["content"][0])
        if item["type"] == "reasoning" and "reasoning.encrypted_content" in self.body.include:
            item["encrypted_content"] = pack(text)
        yield {"type": "response.output_item.done", "output_index": len(self._items), "item": item}
        self._items.append(item)
        self._open, self._parts = None, []

    def _part(self, text: str) -> Json:
        assert self._open is not None
        if self._open["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _of_text(self, step: str, **fields: object) -> Json:
        assert self._open is not None
        kind = self._open["type"]
        return self._within(f"{_ITEMS[kind][1]}.{step}", **fields) | ({"logprobs": []} if kind == "message" else {})

    def _within(self, kind: str, **fields: object) -> Json:
        """An event of the item under way."""
        assert self._open is not None
        place = {"item_id": self._open["id"], "output_index": len(self._items)}
        return {
            "type": f"response.{kind}",
            **place,
            **({"content_index": 0} if "content" in self._open else {}),
            **fields,
        }

    def _finish(self, *, is_whole: bool) -> Json:
        [output] = self.outputs
        stats, status = output.request.stats, "completed" if is_whole else "incomplete"
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": output.tokens_sent,
            "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + output.tokens_sent,
        }
        end = (
            {"completed_at": int(time.time())} if is_whole else {"incomplete_details": {"reason": "max_output_tokens"}}
        )
        self._final = self._head | {"status": status, "output": self._items, "usage": usage} | end | self._own_fields()
        if self.body.store:
            self.notes.append({"type": KEEP, "response": self._final})
        return {"type": f"response.{status}", "response": self._final}

    def _result(self) -> Json:
        return self._final

    @cached_property
    def _head(self) -> Json:
        body = self.body
        return {
            **{"id": self.id, "object": "response", "created_at": self._created, "model": self.model_name},
            **{"status": "in_progress", "output": [], "error": None, "incomplete_details": None, "usage": None},
            **{"tools": [], "tool_choice": "auto", "text": {"format": {"type": "text"}}, "truncation": "disabled"},
            **body.model_dump(include={*_ECHOED, "temperature", "top_p"}),
            **body.model_dump(include={"tools", "tool_choice", "text", "reasoning"}, by_alias=True, exclude_unset=True),
        }
