"""The `sooner` command: its subcommands, and how each way of ending is reported."""

import functools
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NoReturn

import typer

from sooner.cli import interrupts, terminal, vllm_flags
from sooner.cli.bench import bench
from sooner.cli.check import check
from sooner.cli.flags import expand_flag_groups
from sooner.cli.list_models import list_models
from sooner.cli.replay import replay
from sooner.cli.run import run
from sooner.cli.serve import serve
from sooner.cli.train import train
from sooner.errors import OptionError, SoonerError
from sooner.parallel import torchrun

FAILED, MISUSED = 1, 2
_UsageError: Any = typer.BadParameter.__base__
"""A machine without pydantic has an older Typer, which exports no base of its errors."""


def _on_first_rank(command: Callable[..., None]) -> Callable[..., None]:
    """torchrun starts the command on every rank. The others must not read its input or take its port."""

    @functools.wraps(command)
    def run_or_follow(**values: Any) -> None:
        if command is train or not torchrun.is_follower(values.get("engine", {}).get("tensor_parallel", 1)):
            return command(**values)
        interrupts.import_torch()
        from sooner.parallel.ranks import follow_torchrun

        return follow_torchrun()

    return run_or_follow


app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
for command in (run, serve, bench, check, replay, train):
    app.command()(expand_flag_groups(_on_first_rank(command)))
app.command("list")(list_models)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        terminal.write(f"sooner {version('sooner')}\n")
        raise typer.Exit


@app.callback()
def _sooner(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Speculative decoding for Hugging Face language models: the same text, sooner."""


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what the locale cannot spell.
    for number in interrupts.stopping():
        signal.signal(number, interrupts.exit_at_once)  # Outside a command there is nothing to save.
    status = execute(sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Python would try again at exit, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)


def execute(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit status."""
    try:
        with interrupts.handled_by(interrupts.unwind), terminal.showing_warnings():
            # Typer's own `main` would print errors as boxes, and hide why the command stopped.
            group = typer.main.get_command(app)
            if arguments and arguments[0] == "serve":
                arguments = ["serve", *vllm_flags.translate(arguments[1:])]
            with group.make_context("sooner", list(arguments) or ["--help"]) as context:
                group.invoke(context)
    except typer.Exit as end:
        return end.exit_code
    except _UsageError as error:
        path = usage.command_path if (usage := getattr(error, "ctx", None)) else "sooner"
        terminal.report_error(f"{error.format_message().rstrip('.')}; see `{path} --help`")
        return MISUSED
    except SoonerError as error:
        terminal.report_error(error)
        return MISUSED if isinstance(error, OptionError) else FAILED
    except ModuleNotFoundError as error:
        package = (error.name or "sooner").partition(".")[0]
        if package == "sooner":
            raise
        terminal.report_error(f"this command needs {package}; install it with: pip install {package}")
        return FAILED
    except MemoryError:
        terminal.report_error("memory ran out; free some, lower --kv-cache-gb or --max-batch, or use --weights int8")
        return FAILED
    except KeyboardInterrupt:
        return interrupts.exit_status(signal.SIGINT)
    except interrupts.Terminated as termination:
        return interrupts.exit_status(termination.number)
    except BrokenPipeError:
        return interrupts.exit_status(signal.SIGPIPE)
    return 0
