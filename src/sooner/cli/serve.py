"""`sooner serve`: the server."""

import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sooner.checks import check_choice, check_integer
from sooner.cli import interrupts, terminal
from sooner.cli.flags import EngineFlags, option, parse_json
from sooner.cli.model import open_engine
from sooner.cli.speculative_config import apply_speculative_config
from sooner.errors import OptionError, SoonerError
from sooner.options import Options
from sooner.sampling.params import SamplingParams
from sooner.server.listening import Listener
from sooner.server.recorder import Record, Recorder
from sooner.server.replicas.fleet import Fleet
from sooner.server.settings import ANY_MODEL, SERVING_CHUNK_SIZE, ServerSettings
from sooner.server.stopping import closes_in_time
from sooner.system.imports import require, without_collecting
from sooner.system.signals import postponed
from sooner.text.formats.chat_format import REASONING_PARSERS, TOOL_PARSERS

if TYPE_CHECKING:
    from starlette.types import ASGIApp

logger = logging.getLogger("sooner")

KEY_VARIABLES = ("SOONER_API_KEY", "VLLM_API_KEY")


def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, a GGUF file, or a Hub or Ollama name.")],
    *,
    host: Annotated[str, option("ADDRESS", "0.0.0.0 opens it to other machines.")] = "127.0.0.1",
    port: Annotated[int, option("N", "0 takes a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None, option("KEY", f"Require a key. Repeatable; or set {KEY_VARIABLES[0]}.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None, option("NAME", "Its name in the API; '*' takes any. Repeatable.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, option("ORIGIN", "Let this site's pages call it (CORS). Repeatable.")
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None, option("NAME", "Answer to this name too, as behind a proxy. Repeatable.")
    ] = None,
    record: Annotated[str | None, option("FILE", "Append prompts and answers to a JSON Lines file.")] = None,
    max_queue: Annotated[
        int, option("N", "Replies that may wait beyond the batch, for each key.")
    ] = ServerSettings.max_queue,
    response_store_mb: Annotated[
        int | None, option("N", "Memory for the responses that previous_response_id names.")
    ] = ServerSettings.response_store_mb,
    drain_seconds: Annotated[int, option("N", "How long requests may go on after SIGTERM.")] = 30,
    tool_call_parser: Annotated[
        str, option("FORMAT", "Of tool calls, by vLLM's name; auto reads the template.")
    ] = "auto",
    reasoning_parser: Annotated[str, option("FORMAT", "The same for reasoning; none leaves it in the text.")] = "auto",
    default_chat_template_kwargs: Annotated[str, option("JSON", "Variables for the chat template.")] = "{}",
    generation_config: Annotated[
        str, option("SOURCE", "auto takes the model's sampling defaults; none does not.")
    ] = "auto",
    override_generation_config: Annotated[str, option("JSON", "Sampling defaults of your own.")] = "{}",
    speculative_config: Annotated[str | None, option("JSON", "vLLM's way of naming a drafter.")] = None,
    ssl_certfile: Annotated[str | None, option("FILE", "Serve HTTPS with this certificate.")] = None,
    ssl_keyfile: Annotated[str | None, option("FILE", "Its private key.")] = None,
    replicas: Annotated[int | None, option("N", "Run N copies behind this address.")] = None,
    ray_address: Annotated[
        str | None, option("HOST:PORT", "Run them on this Ray cluster, or auto. Needs the ray extra.")
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="No line for each request.")] = False,
    engine: EngineFlags,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs, with a playground at /.

    The common flags of `vllm serve` work too, or name their replacements.
    """
    require("fastapi httptools prometheus_client pydantic uvicorn", "the server", SoonerError)
    check_choice("--tool-call-parser", tool_call_parser, TOOL_PARSERS)
    check_choice("--reasoning-parser", reasoning_parser, REASONING_PARSERS)
    check_choice("--generation-config", generation_config, ("auto", "none", "vllm"))
    check_integer("--drain-seconds", drain_seconds, 0)
    check_integer("--port", port, 0, 65535)
    names, unpinned = served_model_name or [], re.sub("@[^:]*", "", model)
    settings = ServerSettings(
        model_names=names if set(names) - {ANY_MODEL} else [*dict.fromkeys([model, unpinned]), *names],
        api_keys=_read_keys(api_key),
        allowed_origins=allowed_origins or (),
        max_queue=check_integer("--max-queue", max_queue, 0),
        response_store_mb=check_integer("--response-store-mb", response_store_mb, 0),
        tool_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
        template_kwargs=parse_json("default_chat_template_kwargs", default_chat_template_kwargs),
        sampling_defaults=_read_defaults(override_generation_config),
    )
    if generation_config != "auto":
        engine["ignore_settings"] = ["all"]
    if speculative_config is not None:
        apply_speculative_config(parse_json("speculative_config", speculative_config), engine, model)
    if ray_address is not None and replicas is None:
        raise OptionError("--ray-address needs --replicas; say how many to run")
    fleet = None if replicas is None else Fleet(model, Options(**engine), replicas, ray_address)
    logging.getLogger("sooner.requests").setLevel(logging.WARNING if quiet else logging.INFO)

    with ExitStack() as stack:
        listener = Listener(host, port, ssl_certfile, ssl_keyfile, allowed_hosts or ())
        stack.enter_context(listener.socket)
        write = None if record is None else stack.enter_context(closing(Recorder(record))).write
        if fleet:
            if fleet.counts_local_gpus:
                interrupts.import_torch()
            terminal.note(f"Starting {terminal.counted(fleet.count, 'replica')}")
            app = stack.enter_context(fleet.serving(settings, write, listener.url))
        else:
            app = stack.enter_context(_serving_alone(model, engine, settings, write))
        if not settings.api_keys and not listener.is_loopback:
            logger.warning("anyone who can reach %s can use this server; consider --api-key", listener.url)
        with suppress(interrupts.Terminated):  # That is how a server is meant to end.
            listener.serve(app, drain_seconds, lambda: terminal.note(f"Serving on {listener.url}"))


@contextmanager
def _serving_alone(
    model: str, engine: EngineFlags, settings: ServerSettings, record: Record | None
) -> Iterator["ASGIApp"]:
    if not _has_gpu(engine):
        engine.setdefault("chunk_size", SERVING_CHUNK_SIZE)
    with open_engine(model, engine) as assembly:
        with without_collecting():
            from sooner.server.app import Service
        service = Service(assembly.engine, assembly.default_params, settings, record)
        try:
            yield service.app
        finally:
            with postponed():
                if not closes_in_time(service.close):
                    assembly.close()
                    os._exit(
                        interrupts.exit_status(signal.SIGINT) if isinstance(sys.exception(), KeyboardInterrupt) else 0
                    )


def _has_gpu(engine: EngineFlags) -> bool:
    interrupts.import_torch()
    import torch

    return torch.cuda.is_available() and Options(**engine).may_use_gpu


def _read_keys(given: list[str] | None) -> list[str]:
    listed = next((os.environ[name] for name in KEY_VARIABLES if name in os.environ), None)
    keys = [key.strip() for key in given or ([] if listed is None else listed.split(","))]
    if not all(keys):  # Most likely a variable that was not set, which must not leave the server open.
        raise OptionError(f"an API key is empty; give one, or drop --api-key and unset {' and '.join(KEY_VARIABLES)}")
    return keys


def _read_defaults(text: str) -> dict[str, Any]:
    defaults = parse_json("override_generation_config", text)
    if "max_new_tokens" in defaults:
        defaults["max_tokens"] = defaults.pop("max_new_tokens")
    SamplingParams(**defaults)
    return defaults
