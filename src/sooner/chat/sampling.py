"""From a request's body to `SamplingParams`."""

import difflib
import json
from dataclasses import replace
from typing import Any

from sooner.chat.conversation import text_of
from sooner.chat.errors import BodyError
from sooner.chat.limits import check_json_shape, check_schema_size
from sooner.chat.protocol import Generation, Sampling
from sooner.sampling.params import SamplingParams
from sooner.sampling.structure import StructuredOutputs

_OFF: tuple[Any, ...] = (False, 0, "", [], {})

# Other servers' options that would change the answer: the values at which they do nothing, and what to use instead.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    **dict.fromkeys(
        (
            *("use_beam_search", "suffix", "bad_words", "truncate_prompt_tokens", "prompt_embeds", "echo", "audio"),
            *("logits_processors", "web_search_options", "vllm_xargs", "lora", "lora_request", "mm_processor_kwargs"),
            *("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "no_repeat_ngram_size", "top_a"),
            *("structural_tag", "guided_whitespace_pattern", "return_tokens_as_token_ids", "logprob_token_ids"),
            *("repetition_detection", "n_probs", "moderation"),
        ),
        (_OFF, "leave it out"),
    ),
    **dict.fromkeys(("length_penalty", "typical_p", "tfs_z"), ((1,), "leave it out")),
    **dict.fromkeys(("functions", "function_call"), ((*_OFF, "none"), "use tools and tool_choice")),
    "best_of": ((1,), "use n"),
    "allowed_token_ids": (_OFF, "use logit_bias or structured_outputs"),
    "chat_template": (_OFF, "give --chat-template on the command line"),
    "modalities": ((["text"],), "ask for text alone"),
    "verbosity": (("medium",), "say it in the prompt"),
    "top_n_sigma": ((0, -1), "leave it out"),
    "repeat_penalty": ((1,), "use repetition_penalty"),
    "n_predict": ((-1,), "use max_tokens"),
    "max_new_tokens": ((), "use max_tokens"),
    "tools": (_OFF, "use /v1/chat/completions"),
}
# vLLM's earlier names, and llama.cpp's.
_STRUCTURE_ALIASES = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "grammar": "grammar",
}
FOREIGN_KEYS = frozenset((*_UNSUPPORTED, *_STRUCTURE_ALIASES))
"""Those that are no field of a body, and yet are honoured or refused."""
_MISSPELLING_SIMILARITY = 0.88


def read_params(body: Generation, defaults: SamplingParams, tenant: str | None = None) -> SamplingParams:
    """What the body leaves out is as in `defaults`. A tenant shares cached prefixes with nobody else."""
    _refuse_unsupported(body)
    options = {name: getattr(body, name) for name in Sampling.model_fields if name in body.model_fields_set}
    if body.seed == -1:  # "none" to vLLM and llama.cpp
        del options["seed"]
    if body.prediction:
        options["prediction"] = text_of(body.prediction.content, "")
    stops = [stop for stop in ([body.stop] if isinstance(body.stop, str) else body.stop) if stop]
    salt = defaults.cache_salt if body.cache_salt is None else body.cache_salt
    lengths = (body.max_completion_tokens, body.max_tokens, defaults.max_tokens)
    length = next((length for length in lengths if length is not None), None)
    options |= {
        "max_tokens": None if length == -1 else length,
        "stop": stops or defaults.stop,
        "cache_salt": salt if tenant is None else json.dumps([tenant, salt]),
        "structured_outputs": _read_structure(body) or defaults.structured_outputs,
    }
    options |= body.logprob_options()
    return replace(defaults, **options)


def _read_structure(body: Generation) -> StructuredOutputs | None:
    extras = body.model_extra or {}
    given = {alias: {kind: extras[alias]} for alias, kind in _STRUCTURE_ALIASES.items() if extras.get(alias)}
    if body.structured_outputs:
        given["structured_outputs"] = body.structured_outputs
    if (form := body.response_format) and form.type != "text":
        schema = form.json_schema.definition if form.json_schema else form.definition
        if schema is None and form.type == "json_schema":
            raise BodyError(
                "the format json_schema has no schema; add one, or use json_object", param="response_format"
            )
        given["response_format"] = {"json_object": True} if schema is None else {"json": schema}
    if len(given) > 1:
        raise BodyError(f"{' and '.join(given)} exclude each other; send one of them", param=next(iter(given)))
    for param, option in given.items():
        check_schema_size(json.dumps(option), param)
        if isinstance(option.get("json"), str):
            check_json_shape(option["json"].encode(errors="replace"))
        return StructuredOutputs.from_option(option)
    return None


def _refuse_unsupported(body: Generation) -> None:
    """Any other unknown field is a client's own note."""
    known = list(type(body).model_fields)
    for place, (name, value) in enumerate((body.model_extra or {}).items()):
        if name in _UNSUPPORTED:
            harmless, remedy = _UNSUPPORTED[name]
            if value not in harmless and not (name == "best_of" and value == body.n):
                raise BodyError(f"{name} is not supported; {remedy}", param=name, code="unsupported_parameter")
        elif place < 64 and (near := difflib.get_close_matches(name[:64].lower(), known, 1, _MISSPELLING_SIMILARITY)):
            raise BodyError(f"there is no option {name!r}; did you mean {near[0]!r}?", param=name[:64])
