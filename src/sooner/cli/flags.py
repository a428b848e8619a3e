"""The flags that commands share. They mirror `Options` and `SamplingParams`, which hold the defaults and checks.

A command takes a group by annotating one parameter with it, and receives a dict of the flags that were given.
"""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any, TypedDict, get_type_hints, is_typeddict

import typer

from sooner.data.lines import read_text
from sooner.errors import OptionError, one_line
from sooner.options import CPU_CHUNK_SIZE, GPU_CHUNK_SIZE, KV_STORE_GB, WEIGHTS, Options

_SCHEMA_KEYS = {"$schema", "$ref", "type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf"}


def option(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=description)


def _flag(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=description, show_default=False)


def _switch(names: str, description: str) -> Any:
    return typer.Option(names, help=description, show_default=False)


class SamplingFlags(TypedDict, total=False):
    """`--seed` is among the engine's flags, since a command may apply it to either."""

    n: Annotated[int, typer.Option("--n", "-n", metavar="N", help="Replies to each prompt.", show_default=False)]
    temperature: Annotated[float, _flag("T", "0 is greedy. Default: the model's own, or 1.")]
    top_k: Annotated[int, _flag("K", "Sample among the K likeliest tokens; 0 keeps all.")]
    top_p: Annotated[float, _flag("P", "Sample among the likeliest tokens whose probabilities sum to P.")]
    min_p: Annotated[float, _flag("P", "Sample among the tokens at least P times as likely as the likeliest.")]
    repetition_penalty: Annotated[float, _flag("X", "Above 1, discourages the tokens of the prompt and the answer.")]
    presence_penalty: Annotated[float, _flag("X", "Taken from the logit of each token in the answer.")]
    frequency_penalty: Annotated[float, _flag("X", "The same, once for each occurrence.")]
    logit_bias: Annotated[str, _flag("JSON", 'Added to these tokens\' logits: {"42": -100}.')]
    structured_outputs: Annotated[
        str,
        _flag(
            "JSON",
            'The answer\'s form: a JSON schema, {"regex": ...}, {"choice": [...]} or {"grammar": ...}; or its file.',
        ),
    ]
    logprobs: Annotated[int, _flag("N", "With --json: each token's log-probability, and the N likeliest.")]
    prompt_logprobs: Annotated[int, _flag("N", "The same for the prompt.")]
    min_tokens: Annotated[int, _flag("N", "Tokens to write before any stop applies.")]
    max_tokens: Annotated[
        int, _flag("N", "The longest answer. Default: the model's own limit, or the end of the context.")
    ]
    thinking_token_budget: Annotated[int, _flag("N", "Close a chat's reasoning after this many tokens.")]
    stop: Annotated[list[str], _flag("TEXT", "End the answer at this text. Repeatable.")]
    stop_token_ids: Annotated[list[int], _flag("ID", "End the answer at this token. Repeatable.")]
    include_stop_str_in_output: Annotated[bool, _switch("--include-stop-str-in-output", "Keep the text that ended it.")]
    ignore_eos: Annotated[bool, _switch("--ignore-eos", "Go on past the model's end-of-text tokens.")]
    skip_special_tokens: Annotated[
        bool, _switch("--skip-special-tokens/--no-skip-special-tokens", "Leave them out of the text (the default).")
    ]
    cache_salt: Annotated[str, _flag("TEXT", "Share cached prefixes and learned drafts only within this salt.")]
    prediction: Annotated[str, _flag("TEXT", "What the answer is expected to resemble. It changes only the speed.")]
    speculate: Annotated[bool, _switch("--speculate/--no-speculate", "Draft for these requests (the default).")]


