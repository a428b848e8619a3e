"""`sooner run`: one prompt, a chat, or a batch."""

import itertools
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Annotated

import typer

from sooner.cli import interrupts, terminal
from sooner.cli.answers import AnswerPrinter
from sooner.cli.chat import GREETING, chat
from sooner.cli.flags import EngineFlags, SamplingFlags, read_sampling_flags
from sooner.cli.model import open_model
from sooner.data import read_records
from sooner.data.framing import Framing
from sooner.data.lines import STANDARD_INPUT, read_text
from sooner.data.template import Template
from sooner.errors import OptionError, SoonerError
from sooner.sampling.params import SamplingParams
from sooner.system.imports import require


def run(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, a GGUF file, or a Hub or Ollama name.")],
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="Without it: a chat, or what is piped in.")
    ] = None,
    *,
    input_file: Annotated[
        str | None,
        typer.Option("--input", metavar="FILE", help="Answer every entry of a JSON, CSV, TSV or text file."),
    ] = None,
    output: Annotated[
        str | None, typer.Option(metavar="FILE", help="Keep --input's results in this JSON Lines file, and resume it.")
    ] = None,
    template: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Make each prompt from --input's columns: 'Extract: {review}'.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    thinking: Annotated[
        bool | None,
        typer.Option(
            "--thinking/--no-thinking",
            help="Switch a model's reasoning on or off.",
            show_default=False,
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per reply.")] = False,
    show_guesses: Annotated[bool, typer.Option("--show-guesses", help="Colour guessed tokens by drafter.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="No settings, progress, reasoning or speed.")] = False,
    prediction_file: Annotated[str | None, typer.Option(metavar="FILE", help="Read --prediction from a file.")] = None,
    sampling: SamplingFlags,
    engine: EngineFlags,
) -> None:
    """Answer a prompt, chat, or run a file of prompts.

    Answers go to stdout, and everything else to stderr. Sampling flags that are left out take the model's defaults.
    """
    _refuse_both("PROMPT", prompt is not None, "--input", input_file is not None)
    _refuse_both("--raw", raw, "--system", system is not None)
    switch = "--thinking" if thinking else "--no-thinking"
    _refuse_both("--raw", raw, switch, thinking is not None)
    _refuse_both("--prediction", "prediction" in sampling, "--prediction-file", prediction_file is not None)
    if output is not None and input_file is None:
        raise OptionError("--output holds the results of a batch; give --input FILE, or redirect the answer with >")
    if template is not None and input_file is None:
        raise OptionError("--template is filled from a file's columns; give --input FILE")
    if input_file is not None:
        require("pydantic", "--input", SoonerError)
    overrides = read_sampling_flags(sampling)
    if prediction_file is not None:
        overrides["prediction"] = read_text(prediction_file)
    if "seed" in engine and input_file is None:  # In a batch, one seed for all would give equal prompts equal answers.
        overrides["seed"] = engine["seed"]
    SamplingParams(**overrides)  # Checked before the model loads.

    if input_file is None and prompt is None and not sys.stdin.isatty():
        prompt = read_text(STANDARD_INPUT).removesuffix("\n")
    if input_file is None and prompt is None and overrides.get("n", 1) > 1:
        raise OptionError("a chat goes on from one reply; drop --n, or give a PROMPT")
    if prompt == "":
        raise OptionError("the prompt is empty; give one after the model's name, pipe one in, or use --input FILE")

    with ExitStack() as stack:
        batch = None
        if input_file is not None:
            filling = None if template is None else Template(template)
            records = read_records(input_file, filling)
            records = itertools.chain([next(records)], records)  # A missing file need not wait for torch.
            interrupts.import_torch()
            from sooner.cli.asking import Asking
            from sooner.cli.batch import Batch

            batch = stack.enter_context(closing(Batch(input_file, records, output, filling, as_json=as_json)))
        llm = stack.enter_context(open_model(model, engine, quiet=quiet))
        if (system is not None or thinking is not None) and not llm.tokenizer.has_chat_template:
            flag = switch if system is None else "--system"
            raise OptionError(f"{model} has no chat template; drop {flag}, or use its instruction-tuned version")
        params = replace(llm.default_params, **overrides)
        framing = Framing(is_chat=llm.tokenizer.has_chat_template and not raw, system=system)
        printer = AnswerPrinter(as_json=as_json, quiet=quiet, show_guesses=show_guesses)
        if batch is not None:
            asking = Asking(model, engine, params, framing, thinking)
            if not batch.run(llm, asking, quiet=quiet, progress=engine.get("progress", not quiet)):
                raise typer.Exit(1)
        elif prompt is not None:
            for one in params.split():
                printer.show(llm.stream(framing.frame(prompt), one, enable_thinking=thinking), one)
        else:
            if not quiet:
                terminal.note(GREETING)
            chat(llm, params, framing, printer, thinking)


def _refuse_both(first: str, has_first: bool, second: str, has_second: bool) -> None:
    if has_first and has_second:
        raise OptionError(f"{first} and {second} exclude each other; give one of them")
