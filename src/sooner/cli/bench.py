"""`sooner bench`: compares drafters, draft sizes and concurrencies, or servers, on the user's prompts."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sooner import plotting
from sooner.checks import check_integer
from sooner.cli import interrupts, terminal
from sooner.cli.flags import EngineFlags, SamplingFlags, option, read_sampling_flags
from sooner.data.framing import Framing
from sooner.errors import OptionError
from sooner.options import Options
from sooner.sampling.params import SamplingParams

if TYPE_CHECKING:
    from sooner.bench.comparison import Comparison
    from sooner.bench.prospects import Prospects

logger = logging.getLogger("sooner")

DEFAULT_COUNT = 8
DEFAULT_PARAMS = SamplingParams(temperature=0, max_tokens=96)


def bench(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A path, or a Hub or Ollama name; with --url, its name there.")
    ],
    workload: Annotated[str, typer.Argument(metavar="WORKLOAD", help="A JSON Lines, CSV or text file of prompts.")],
    *,
    config: Annotated[
        list[str] | None, option("FLAGS", "A configuration, such as '--draft ngram --draft-tokens 8'. Repeatable.")
    ] = None,
    concurrency: Annotated[list[int] | None, option("N", "Requests in flight. Repeatable.")] = None,
    count: Annotated[int | None, option("N", f"Prompts. Default: {DEFAULT_COUNT}, or the concurrency.")] = None,
    category: Annotated[list[str] | None, option("NAME", "Use only this category. Repeatable.")] = None,
    max_turns: Annotated[int | None, option("N", "The most of an entry's turns. Default: all.")] = None,
    repeats: Annotated[int, option("N", "Passes over the prompts, each from empty caches.")] = 2,
    url: Annotated[list[str] | None, option("URL", "Measure this OpenAI-compatible server. Repeatable.")] = None,
    api_key: Annotated[str | None, option("KEY", "For --url; or set SOONER_API_KEY.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue texts as they are, without the chat template.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, with the whole setting.")] = False,
    plot: Annotated[str | None, option("FILE", "Draw the results into an SVG, PNG or PDF file.")] = None,
    sampling: SamplingFlags,
    engine: EngineFlags,
) -> None:
    """Compare drafters, draft sizes and concurrencies on your prompts, and recommend flags.

    Answers are greedy and at most 96 tokens long, unless flags or the file say otherwise. Ctrl-C reports the repeats
    that are complete.
    """
    from sooner.bench.advice import advise
    from sooner.bench.client import Client
    from sooner.bench.comparison import EngineComparison, ServerComparison, count_shares
    from sooner.bench.configurations import DRAFT_OPTIONS, choose_configurations, server_configurations
    from sooner.bench.figures import summarise
    from sooner.bench.workload import choose_records, make_tasks
    from sooner.cli import bench_report

    for name, value in (("--count", count), ("--max-turns", max_turns), ("--repeats", repeats)):
        check_integer(name, 1 if value is None else value, 1)
    options: dict[str, Any] = dict(engine)
    Options.from_keywords(options)
    shows_progress, seed = options.pop("progress", True), options.pop("seed", 0)
    params = replace(DEFAULT_PARAMS, seed=seed, **read_sampling_flags(sampling))
    _refuse_what_cannot_be_measured(params, options, config or (), url or ())
    plot_path = None if plot is None else plotting.check_plot_path(plot)
    drafting = {name: options.pop(name) for name in DRAFT_OPTIONS if name in options}

    clients = [Client(one, model, api_key or os.environ.get("SOONER_API_KEY")) for one in dict.fromkeys(url or ())]
    if clients:
        configurations = server_configurations({client.url: client.is_sooner for client in clients}, concurrency or ())
    else:
        configurations = choose_configurations(config or (), drafting, concurrency or ())
    widths = {configuration.concurrency for configuration in configurations}
    shares = count_shares(clients, len(widths), repeats)
    records = choose_records(workload, (count or max(DEFAULT_COUNT, *widths)) * shares, category or ())
    if len(records) // shares < max(widths):
        logger.warning(
            "with so few different prompts, fewer than %d requests are in flight; add prompts, or raise --count",
            max(widths),
        )
    is_chat, rivals, prospects = True, list[str](), None
    if not clients:  # Only now, since mistakes in the flags and the file need not wait for the model.
        is_chat, rivals, prospects = _inspect(model, Options.from_keywords(options), drafting, searches=not config)
        configurations = choose_configurations(config or (), drafting, concurrency or (), rivals)
    tasks = make_tasks(records, Framing(not raw and is_chat), params, max_turns)
    comparison: Comparison = (
        ServerComparison(clients, configurations, tasks, repeats)
        if clients
        else EngineComparison(model, options, configurations, tasks, repeats, found=rivals[1:])
    )

    try:
        _run(comparison, shows_progress)
    finally:
        if comparison.finished:
            results = summarise(configurations, comparison.finished)
            advice, suggestion = advise(results, options), prospects.suggest(results) if prospects else None
            if as_json:
                terminal.write(bench_report.as_json(model, workload, comparison, options, results, advice, suggestion))
            else:
                terminal.write(bench_report.as_text(comparison, results, advice, suggestion))
            if plot_path:
                from sooner.bench.plot import plot as draw

                draw(results, f"{os.path.basename(model.rstrip('/'))} on {os.path.basename(workload)}", plot_path)


def _refuse_what_cannot_be_measured(
    params: SamplingParams, options: Mapping[str, Any], configs: Sequence[str], urls: Sequence[str]
) -> None:
    if params.n > 1:
        raise OptionError("a benchmark takes one reply to each prompt; drop --n, and use --concurrency")
    if store := next((name for name in ("draft_store", "kv_store", "kv_store_gb") if name in options), None):
        raise OptionError(f"each repeat starts with empty caches; drop --{store.replace('_', '-')}")
    if urls and (configs or options):
        flag = next(iter(options), "config").replace("_", "-")
        raise OptionError(f"a server runs as it was started; drop --{flag}, or --url")


def _inspect(
    model: str, options: Options, drafting: Mapping[str, Any], *, searches: bool
) -> tuple[bool, list[str], "Prospects"]:
    """Whether the model chats, the rivals of the drafter that `auto` finds for it, and what else it could have."""
    interrupts.import_torch()
    from sooner.bench.prospects import Prospects
    from sooner.bench.rivals import find_rivals
    from sooner.loading.candidates import DrafterSearch
    from sooner.models.sources import inspect_model

    target = inspect_model(model, options.weights, options, options.tokenizer)
    rivals = find_rivals(target, options, drafting.get("draft", ())) if searches else []
    is_native = target.architecture is not None
    prospects = Prospects(model, is_native, DrafterSearch(target, options).partner if is_native else None)
    return target.tokenizer.has_chat_template or options.chat_template is not None, rivals, prospects


def _run(comparison: "Comparison", shows_progress: bool) -> None:
    with terminal.progress_bar(shows_progress) as bar:
        task = bar.add_task(
            f"Requests of each of {terminal.counted(len(comparison.configurations), 'configuration')}",
            total=comparison.requests,
        )
        comparison.run(lambda done: bar.update(task, completed=done))
