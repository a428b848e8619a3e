"""Shows an answer as it comes, then its speed."""

import json
import sys
import threading
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

from sooner.cli import terminal
from sooner.errors import FileError
from sooner.replies import Piece, Reply, Stats
from sooner.sampling.params import SamplingParams
from sooner.sampling.structure import StructuredOutputs
from sooner.system.chatter import held_back, native_output_held_back

_ANSI_COLOURS = (32, 36, 35, 33, 34, 31)
_CUT_SHORT = "cut short by --max-tokens or the context's end"


class AnswerPrinter:
    """The answer goes to stdout, and its reasoning to stderr."""

    def __init__(self, *, as_json: bool, quiet: bool, show_guesses: bool) -> None:
        self.text = ""
        """The latest answer, as far as it came, without its reasoning."""
        self._as_json = as_json
        self._quiet = quiet
        self._is_coloured = show_guesses and not as_json and terminal.has_colour(sys.stdout)
        self._dims_reasoning = terminal.has_colour(sys.stderr)
        self._colours: dict[str, int] = {}
        self._is_reasoning = self._is_waiting = False

    def show(self, pieces: Generator[Piece, None, None], params: SamplingParams) -> None:
        reply = self._stream(pieces)
        parsed = parsed_field(params, reply.content, reply.finish_reason)
        if self._as_json:
            terminal.write(json.dumps(reply.to_dict() | parsed) + "\n")
        is_cut = reply.finish_reason == "length"
        if is_cut and reply.reasoning and not reply.content:
            terminal.note(
                f"warning: the reasoning was {_CUT_SHORT}, so there is no answer; allow more, or use --no-thinking"
            )
        elif is_cut and parsed and self._quiet:
            terminal.note(f"warning: the JSON was {_CUT_SHORT}")
        if self._quiet:
            return
        if self._is_coloured and sys.stderr.isatty() and reply.stats.accepted_by:
            names = (self._paint(terminal.neutralise(name, sys.stderr), name) for name in reply.stats.accepted_by)
            print(f"guessed by: {', '.join(names)}", file=sys.stderr)
        stats = reply.stats
        terminal.note(
            describe_speed(stats, stats.tokens_per_second, stats.tokens_per_step) + f"; {_CUT_SHORT}" * is_cut
        )

    def _stream(self, pieces: Generator[Piece, None, None]) -> Reply:
        self.text, printer = "", threading.get_ident()
        with (
            native_output_held_back() as diverted,
            held_back(lambda: self._is_waiting or threading.get_ident() != printer, to_stderr=True),
            closing(pieces),
        ):
            try:
                while True:
                    self._is_waiting = True
                    with diverted():
                        piece = next(pieces)
                    self._is_waiting = False
                    self._print(piece)
                    if piece.reply:
                        return piece.reply
            finally:
                self._is_waiting = False
                with suppress(OSError, FileError):  # It must not hide what ended the answer.
                    self._end_reasoning()
                    if self.text and not self.text.endswith("\n") and not self._as_json:
                        terminal.write("\n")

    def _print(self, piece: Piece) -> None:
        self.text += piece.content
        if self._as_json:
            return
        if piece.reasoning and not self._quiet:
            text = "thinking: " * (not self._is_reasoning) + terminal.neutralise(piece.reasoning, sys.stderr)
            self._is_reasoning = True
            if self._dims_reasoning:
                text = f"\x1b[2m{self._paint(text, piece.drafter)}\x1b[0m"
            print(text, end="", file=sys.stderr, flush=True)
        if piece.content:
            self._end_reasoning()
            terminal.write(self._paint(terminal.neutralise(piece.content, sys.stdout), piece.drafter))

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            print("\n", file=sys.stderr, flush=True)

    def _paint(self, text: str, drafter: str | None) -> str:
        if drafter is None or not self._is_coloured:
            return text
        colour = self._colours.setdefault(drafter, _ANSI_COLOURS[len(self._colours) % len(_ANSI_COLOURS)])
        return f"\x1b[{colour}m{text}\x1b[0m"


def parsed_field(params: SamplingParams, content: str, finish_reason: str) -> dict[str, Any]:
    """`parsed`, if JSON was asked for. An answer that was cut short has None, even if it happens to be valid."""
    structure = StructuredOutputs.from_option(params.structured_outputs)
    if not structure or not structure.is_json:
        return {}
    with suppress(ValueError, RecursionError):
        return {"parsed": None if finish_reason == "length" else structure.parse(content)}
    return {"parsed": None}


def describe_speed(stats: Stats, tokens_per_second: float, tokens_per_step: float) -> str:
    line = terminal.counted(stats.output_tokens, "token")
    if tokens_per_second:
        line += f", {tokens_per_second:,.1f} tokens/s, {tokens_per_step:.2f} tokens/step"
    if stats.drafted_tokens:
        line += f"; accepted {stats.accepted_tokens:,} of {stats.drafted_tokens:,} guesses"
    if len(stats.accepted_by) > 1:
        line += f" ({', '.join(f'{name} {count:,}' for name, count in stats.accepted_by.items())})"
    return line
