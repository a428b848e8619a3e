"""Anthropic's messages."""

from collections.abc import Iterator

from sooner.chat.job import ChatJob
from sooner.sampling.params import SamplingParams
from sooner.server.apis.exchange import AnswerExchange
from sooner.server.apis.history import pack
from sooner.server.apis.messages_body import MessagesBody
from sooner.server.dialects import MESSAGES_PATH
from sooner.server.scores import Json
from sooner.text.events import CallArguments, CallBroken, CallEnd, CallStart, Event, Finish, Reasoning, Text


class Messages(AnswerExchange[MessagesBody]):
    path, body_type, id_prefix = MESSAGES_PATH, MessagesBody, "msg_"
    count_path = f"{MESSAGES_PATH}/count_tokens"
    aliases = ("claude-",)  # Claude Code names several, for its different tasks.

    def __init__(self, body: MessagesBody, model_name: str) -> None:
        self._only_reads = body.max_tokens == 0
        """The engine writes a token even so, which is not shown."""
        super().__init__(body.model_copy(update={"max_tokens": 1}) if self._only_reads else body, model_name)
        self._shows_thinking = not (body.thinking and body.thinking.display == "omitted")
        self._blocks: list[Json] = []
        self._open: str | None = None
        """The type of the block under way."""
        self._parts: list[str] = []
        self._has_broken_call = False
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def job(self, params: SamplingParams) -> ChatJob:
        return self.body.to_job(params)

    def opening(self) -> bytes:
        return self._frame({"type": "message_start", "message": self._message()})

    def pulse(self, progress: Json) -> bytes:
        return self._frame({"type": "ping", **progress})

    def ending(self) -> bytes:
        return self._frame({"type": "message_stop"})

    def _write(self, event: Event) -> Iterator[Json]:
        if self._only_reads:
            self.outputs[0].tokens_sent = 0
            if not isinstance(event, Finish):
                return
        match event:
            case Text(text):
                yield from self._enter({"type": "text", "text": ""})
                self._parts.append(text)
                yield self._delta("text_delta", text=text)
            case Reasoning(text):
                yield from self._enter({"type": "thinking", "thinking": "", "signature": ""})
                self._parts.append(text)
                if self._shows_thinking:
                    yield self._delta("thinking_delta", thinking=text)
            case CallStart(name, call_id):
                yield from self._enter({"type": "tool_use", "id": call_id, "name": name, "input": {}})
            case CallArguments(text):
                self._parts.append(text)
                yield self._delta("input_json_delta", partial_json=text)
            case CallEnd() | CallBroken():
                self._has_broken_call |= isinstance(event, CallBroken)
                yield from self._leave()
            case Finish():
                yield from self._leave()
                self._stop = self._stop_of(event)
                yield {"type": "message_delta", "delta": self._stop, "usage": self._usage(), **self._own_fields()}

    def _enter(self, block: Json) -> Iterator[Json]:
        if self._open != block["type"]:
            yield from self._leave()
            self._open = block["type"]
            self._blocks.append(dict(block))
            yield {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": block}

    def _delta(self, kind: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": {"type": kind, **fields}}

    def _leave(self) -> Iterator[Json]:
        if self._open is None:
            return
        block, text = self._blocks[-1], "".join(self._parts)
        if self._open == "text":
            block["text"] = text
        elif self._open == "thinking":
            block["thinking"], hidden = (text, "") if self._shows_thinking else ("", text)
            block["signature"] = pack(hidden)
            yield self._delta("signature_delta", signature=block["signature"])
        else:
            block["input"] = text.encode()
        self._open, self._parts = None, []
        yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def _stop_of(self, finish: Finish) -> Json:
        """Clients make an object of any part of a call's JSON. Only `max_tokens` tells them not to run it."""
        reply, sequence = finish.reply, None
        if self._only_reads:
            reason = "max_tokens"
        elif finish.reason == "length":
            is_at_limit = len(reply.token_ids) == self.outputs[0].request.params.max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif self._has_broken_call:
            reason = "max_tokens"
        elif finish.reason == "tool_calls":
            reason = "tool_use"
        elif isinstance(reply.stop_reason, str):
            reason, sequence = "stop_sequence", reply.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        [output] = self.outputs
        stats = output.request.stats
        return {
            "input_tokens": stats.prompt_tokens - (cached := stats.cached_tokens),
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": output.tokens_sent,
            "output_tokens_details": {"thinking_tokens": 0 if self._only_reads else output.reasoning_tokens},
        }

    def _message(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model_name}
        return {**head, "content": self._blocks, **self._stop, "usage": self._usage()}

    def _result(self) -> Json:
        return self._message() | {"content": iter(self._blocks)} | self._own_fields()
