"""Runs a chat template, with what transformers offers one and no way out. This is the worker of `sandbox`."""

import json
import pickle
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from sooner.errors import SoonerError
from sooner.system import limits

SECONDS = 3
MEMORY_BYTES = 2**30
MAX_CHARACTERS = 2**26


class TemplateFaultError(SoonerError):
    """Its message goes on from the words "the chat template"."""


class TemplateRefusalError(TemplateFaultError):
    """The template would always do so with these variables."""


class TemplateWorker:
    def __init__(self, variables: Mapping[str, Any] | None = None) -> None:
        """`variables` are those that cannot be sent with a question."""
        self._variables = variables or {}
        self._memory_bytes = limits.data_bytes() + MEMORY_BYTES

    def check(self, source: str) -> None:
        limits.limit(SECONDS, self._memory_bytes)  # Compiling evaluates constant expressions.
        _compile(source)

    def render(self, source: str, pickled_variables: bytes | None = None) -> str:
        self.check(source)
        try:
            text = _compile(source).render(pickle.loads(pickled_variables) if pickled_variables else self._variables)
        except MemoryError:
            raise TemplateFaultError("ran out of memory; send fewer messages, or correct the template") from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise TemplateRefusalError(f"refused these messages: {str(error) or type(error).__name__}") from None
        if len(text) > MAX_CHARACTERS:
            raise TemplateFaultError(f"wrote more than {MAX_CHARACTERS:,} characters; correct it")
        return text


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    sandbox.filters["tojson"] = _to_json
    helpers = {
        "namespace": _PublicNamespace,
        "raise_exception": _raise_exception,
        "strftime_now": lambda format: datetime.now().strftime(format),
    }
    try:
        return sandbox.from_string(source, helpers)
    except jinja2.TemplateSyntaxError as error:
        raise TemplateFaultError(f"is broken at line {error.lineno} ({error}); correct it") from None
    except (RecursionError, SyntaxError, MemoryError):
        raise TemplateFaultError("is too deep or too large to compile; simplify it") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # The class's unbound methods, such as dict.update, would change a caller's data.
        return attr == "fromkeys" if obj is dict else super().is_safe_attribute(obj, attr, value)


class _PublicNamespace(Namespace):
    """Hides underscored names, through which a template could plant hooks such as `__html__` for filters to call."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("_Namespace__attrs", "__class__"):
            raise AttributeError(name)
        return super().__getattribute__(name)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike Jinja's own filter, this neither escapes HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
