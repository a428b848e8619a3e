"""Random models on the device: bare, or in an engine."""

import gc
import random
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from typing import Any
from unittest import mock

import torch

from gpu_report import IS_REHEARSAL
from gpu_report.random_models import RandomCheckpoint, model_folder
from gpu_report.shapes import Config
from sooner import SamplingParams
from sooner.backends.base import Backend, Segment
from sooner.backends.gpu.backend import TritonBackend
from sooner.cache.paging import StateUse
from sooner.engine.engine import Engine
from sooner.engine.request import Request
from sooner.loading import assembly, models
from sooner.loading.sharing import Sharing
from sooner.models.architecture import Architecture
from sooner.models.layout import DecoderLayout
from sooner.options import Options
from sooner.text.tokenizer import Tokenizer

DEVICE = torch.device("cpu") if IS_REHEARSAL else torch.device("cuda", 0)
_WEIGHTS_SHARE, _WORKING_BYTES = 0.8, 4e9
_LAYERS_OF_A_PATTERN = 4

_loaded: dict[str, Sharing] = {}


@cache
def gpu() -> TritonBackend:
    return TritonBackend(DEVICE)


def lay_out(config: Config, weights: str = "auto") -> DecoderLayout:
    folder = model_folder(config)
    return DecoderLayout(Architecture.from_folder(folder), RandomCheckpoint(folder), weights)


def with_layers(config: Config, most: int) -> Config:
    return config | {"num_hidden_layers": min(config["num_hidden_layers"], most)}


def fitted(config: Config, weights: str = "auto") -> Config:
    """With as many of its layers as the card holds."""
    if IS_REHEARSAL or config["num_hidden_layers"] <= _LAYERS_OF_A_PATTERN:
        return config
    room = _WEIGHTS_SHARE * torch.cuda.get_device_properties(DEVICE).total_memory - _WORKING_BYTES
    one, two = (lay_out(with_layers(config, count * _LAYERS_OF_A_PATTERN), weights).bytes for count in (1, 2))
    return with_layers(config, _LAYERS_OF_A_PATTERN * max(1 + int((room - one) // (two - one)), 1))


def unload() -> None:
    _loaded.clear()
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def engine_of(config: Config, backend: Backend | None = None, **options: Any) -> Iterator[Engine]:
    """The weights stay loaded for the next one. It skips the start-up check, which is a case of its own."""
    if (key := f"{config} {options.get('weights', 'auto')}") not in _loaded:
        unload()
        _loaded[key] = Sharing()
    backend = backend or TritonBackend(DEVICE)
    with (
        mock.patch.object(models, "open_checkpoint", RandomCheckpoint),
        mock.patch.object(models, "make_backend", return_value=backend),
        mock.patch.object(assembly, "choose_device", return_value=backend.device),
    ):
        fixed = {"backend": "triton", "tokenizer": Tokenizer.blank(), "progress": False, "draft": "none"}
        built = assembly.assemble(model_folder(config), Options(**fixed | options), _loaded[key])
    with closing(built):
        yield built.engine


def load_engine(config: Config, options: dict[str, Any], backend: Backend) -> None:
    """For its kernels, of which more layers have no others."""
    with engine_of(with_layers(config, _LAYERS_OF_A_PATTERN), backend, **options):
        pass


def random_tokens(config: Config, count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(config["vocab_size"]), k=count)


def submit(engine: Engine, prompts: Sequence[list[int]], params: Sequence[SamplingParams]) -> list[Request]:
    requests = [engine.prepare(prompt, one) for prompt, one in zip(prompts, params, strict=True)]
    for request in requests:
        engine.add(request)
    return requests


def finish(engine: Engine, requests: Sequence[Request]) -> list[Any]:
    """Their replies. The engine would go on without a drafter that fails, and a report must not."""
    while not engine.is_idle:
        engine.step()
    if errors := [request.reply.error for request in requests if request.reply.error]:
        raise RuntimeError(errors[0])
    if engine.speculator.ensemble.faults:
        raise RuntimeError("a drafter failed; see the log")
    return [request.reply for request in requests]


def text_segment(pages: Sequence[int], start: int, tokens: Sequence[int], slot: int = 0, outputs: int = 1) -> Segment:
    return Segment.chain(pages, start, tokens, outputs)._replace(state=StateUse(slot, len(tokens)))


def tree_segment(pages: Sequence[int], start: int, tokens: Sequence[int], slot: int = 0) -> Segment:
    """A token of text, and guesses with both long branches and siblings."""
    generator = random.Random(0)
    parents = [-1, *(generator.randrange(max(node - 3, 0), node) for node in range(1, len(tokens)))]
    return Segment(pages, start, tokens, parents, len(tokens), state=StateUse(slot, 1))
