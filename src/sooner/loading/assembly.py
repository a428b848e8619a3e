"""Builds an engine. Whatever can be checked is checked before gigabytes are fetched or read."""

import logging
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import DownloadColumn, Progress

from sooner import hardware
from sooner.backends.base import Backend
from sooner.backends.cpu import CpuBackend
from sooner.backends.reference import ReferenceBackend
from sooner.cache.pages import PAGE_TOKENS, PagePool
from sooner.drafters.base import Drafter, DraftHost
from sooner.drafters.draft_model import DraftModel
from sooner.drafters.store import DraftStore
from sooner.engine.engine import Engine, Limits
from sooner.engine.speculator import Speculator
from sooner.errors import ModelError, OptionError, SoonerError, one_line
from sooner.loading import budget, corpus
from sooner.loading.draft_choices import read_draft_option
from sooner.models.checkpoint import Checkpoint
from sooner.models.config import DecoderConfig, GenerationDefaults
from sooner.models.decoder import Decoder
from sooner.models.folder import find_model, model_name
from sooner.models.layout import DecoderLayout
from sooner.options import Options
from sooner.sampling.sampler import Sampler
from sooner.text.tokenizer import Tokenizer
from sooner.verifiers.match import MatchVerifier

logger = logging.getLogger("sooner")


@dataclass(frozen=True)
class Assembly:
    engine: Engine
    sampling_defaults: dict[str, Any]
    settings: str
    """One line on what was chosen."""
    store: DraftStore | None

    def close(self) -> None:
        try:
            if self.store:
                self.store.save()
        finally:
            self.engine.speculator.close()


@dataclass(frozen=True)
class _Source:
    """A model whose small files have been read."""

    name: str | os.PathLike[str]
    weights: str
    folder: Path
    config: DecoderConfig
    tokenizer: Tokenizer


def assemble(model: str | os.PathLike[str], options: Options) -> Assembly:
    choices = read_draft_option(options.draft)
    cores = hardware.physical_cores()
    threads = options.threads or cores
    backend = _choose_backend(options, threads)
    target = _inspect(model, options.weights, options)
    budget.check_context(target.config.max_positions, options)
    defaults, tokenizer = GenerationDefaults.from_folder(target.folder), target.tokenizer
    drafts = [_inspect(name, weights, options) for name, weights in choices.models]
    for draft in drafts:
        if mismatch := tokenizer.explain_mismatch(draft.tokenizer):
            raise ModelError(
                f"{model_name(draft.folder)} has another tokenizer than {model_name(target.folder)} ({mismatch}); "
                "draft with a smaller model of the same family, or with none"
            )
    corpora = [(suffix, corpus.read(path, tokenizer)) for suffix, path in choices.corpora]
    store = DraftStore(options.draft_store, tokenizer.fingerprint) if options.draft_store is not None else None

    sampler = Sampler(threads)
    with _explaining_memory():
        dtype, (decoder, *draft_decoders) = _load_weights([target, *drafts], backend, options)
        drafters = choices.drafters + [
            DraftModel(draft_decoder, sampler, Path(model_name(draft.folder)).resolve().name)
            for draft, draft_decoder in zip(drafts, draft_decoders, strict=True)
        ]
        page_bytes = decoder.page_bytes + sum(drafter.page_bytes for drafter in drafters)
        pages, max_model_len = budget.size_pool(page_bytes, decoder.max_positions, hardware.available_memory(), options)
        pool = PagePool(pages)
        decoder.allocate(pages)
        _attach(drafters, DraftHost(decoder.vocab_size, pool, has_spare_core=threads < cores, threads=threads))

    if store:
        store.load(drafters)
    for suffix, texts in corpora:
        corpus.preload(suffix, texts)

    speculator = Speculator(
        drafters, decoder.vocab_size, draft_tokens=options.draft_tokens, max_draft_tokens=options.max_draft_tokens
    )
    eos_token_ids = defaults.eos_token_ids | {token for token in [tokenizer.eos_token_id] if token is not None}
    limits = Limits(max_model_len, options.max_batch, options.chunk_size)
    seed = secrets.randbits(64) if options.seed is None else options.seed
    engine = Engine(decoder, tokenizer, eos_token_ids, pool, speculator, MatchVerifier(sampler), limits, seed)
    settings = (
        f"{model_name(target.folder)}: {str(dtype).removeprefix('torch.')} on {backend.description}, "
        f"{threads} thread{'s' * (threads > 1)}; context {max_model_len:,}; "
        f"KV pool {pages * PAGE_TOKENS:,} tokens ({pages * page_bytes / budget.GB:.2g} GB); "
        f"drafters: {', '.join(speculator.hybrid.names) or 'none'}"
    )
    return Assembly(engine, defaults.sampling, settings, store)


def _choose_backend(options: Options, threads: int) -> Backend:
    device = "cpu" if options.device == "auto" else options.device
    if device == "cpu" and options.backend != "reference":
        return CpuBackend(threads)
    if options.backend != "reference":
        raise OptionError(f"device {device!r} has no native back end; use device=cpu, or backend=reference")
    try:
        torch.empty(1, device=device)
    except Exception as error:
        raise OptionError(f"device {device!r} is not available ({one_line(error)[:80]}); use device=cpu") from None
    logger.warning("the reference back end is slow, and its rounding, so its text, can vary with the batch and drafts")
    return ReferenceBackend(device)


def _inspect(name: str | os.PathLike[str], weights: str, options: Options) -> _Source:
    if not isinstance(name, str | os.PathLike):
        raise OptionError(f"the model must be a Hub name or a folder, not a {type(name).__name__}")
    folder = find_model(name, weights=False, progress=options.progress)
    return _Source(name, weights, folder, DecoderConfig.from_folder(folder), Tokenizer.from_folder(folder))


def _load_weights(sources: Sequence[_Source], backend: Backend, options: Options) -> tuple[torch.dtype, list[Decoder]]:
    """The first model's weight format, and all the models."""
    with ExitStack() as stack:
        layouts = []
        for source in sources:
            checkpoint = stack.enter_context(Checkpoint(find_model(source.name, progress=options.progress)))
            layouts.append(DecoderLayout(source.config, checkpoint, source.weights))
        names = " with ".join(model_name(source.folder) for source in sources)
        total = sum(layout.bytes for layout in layouts)
        budget.check_weights_fit(names, total, hardware.available_memory(), options)

        console = Console(stderr=True)
        is_shown = options.progress and console.is_terminal
        columns = (*Progress.get_default_columns(), DownloadColumn())
        bar = stack.enter_context(Progress(*columns, console=console, transient=True, disable=not is_shown))
        task = bar.add_task(f"Loading {escape(Path(model_name(sources[0].folder)).name)}", total=total)
        return layouts[0].dtype, [Decoder(layout, backend, lambda size: bar.advance(task, size)) for layout in layouts]


def _attach(drafters: Sequence[Drafter], host: DraftHost) -> None:
    for drafter in drafters:
        try:
            drafter.attach(host)
        except (MemoryError, SoonerError):
            raise
        except Exception as error:
            raise OptionError(f"drafter {drafter.name} failed to start ({one_line(error)}); correct it") from error


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ModelError("memory ran out while loading; free some, lower kv_cache_gb or use weights=int8") from None
