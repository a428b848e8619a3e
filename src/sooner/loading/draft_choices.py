"""Reads the `draft` option: names, settings after a colon, files and objects."""

import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sooner.drafters.base import Drafter
from sooner.drafters.ngram import NgramDrafter
from sooner.drafters.prediction import PredictionDrafter
from sooner.drafters.recycle import RecycleDrafter
from sooner.drafters.suffix import SuffixDrafter
from sooner.errors import OptionError, one_line, suggest
from sooner.options import WEIGHTS, DraftChoice, check_choice

WEIGHTLESS: dict[str, Callable[..., Drafter]] = {
    "ngram": NgramDrafter,
    "suffix": SuffixDrafter,
    "recycle": RecycleDrafter,
    "prediction": PredictionDrafter,
}
AUTO = ("prediction", "suffix", "recycle")
_SETTINGS = re.compile(r"(.+?):(\w+=.*)", re.DOTALL)


@dataclass
class DraftChoices:
    drafters: list[Drafter] = field(default_factory=list)
    models: list[tuple[str | os.PathLike[str], str]] = field(default_factory=list)
    """Draft models still to be loaded, with their weight formats."""
    corpora: list[tuple[SuffixDrafter, str]] = field(default_factory=list)
    """Files to preload."""


def read_draft_option(option: DraftChoice | Sequence[DraftChoice] | None) -> DraftChoices:
    """A draft model is added to `auto`; naming anything else replaces it, unless `auto` is named too."""
    given = option if isinstance(option, list | tuple) else ["none" if option is None else option]
    choices = DraftChoices()
    keywords: set[str] = set()
    for choice in given:
        if isinstance(choice, Drafter):
            choices.drafters.append(choice)
        elif isinstance(choice, os.PathLike):
            choices.models.append((choice, "int8"))
        elif choice in ("auto", "none"):
            keywords.add(choice)
        elif isinstance(choice, str):
            _add_named(choices, choice)
        else:
            raise OptionError(f"draft cannot be {choice!r}; give a name, a folder or an instance of a Drafter")
    if "auto" in keywords or not (keywords or choices.drafters):
        named = {drafter.name for drafter in choices.drafters}
        choices.drafters += [WEIGHTLESS[name]() for name in AUTO if name not in named]
    return choices


def _add_named(choices: DraftChoices, text: str) -> None:
    name, settings = _split_settings(text)
    file, _, class_name = name.rpartition(":")
    if name in WEIGHTLESS:
        corpus = settings.pop("corpus", None) if name == "suffix" else None
        choices.drafters.append(drafter := _construct(name, WEIGHTLESS[name], settings))
        if isinstance(drafter, SuffixDrafter) and corpus is not None:
            choices.corpora.append((drafter, str(corpus)))
    elif file.endswith(".py"):
        choices.drafters.append(_construct(class_name, _import_class(Path(file).expanduser(), class_name), settings))
    elif name.endswith(".py"):
        raise OptionError(f"draft {name!r} names no class; write {name}:ClassName")
    elif file in WEIGHTLESS:
        raise OptionError(f"draft {text!r} has a setting without a value; write {file}:name=value")
    elif "/" in name or os.path.isdir(name):
        _check_settings("a draft model", settings, ["weights"])
        # Rounding a draft model cannot change the text, and halves its time.
        weights = settings.get("weights", "int8")
        check_choice("a draft model's weights", weights, WEIGHTS)
        choices.models.append((name, weights))
    else:
        remedy = suggest(name, ["auto", "none", *WEIGHTLESS])
        raise OptionError(f"draft {name!r} is no drafter, folder or Hub name (owner/model); {remedy}")


def _split_settings(text: str) -> tuple[str, dict[str, Any]]:
    match = _SETTINGS.fullmatch(text)
    if match is None or os.path.isdir(text):
        return text, {}
    settings = {}
    for setting in match[2].split(","):
        key, equals, value = setting.partition("=")
        if not equals:
            raise OptionError(f"draft {text!r} has a setting without a value; write {key.strip() or 'name'}=value")
        settings[key.strip()] = _parse_value(value.strip())
    return match[1], settings


def _parse_value(text: str) -> bool | int | float | str:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            pass
    return text


def _check_settings(owner: str, settings: dict[str, Any], known: Sequence[str]) -> None:
    for key in settings:
        if key not in known:
            raise OptionError(f"{owner} has no setting {key!r}; {suggest(key, known)}")


def _construct(name: str, make: Callable[..., Drafter], settings: dict[str, Any]) -> Drafter:
    parameters = inspect.signature(make).parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        _check_settings(name, settings, [*parameters, *(["corpus"] if make is SuffixDrafter else [])])
    try:
        return make(**settings)
    except OptionError:
        raise
    except Exception as error:
        raise OptionError(f"{name} cannot be made ({one_line(error)}); check it and its settings") from error


def _import_class(file: Path, name: str) -> Callable[..., Drafter]:
    spec = importlib.util.spec_from_file_location(f"sooner_drafter_{file.stem}", file)
    if spec is None or spec.loader is None or not file.is_file():
        raise OptionError(f"there is no file {file}; check the path")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise OptionError(f"{file} failed to load ({type(error).__name__}: {one_line(error)}); correct it") from error
    classes = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Drafter) and value is not Drafter
    }
    if name not in classes:
        remedy = suggest(name, classes) if classes else "define one"
        raise OptionError(f"{file} has no subclass of sooner.Drafter named {name!r}; {remedy}")
    return classes[name]
