"""A conversation on a terminal."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from sooner.cli import terminal
from sooner.cli.answers import AnswerPrinter
from sooner.data.framing import Framing, Messages
from sooner.errors import RequestError
from sooner.sampling.params import SamplingParams

if TYPE_CHECKING:
    from sooner.llm import LLM

GREETING = "/clear forgets the conversation, Ctrl-C stops an answer, Ctrl-D leaves"
_INVITATION = ">>> "


def chat(llm: LLM, params: SamplingParams, framing: Framing, printer: AnswerPrinter, thinking: bool | None) -> None:
    """Where texts are not framed as chat, each line is continued on its own.

    The history has each answer as it was printed, without its reasoning. A turn that got no answer is left out.
    """
    with suppress(ImportError):
        import readline  # noqa: F401  # Importing it gives `input` line editing and history.
    history: Messages = []
    while (line := _read_line()) is not None:
        if line.strip() == "/clear":
            history = []
            terminal.note("the conversation is forgotten")
        elif line.strip():
            asked = [*history, {"role": "user", "content": line}]
            printer.text = ""
            try:
                prompt = framing.with_system(asked) if framing.is_chat else line
                printer.show(llm.stream(prompt, params, enable_thinking=thinking), params)
            except KeyboardInterrupt:
                terminal.note("stopped")
            except RequestError as error:
                terminal.report_error(f"{error} (/clear forgets the earlier turns)" if history else error)
            if printer.text and framing.is_chat:
                history = [*asked, {"role": "assistant", "content": printer.text}]


def _read_line() -> str | None:
    """None at Ctrl-D."""
    try:
        if sys.stdout.isatty():
            return input(_INVITATION)
        print(_INVITATION, end="", file=sys.stderr, flush=True)  # `input` would put it among the answers.
        return input()
    except EOFError:
        terminal.note("")
        return None
    except KeyboardInterrupt:
        terminal.note("")
        raise
