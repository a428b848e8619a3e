"""`sooner replay`: scores drafters on recorded traffic."""

import itertools
import json
from collections.abc import Mapping
from typing import Annotated

import typer

from sooner.bench import trace_scoring as scoring
from sooner.checks import check_integer
from sooner.cli import interrupts, terminal
from sooner.data import read_records
from sooner.options import MAX_DRAFT_TOKENS


def replay(
    traces: Annotated[str, typer.Argument(metavar="TRACES", help="A file of prompts with their responses.")],
    *,
    tokenizer: Annotated[
        str, typer.Option(metavar="MODEL", help="Its name, folder or GGUF file. No weights are read.")
    ],
    draft: Annotated[
        list[str] | None,
        typer.Option(metavar="DRAFTER", help="suffix (the default), ngram, auto or file.py:Class. Repeatable."),
    ] = None,
    draft_tokens: Annotated[
        int, typer.Option(metavar="N", help="The most guesses per step.")
    ] = scoring.DEFAULT_MAX_NODES,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as one JSON object.")] = False,
) -> None:
    """Score drafters on recorded traffic, without a model."""
    check_integer("draft_tokens", draft_tokens, 0, MAX_DRAFT_TOKENS)
    records = read_records(traces)
    first = next(records)  # A missing file need not wait for torch.
    interrupts.import_torch()
    from sooner.bench.replay_drafters import check_replayable, drafter_factory
    from sooner.bench.traces import tokenise_traces
    from sooner.finding.lookup import find_tokenizer
    from sooner.text.tokenizer import Tokenizer

    drafts = draft or ["suffix"]
    check_replayable(drafts)
    vocabulary = Tokenizer.from_folder(find_tokenizer(tokenizer))
    scores = scoring.replay(
        tokenise_traces(traces, itertools.chain([first], records), vocabulary),
        drafter_factory(drafts, vocabulary),
        vocabulary.vocab_size,
        draft_tokens,
    )
    terminal.write(_as_json(scores) if as_json else _as_table(scores))


def _as_json(scores: Mapping[str, scoring.ReplayScore]) -> str:
    figures = {
        category: {"tokens_per_step": score.tokens_per_step, "drafted_per_step": score.drafted_per_step}
        for category, score in scores.items()
    }
    return json.dumps(figures) + "\n"


def _as_table(scores: Mapping[str, scoring.ReplayScore]) -> str:
    rows = [
        [category, f"{one.requests:,}", f"{one.tokens:,}", f"{one.tokens_per_step:.2f}", f"{one.drafted_per_step:.1f}"]
        for category, one in scores.items()
    ]
    return terminal.table(["category", "requests", "tokens", "tokens/step", "drafted/step"], rows)
