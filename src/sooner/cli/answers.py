"""Shows an answer as it comes, then its speed."""

import json
import sys
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

from sooner.cli import terminal
from sooner.errors import FileError
from sooner.replies import Piece, Reply, Stats
from sooner.sampling.params import SamplingParams
from sooner.sampling.structure import StructuredOutputs

_ANSI_COLOURS = (32, 36, 35, 33, 34, 31)


class AnswerPrinter:
    def __init__(self, *, as_json: bool, quiet: bool, show_guesses: bool) -> None:
        self.text = ""
        """The latest answer, as far as it came."""
        self._as_json = as_json
        self._quiet = quiet
        self._is_coloured = show_guesses and not as_json and terminal.has_colour(sys.stdout)
        self._colours: dict[str, int] = {}

    def show(self, pieces: Generator[Piece, None, None], params: SamplingParams) -> None:
        reply = self._stream(pieces)
        if self._as_json:
            terminal.write(
                json.dumps(reply.to_dict() | parsed_field(params, reply.content, reply.finish_reason)) + "\n"
            )
        if self._quiet:
            return
        if self._is_coloured and sys.stderr.isatty() and reply.stats.accepted_by:
            names = (self._paint(terminal.neutralise(name, sys.stderr), name) for name in reply.stats.accepted_by)
            print(f"guessed by: {', '.join(names)}", file=sys.stderr)
        ending = "; cut short by --max-tokens or the context's end" if reply.finish_reason == "length" else ""
        stats = reply.stats
        terminal.note(describe_speed(stats, stats.tokens_per_second, stats.tokens_per_step) + ending)

    def _stream(self, pieces: Generator[Piece, None, None]) -> Reply:
        self.text = ""
        try:
            with closing(pieces):
                for piece in pieces:
                    self.text += piece
                    if piece and not self._as_json:
                        terminal.write(self._paint(terminal.neutralise(piece, sys.stdout), piece.drafter))
        finally:
            if self.text and not self.text.endswith("\n") and not self._as_json:
                with suppress(BrokenPipeError, FileError):  # It must not hide what ended the answer.
                    terminal.write("\n")
        assert piece.reply is not None
        return piece.reply

    def _paint(self, text: str, drafter: str | None) -> str:
        if drafter is None or not self._is_coloured:
            return text
        colour = self._colours.setdefault(drafter, _ANSI_COLOURS[len(self._colours) % len(_ANSI_COLOURS)])
        return f"\x1b[{colour}m{text}\x1b[0m"


def parsed_field(params: SamplingParams, content: str, finish_reason: str) -> dict[str, Any]:
    """`parsed`, if JSON was asked for. An answer that was cut short has None, even if it happens to be valid."""
    structure = StructuredOutputs.from_option(params.structured_outputs)
    if not structure or not (structure.json or structure.json_object):
        return {}
    if structure.starts_after:
        content = content.split(structure.starts_after, 1)[-1]
    with suppress(ValueError, RecursionError):
        return {"parsed": None if finish_reason == "length" else json.loads(content)}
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