class EngineFlags(TypedDict, total=False):
    draft: Annotated[
        list[str],
        _flag(
            "DRAFTER",
            "auto (the default), none, ngram, suffix, recycle, prediction, a small model, "
            "an EAGLE-3, DFlash or DSpark drafter, or file.py:Class. "
            "auto finds a drafter on this machine, unless it is given as auto:search=false. "
            "Settings follow a colon: ngram:min=3,max=5. Repeatable.",
        ),
    ]
    max_draft_tokens: Annotated[int, _flag("N", "The most guesses that the planner may verify per request and step.")]
    draft_tokens: Annotated[int, _flag("N", "Turn the planner off, and verify up to N guesses per request and step.")]
    draft_store: Annotated[str, _flag("DIR", "Keep what drafters learn, which includes answers, across runs.")]
    verifier: Annotated[
        str, _flag("NAME", "match (the default), rejection, block, synthetic:length=N, or file.py:Class.")
    ]
    tokenizer: Annotated[str, _flag("MODEL", "Take the tokenizer from another model.")]
    chat_template: Annotated[str, _flag("FILE", "A Jinja chat template, or its text, in place of the model's.")]
    ignore_settings: Annotated[
        list[str], _flag("NAME", "Run without this setting of the model's generation_config.json, or all. Repeatable.")
    ]
    weights: Annotated[str, _flag("FORMAT", f"{', '.join(WEIGHTS)}. Default: auto, which is as stored.")]
    lora: Annotated[str, _flag("ADAPTER", "Apply this LoRA adapter: a folder or a Hub name, as PEFT saves it.")]
    seed: Annotated[int, _flag("N", "Repeat the same text. In a batch, each request's seed derives from it.")]
    device: Annotated[str, _flag("NAME", "auto (a GPU if there is one), cpu, cuda or cuda:N.")]
    backend: Annotated[str, _flag("NAME", "auto, cpu, triton, reference or transformers.")]
    threads: Annotated[int, _flag("N", "For each rank. Default: its share of the physical cores available.")]
    tensor_parallel: Annotated[int, _flag("N", "Shard the model over N processes, each with a GPU if there are any.")]
    max_model_len: Annotated[int, _flag("N", "The context, in tokens. Default: the model's, if memory allows.")]
    max_batch: Annotated[int, _flag("N", f"The most requests that run at once. Default: {Options.max_batch}.")]
    chunk_size: Annotated[
        int, _flag("N", f"The most prompt tokens in one step. Default: {CPU_CHUNK_SIZE}; on a GPU {GPU_CHUNK_SIZE}.")
    ]
    kv_cache_gb: Annotated[
        float, _flag("GB", "Memory for each rank's KV cache. Default: up to half of what is free; on a GPU 85%.")
    ]
    kv_cache_dtype: Annotated[str, _flag("TYPE", "auto (floats), or int8: smaller, and faster at long contexts.")]
    kv_store: Annotated[str, _flag("DIR", "Keep computed prompts and answers on disk, across runs.")]
    kv_store_gb: Annotated[float, _flag("GB", f"The most that the KV store may take. Default: {KV_STORE_GB}.")]
    progress: Annotated[bool, _switch("--progress/--no-progress", "Show progress bars on a terminal (the default).")]


def expand_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """`command` as typer needs it: with a parameter for each flag of its groups."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, dict[str, Any]] = {}
    for parameter in inspect.signature(command).parameters.values():
        if not is_typeddict(parameter.annotation):
            parameters.append(parameter)
            continue
        flags = groups[parameter.name] = get_type_hints(parameter.annotation, include_extras=True)
        parameters += [parameter.replace(name=name, annotation=hint, default=None) for name, hint in flags.items()]

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        for group, flags in groups.items():
            values[group] = {name: value for name in flags if (value := values.pop(name)) not in (None, [])}
        command(**values)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def read_sampling_flags(flags: SamplingFlags) -> dict[str, Any]:
    """As keywords of `SamplingParams`."""
    given: dict[str, Any] = dict(flags)
    if "logit_bias" in flags:
        given["logit_bias"] = parse_json("logit_bias", flags["logit_bias"])
    if "structured_outputs" in flags:
        given["structured_outputs"] = _read_structure(flags["structured_outputs"])
    return given


def _read_structure(option: str) -> dict[str, Any]:
    """A schema may stand bare, or wrapped as in OpenAI's `response_format`."""
    is_json = option.lstrip()[:1] in '{["'
    value = parse_json("structured_outputs", option if is_json else read_text(option), None if is_json else option)
    if isinstance(wrapper := value.get("json_schema", value), dict) and isinstance(wrapper.get("schema"), dict):
        return {"json": wrapper["schema"]}
    return value if _SCHEMA_KEYS.isdisjoint(value) else {"json": value}


def parse_json(name: str, text: str, file: str | None = None) -> dict[str, Any]:
    flag, remedy = (file, "correct it") if file else (f"--{name.replace('_', '-')}", "correct it, within single quotes")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{flag} is not valid JSON ({one_line(error)}); {remedy}") from None
    if not isinstance(value, dict):
        raise OptionError(f"{flag} must be a JSON object, not {' '.join(text.split())[:80]}")
    return value
