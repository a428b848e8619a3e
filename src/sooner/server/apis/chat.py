"""OpenAI's chat completions."""

from collections.abc import Iterator
from typing import Any

from sooner.chat.protocol import ChatRequest
from sooner.chat.sampling import read_params
from sooner.engine.call import Call
from sooner.replies import Piece, ToolCall
from sooner.server.apis.choices import Choice, ChoicesExchange
from sooner.server.outputs import Output
from sooner.server.preparer import Preparer
from sooner.server.scores import Json
from sooner.text.events import CallArguments, CallStart, Finish, Reasoning, Text, gathered
from sooner.text.tokenizer import Tokenizer


class Chat(ChoicesExchange[ChatRequest]):
    path, body_type, id_prefix = "/v1/chat/completions", ChatRequest, "chatcmpl-"

    def __init__(self, body: ChatRequest, model_name: str) -> None:
        super().__init__(body, model_name, "chat.completion" + ".chunk" * body.stream, {"delta": {}})

    def prepare(self, preparer: Preparer, tenant: str | None) -> None:
        self.outputs = preparer.chat(self.body.to_job(read_params(self.body, preparer.defaults, tenant)), Call(tenant))
        self._choices = [_ChatChoice(output, self.body, preparer.tokenizer) for output in self.outputs]

    def whole(self) -> Iterator[tuple[str, Any]]:
        yield from super().whole()
        yield from self._choices[0].prompt_fields().items()  # vLLM puts these beside a chat's choices.

    def _parts(self, chunk: Json) -> list[Json]:
        """The role goes ahead of any log-probabilities: OpenAI's client counts twice those that open a later choice."""
        if not chunk["logprobs"] or "role" not in chunk["delta"]:
            return [chunk]
        opening = {"role": chunk["delta"].pop("role"), "content": ""}
        return [self._no_news | {"index": chunk["index"], "delta": opening}, chunk]


class _ChatChoice(Choice):
    def __init__(self, output: Output, body: ChatRequest, tokenizer: Tokenizer) -> None:
        super().__init__(output, body, tokenizer)
        self._shows_reasoning = body.include_reasoning
        self._calls = 0

    def _fill(self, choice: Json, pieces: list[Piece], positions: range) -> bool:
        events = self.output.read(pieces)
        message: Json = {} if self.has_begun else {"role": "assistant", "content": ""}
        calls: list[Json] = []
        for event in events if self._body.stream else gathered(events):
            if isinstance(event, Text):
                message["content"] = message.get("content", "") + event.text
            elif isinstance(event, Reasoning) and self._shows_reasoning:
                message["reasoning"] = message["reasoning_content"] = message.get("reasoning", "") + event.text
            elif isinstance(event, CallStart):
                place = {"index": self._calls} if self._body.stream else {}
                calls.append(place | ToolCall(event.id, event.name, "").to_dict())
                self._calls += 1
            elif isinstance(event, CallArguments):
                calls = calls or [{"index": self._calls - 1, "function": {}}]
                calls[-1]["function"]["arguments"] = event.text
            elif isinstance(event, Finish):
                choice["finish_reason"] = event.reason
        if calls:
            message |= {"tool_calls": calls, "content": message.get("content") or None}
        if self.request.logprobs is not None:
            choice["logprobs"] = self._scores.of_chat(self.request.logprobs, positions)
        choice["delta" if self._body.stream else "message"] = message
        return bool(message)
