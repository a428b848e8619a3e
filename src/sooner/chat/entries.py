"""An entry of a user's file, read as the server reads a request."""

import difflib
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from pydantic import ValidationError

from sooner.chat.errors import BodyError, explain
from sooner.chat.prompter import Prepared, Prompter
from sooner.chat.protocol import ChatRequest, CompletionRequest, Generation
from sooner.chat.sampling import FOREIGN_KEYS, read_params
from sooner.data import Record
from sooner.data.framing import Framing, Prompt, as_messages
from sooner.sampling.params import SamplingParams
from sooner.text.substitutes import map_strings

Body = TypeVar("Body", bound=Generation)

SAMPLING_KEYS = frozenset(one.name for one in fields(SamplingParams))
_CHAT_KEYS = ChatRequest.model_fields.keys() - {"messages"}
_SHAPING_KEYS = _CHAT_KEYS - Generation.model_fields.keys() - {"logprobs", "top_logprobs"}
"""What shapes a chat's prompt, or the reading of its answer."""
_NOTE_KEYS = {"model", "audio", "moderation", "verbosity"}
"""The command names the model, and in data sets the others are labels."""
OPTION_KEYS = (SAMPLING_KEYS | _CHAT_KEYS | FOREIGN_KEYS) - _NOTE_KEYS

_TEXT_KEYS = ("cache_salt", "prediction", "reasoning_effort", "grammar", "guided_grammar", "guided_regex")
_SPELLED_KEYS = sorted(SAMPLING_KEYS | {key for key in OPTION_KEYS if "_" in key and key in _CHAT_KEYS})
_MISSPELLING_SIMILARITY = 0.8
"""Takes in "topp" and "tempreture", and leaves out "step" and "topic"."""
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3}|\.000)")  # Left as text, for the option's own check to refuse.


@dataclass(frozen=True)
class Entry:
    prompt: Prompt
    params: SamplingParams
    shaping: dict[str, Any] = field(default_factory=dict)
    """Its `tools`, `chat_template_kwargs` and the like."""

    def prepare(self, prompter: Prompter) -> Prepared:
        body = _body(self.prompt, self.shaping)
        if isinstance(body, ChatRequest):
            return prompter.chat(body.to_job(self.params))
        [prompt] = body.prompts
        return prompter.completion(prompt, self.params, body.add_special_tokens)


def prepare_chat(prompter: Prompter, shaping: dict[str, Any], messages: Any, params: SamplingParams) -> Prepared:
    """For the library, whose messages may be the objects that OpenAI's client returns."""
    body = _validated(ChatRequest, shaping | {"messages": map_strings(messages, str)})
    return prompter.chat(body.to_job(params))


def read_entry(record: Record, framing: Framing, defaults: SamplingParams) -> Entry:
    """Raises OptionError or RequestError for an option that cannot be honoured."""
    prompt = framing.frame_record(record)
    options = {key: _typed(key, value) for key, value in record.options.items() if _is_option(key)}
    shaping = {key: options[key] for key in sorted(_SHAPING_KEYS & options.keys())}
    for key in ("echo", "return_guesses"):
        if options.get(key):
            raise BodyError(f"{key} is only for the server; leave it out")
    if not (is_chat := bool(as_messages(prompt))):
        for key in (*shaping, "top_logprobs"):
            if key != "add_special_tokens" and options.get(key):
                raise BodyError(f"{key} needs a chat, and this prompt is continued as it is; give it as 'messages'")

    # Files also take the library's forms: any `n`, a count of logprobs, a bare prediction, and no stops at all.
    own: dict[str, Any] = {key: options.pop(key) for key in ("n", "logits_processor") if key in options}
    if type(options.get("logprobs")) is int and "top_logprobs" not in options:
        own["logprobs"] = options.pop("logprobs")
    if not isinstance(options.get("prediction", {}), dict):
        own["prediction"] = options.pop("prediction")
    if options.get("stop") == []:
        own["stop"] = ()
    body = _body([{"role": "user"}] if is_chat else "", options)  # The prompt is checked when it is encoded.
    return Entry(prompt, replace(read_params(body, defaults), **own), shaping)


def _body(prompt: Prompt, options: dict[str, Any]) -> ChatRequest | CompletionRequest:
    if as_messages(prompt):
        return _validated(ChatRequest, options | {"messages": prompt})
    return _validated(CompletionRequest, options | {"prompt": prompt})


def _validated(kind: type[Body], given: dict[str, Any]) -> Body:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise explain(error.errors()) from None


def _is_option(key: str) -> bool:
    """Other keys are the file's own notes, unless they are a near miss."""
    if key not in OPTION_KEYS and (
        near := difflib.get_close_matches(key[:64], _SPELLED_KEYS, 1, _MISSPELLING_SIMILARITY)
    ):
        raise BodyError(f"there is no option {key!r}; did you mean {near[0]!r}?")
    return key in OPTION_KEYS


def _typed(key: str, value: Any) -> Any:
    """Cells have no types, people quote numbers, and data frames write 16 as 16.0 in a column that has gaps."""
    if isinstance(value, str) and key not in _TEXT_KEYS:
        text = value.strip()
        with suppress(ValueError, RecursionError):
            if key == "stop":
                stops = json.loads(text)
                return stops if isinstance(stops, list) and all(isinstance(stop, str) for stop in stops) else value
            if text.startswith(("[", "{")) or text.lower() in ("true", "false"):
                return json.loads(text if text[0] in "[{" else text.lower())
            if not _MAYBE_THOUSANDS.fullmatch(text):
                value = int(text) if text.lstrip("+-").isdigit() else float(text.replace(",", "."))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
