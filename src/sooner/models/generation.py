"""What a model's files say about its replies. Each setting that changes them is honoured, or refused by name."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sooner.checks import check_integer, check_number, check_switch
from sooner.errors import ModelError, OptionError
from sooner.finding.folder import config_levels, read_json
from sooner.finding.lookup import model_name
from sooner.options import ALL_SETTINGS
from sooner.sampling.params import MAX_BIAS, SamplingParams
from sooner.sampling.rules import Ids, ModelRules
from sooner.weights.gguf.generation import read_generation, unsupported_sampling

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
# What transformers can do and Sooner cannot, with the value at which it does nothing.
_UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1,
    "constraints": [],
    "force_words_ids": [],
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "token_healing": False,
    "watermarking_config": None,
    "max_time": None,
}
# What does nothing under each value of do_sample.
_IDLE = {False: ("typical_p", "top_h", "epsilon_cutoff", "eta_cutoff"), True: ("penalty_alpha",)}
_STOCK_MAX_LENGTH = 20
"""transformers' own default, which its older releases wrote into the files that they saved."""
_MAX_TOKEN_ID = 2**31 - 1


@dataclass(frozen=True)
class GenerationDefaults:
    """How a model's makers would sample it, and the rules that hold however it is sampled."""

    sampling: dict[str, Any]
    """Keywords of `SamplingParams`."""
    rules: ModelRules

    @classmethod
    def from_folder(cls, folder: Path, ignored: Collection[str] = ()) -> Self:
        if folder.is_file():
            return cls._from_gguf(folder, ignored)
        path = folder / "generation_config.json"
        generation = read_json(path) if path.exists() else None
        return cls.from_settings(read_json(folder / "config.json"), generation, model_name(folder), ignored)

    @classmethod
    def _from_gguf(cls, path: Path, ignored: Collection[str]) -> Self:
        settings, model = read_generation(path), model_name(path)
        for name in unsupported_sampling(settings):
            if name not in ignored and ALL_SETTINGS not in ignored:
                raise refuse_setting(model, name, f"in its metadata, {name}={settings[name]!r:.60} is not supported")
        return cls.from_settings({}, settings, model, ignored, origin="its metadata")

    @classmethod
    def from_settings(
        cls,
        config: Mapping[str, Any],
        generation: Mapping[str, Any] | None,
        model: str,
        ignored: Collection[str] = (),
        origin: str = "generation_config.json",
    ) -> Self:
        """As in transformers, config.json stands in for a generation_config.json that is not there."""
        parts = [("config.json", level) for level in reversed(config_levels(config))]
        parts += [] if generation is None else [(origin, generation)]
        eos_token_ids = frozenset(token for file, part in parts for token in _read_eos(part, f"{model}: {file}"))
        stored = {
            name: value
            for _, part in (parts if generation is None else parts[-1:])
            for name, value in part.items()
            if value is not None and name not in ignored and ALL_SETTINGS not in ignored
        }
        settings = {}
        for name, value in stored.items():
            try:
                settings[name] = _check(name, value, stored.get("do_sample"))
            except OptionError as error:
                raise refuse_setting(model, name, f"in {parts[-1][0]}, {error}") from None
        return cls(_sampling(settings), _rules(settings, eos_token_ids))


def refuse_setting(model: str, name: str, cause: str) -> ModelError:
    return ModelError(f"{model}: {cause}; set ignore_settings={name} to run without it")


def _read_eos(stored: Mapping[str, Any], where: str) -> list[int]:
    listed = stored.get("eos_token_id")
    ids = listed if isinstance(listed, list) else [] if listed is None else [listed]
    if not all(type(token) is int for token in ids):
        raise ModelError(f"{where}: eos_token_id must be ids, not {listed!r}; correct the file")
    return [token for token in ids if token >= 0]


def _check(name: str, value: Any, samples: Any) -> Any:
    """The value in the form that is used. What is not named here changes no answer."""
    is_idle = isinstance(samples, bool) and name in _IDLE[samples]
    if name in _UNSUPPORTED and value != _UNSUPPORTED[name] and not is_idle:
        raise OptionError(f"{name}={value!r:.60} is not supported")
    match name:
        case _ if name in _SAMPLING:
            SamplingParams(**{name: value})
        case "do_sample":
            check_switch(name, value)
        case "max_new_tokens" | "max_length":
            return check_integer(name, value, 1)
        case "min_new_tokens" | "min_length" | "no_repeat_ngram_size":
            return check_integer(name, value, 0)
        case "suppress_tokens" | "begin_suppress_tokens":
            return _ids(name, value, may_be_empty=True)
        case "bad_words_ids":
            return [_ids(f"each entry of {name}", word) for word in _listed(name, value)]
        case "sequence_bias":
            return dict(map(_bias, _listed(name, list(value.items()) if isinstance(value, dict) else value)))
        case "stop_strings":
            strings = tuple(_listed(name, [value] if isinstance(value, str) else value))
            if not all(isinstance(string, str) and string for string in strings):
                raise OptionError(f"{name} must be non-empty strings, not {value!r:.60}")
            return strings
    return value


def _listed(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise OptionError(f"{name} must be a list, not {value!r:.60}")
    return list(value)


def _ids(name: str, value: Any, *, may_be_empty: bool = False) -> Ids:
    if not (_listed(name, value) or may_be_empty):
        raise OptionError(f"{name} must hold a token id")
    return tuple(check_integer(f"each id in {name}", token, 0, _MAX_TOKEN_ID) for token in value)


def _bias(entry: Any) -> tuple[Ids, float]:
    name = "each entry of sequence_bias"
    if len(_listed(name, entry)) != 2:
        raise OptionError(f"{name} must be a list of ids and a number, not {entry!r:.60}")
    ids, bias = entry
    if bias != -math.inf:
        bias = check_number(f"the bias in {name}", bias, -MAX_BIAS, MAX_BIAS)
    return _ids(name, ids), bias


def _sampling(settings: Mapping[str, Any]) -> dict[str, Any]:
    sampling = {name: settings[name] for name in _SAMPLING if name in settings}
    if settings.get("do_sample") is False:
        sampling["temperature"] = 0.0
    if "max_new_tokens" in settings:
        sampling["max_tokens"] = settings["max_new_tokens"]
    return sampling


def _rules(settings: Mapping[str, Any], eos_token_ids: frozenset[int]) -> ModelRules:
    # As in transformers, an end-of-text token is no bad word, though it can be suppressed.
    banned = [word for word in settings.get("bad_words_ids", ()) if len(word) > 1 or word[0] not in eos_token_ids]
    banned += [(token,) for token in settings.get("suppress_tokens", ())]
    return ModelRules(
        eos_token_ids=eos_token_ids,
        stop_strings=settings.get("stop_strings", ()),
        max_new_tokens=settings.get("max_new_tokens"),
        max_length=None if settings.get("max_length") == _STOCK_MAX_LENGTH else settings.get("max_length"),
        min_new_tokens=settings.get("min_new_tokens"),
        min_length=settings.get("min_length", 0),
        sequence_bias=settings.get("sequence_bias", {}) | dict.fromkeys(banned, -math.inf),
        begin_suppress_tokens=settings.get("begin_suppress_tokens", ()),
        no_repeat_ngram_size=settings.get("no_repeat_ngram_size", 0),
    )
