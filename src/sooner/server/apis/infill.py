"""llama.cpp's fill-in-the-middle, which editors' plug-ins speak."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import Field, StrictInt

from sooner.chat import limits
from sooner.chat.fields import Body
from sooner.chat.protocol import LoneGeneration
from sooner.chat.sampling import read_params
from sooner.engine.call import Call
from sooner.server.apis.choices import KEEP_ALIVE
from sooner.server.apis.exchange import Exchange
from sooner.server.bodies import data_event
from sooner.server.preparer import Preparer
from sooner.server.scores import Json
from sooner.server.usage import speculation
from sooner.text.infill import Gap


class OtherFile(Body):
    filename: str = ""
    text: str


class InfillBody(LoneGeneration):
    input_prefix: str
    input_suffix: str
    input_extra: list[OtherFile] = Field(default=[], max_length=limits.MAX_OTHER_FILES, fail_fast=True)
    prompt: str = Field(default="", description="The line at hand, which follows input_prefix")
    n_predict: StrictInt | None = Field(default=None, ge=-1, description="0 only reads the prompt into the cache")
    n_indent: StrictInt = Field(default=0, ge=0, le=2**16, description="A line that is indented less ends the text")
    repeat_penalty: float | None = None
    response_fields: list[str] = Field(default=[], max_length=256)


class Infill(Exchange[InfillBody]):
    path, body_type, id_prefix = "/infill", InfillBody, "infill-"

    def __init__(self, body: InfillBody, model_name: str) -> None:
        super().__init__(body, model_name)
        self._lacks_files = False
        self._has_left_block = False
        self._held = ""
        self._unsent: list[str] = []

    @property
    def is_watched(self) -> bool:
        return self.body.stream or bool(self.body.n_indent)

    def has_enough(self) -> bool:
        self._unsent.append(self._read())
        return self._has_left_block

    def prepare(self, preparer: Preparer, tenant: str | None) -> None:
        body = self.body
        renamed = {
            "max_tokens": 1 if body.n_predict == 0 else body.n_predict,
            "repetition_penalty": body.repeat_penalty,
        }
        asked = body.model_copy(update={name: value for name, value in renamed.items() if value is not None})
        files = [(file.filename, file.text) for file in body.input_extra]
        gap = Gap(body.input_prefix + body.prompt, body.input_suffix, files)
        prepared, self._lacks_files = preparer.infill(gap, read_params(asked, preparer.defaults, tenant))
        self.outputs = preparer.plain(prepared, Call(tenant))

    def whole(self) -> Iterable[tuple[str, Any]]:
        return self._last(self._take()).items()

    def news(self) -> Iterator[bytes]:
        if (text := self._take()) and (not (reply := self.outputs[0].reply) or not reply.error):
            yield from data_event({"content": text, "stop": False})
        if (reply := self.outputs[0].reply) and not reply.error:
            yield from data_event(self._last(""))

    def pulse(self, progress: Json) -> bytes:
        return b"".join(data_event({"content": "", "stop": False, **progress})) if progress else KEEP_ALIVE

    def _take(self) -> str:
        text, self._unsent = "".join([*self._unsent, self._read()]), []
        return text

    def _read(self) -> str:
        [output] = self.outputs
        text, self._held = self._held + "".join(output.take()), ""
        if self.body.n_predict == 0:
            output.tokens_sent = 0
        if self._has_left_block or not output.tokens_sent:
            return ""
        if not (indent := self.body.n_indent):
            return text
        if outside := re.search(rf"\n[ \t]{{0,{indent - 1}}}\S", text):
            self._has_left_block = True
            return text[: outside.start()]
        if not output.reply and (bare := text.rstrip(" \t")).endswith("\n"):
            text, self._held = text[: len(bare) - 1], text[len(bare) - 1 :]
        return text

    def _last(self, content: str) -> Json:
        [output] = self.outputs
        assert output.reply is not None
        reply, stats = output.reply, output.reply.stats
        word = reply.stop_reason if isinstance(reply.stop_reason, str) else ""
        is_limited = reply.finish_reason == "length" or self._has_left_block or not output.tokens_sent
        timings: Json = {"cache_n": stats.cached_tokens}
        for name, count, seconds in (
            ("prompt", stats.prompt_tokens - stats.cached_tokens, stats.first_token_seconds - stats.queue_seconds),
            ("predicted", output.tokens_sent, stats.decode_seconds),
        ):
            timings |= {f"{name}_n": count, f"{name}_ms": 1000 * seconds}
            timings[f"{name}_per_token_ms"] = 1000 * seconds / max(count, 1)
            timings[f"{name}_per_second"] = count / seconds if seconds else 0.0
        result: Json = {
            "content": content,
            "stop": True,
            "model": self.model_name,
            "stop_type": "limit" if is_limited else "word" if word else "eos",
            "stopping_word": "" if is_limited else word,
            "truncated": self._lacks_files,
            "tokens_evaluated": stats.prompt_tokens,
            "tokens_predicted": output.tokens_sent,
            "tokens_cached": stats.cached_tokens,
            "timings": timings,
            "metrics": speculation(self.outputs),
        } | (output.token_ids() if self.body.return_token_ids else {})
        if not self.body.response_fields:
            return result
        known = result | {f"timings/{name}": value for name, value in timings.items()}
        return {name: known[name] for name in self.body.response_fields if name in known}
