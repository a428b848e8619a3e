"""Reads `name:setting=value` and `file.py:Class`, as drafters and verifiers are named."""

import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from sooner.errors import OptionError, one_line, suggest

Plugin = TypeVar("Plugin")

_SETTINGS = re.compile(r"(.+?):(\w+=.*)", re.DOTALL)
_COMMA_OUTSIDE_LIST = re.compile(r",(?![^\[]*\])")


def split_settings(option: str, text: str) -> tuple[str, dict[str, Any]]:
    match = _SETTINGS.fullmatch(text)
    if match is None or os.path.exists(text):
        return text, {}
    settings = {}
    for setting in _COMMA_OUTSIDE_LIST.split(match[2]):
        key, equals, value = setting.partition("=")
        if not equals:
            raise OptionError(f"{option} {text!r} has a setting without a value; write {key.strip() or 'name'}=value")
        settings[key.strip()] = _parse_value(value.strip())
    return match[1], settings


def check_settings(owner: str, settings: dict[str, Any], known: Sequence[str]) -> None:
    for key in settings:
        if key not in known:
            raise OptionError(f"{owner} has no setting {key!r}; {suggest(key, known)}")


def construct(
    name: str, make: Callable[..., Plugin], settings: dict[str, Any], also_known: Sequence[str] = ()
) -> Plugin:
    parameters = inspect.signature(make).parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        check_settings(name, settings, [*parameters, *also_known])
    try:
        return make(**settings)
    except OptionError:
        raise
    except Exception as error:
        raise OptionError(f"{name} cannot be made ({one_line(error)}); check it and its settings") from error


def construct_from_file(option: str, name: str, settings: dict[str, Any], base: type) -> Any:
    """An instance of the subclass of `base` that `file.py:Class` names, or None if the name has another form."""
    file, _, class_name = name.rpartition(":")
    if name.endswith(".py"):
        raise OptionError(f"{option} {name!r} names no class; write {name}:ClassName")
    if not file.endswith(".py"):
        return None
    return construct(class_name, _import_class(Path(file).expanduser(), class_name, base), settings)


def _parse_value(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text.startswith("[") and text.endswith("]"):
        return [_parse_value(item.strip()) for item in text[1:-1].split(",")]
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            pass
    return text


def _import_class(file: Path, name: str, base: type) -> type:
    spec = importlib.util.spec_from_file_location(f"sooner_plugin_{file.stem}", file)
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
        if isinstance(value, type) and issubclass(value, base) and value is not base
    }
    if name not in classes:
        remedy = suggest(name, classes) if classes else "define one"
        raise OptionError(f"{file} has no subclass of sooner.{base.__name__} named {name!r}; {remedy}")
    return classes[name]
