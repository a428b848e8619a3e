"""Runs a chat template, with what transformers offers one and no way out.

The sandbox bounds neither time nor memory. Run as a program, this file adds those bounds, so it imports only Jinja.
"""

import json
import resource
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

SECONDS = 3
MEMORY_BYTES = 2**30
MAX_CHARACTERS = 2**26


class TemplateFaultError(Exception):
    """Its message goes on from the words "the chat template"."""


def render(source: str, variables: Mapping[str, Any]) -> str:
    template = compile_template(source)
    try:
        return template.render(variables)
    except MemoryError:
        raise TemplateFaultError("ran out of memory; send fewer messages, or correct the template") from None
    except Exception as error:  # A template is a program, and can fail in any way.
        raise TemplateFaultError(f"refused these messages: {str(error) or type(error).__name__}") from error


@lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template:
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


def _serve() -> None:
    """Answers each line of [source, variables] with a line of [text, fault]. A late answer ends the process."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with suppress(ValueError, OSError):  # The limit is lower already, or the system has none.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            if len(text := render(*json.loads(line))) > MAX_CHARACTERS:
                raise TemplateFaultError(f"wrote more than {MAX_CHARACTERS:,} characters; correct it")
            answer = [text, None]
        except TemplateFaultError as fault:
            answer = [None, str(fault)]
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
