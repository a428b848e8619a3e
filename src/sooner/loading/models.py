"""Reads the weights of the target and its draft models onto a back end."""

import logging
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import DownloadColumn, Progress

from sooner.backends.base import Backend
from sooner.errors import DeviceError
from sooner.finding.folder import weight_files
from sooner.layers.builder import Shard
from sooner.loading.sharing import Sharing
from sooner.models.base import Model
from sooner.models.decoder import Decoder
from sooner.models.devices import CPU, free_memory, make_backend
from sooner.models.footprint import chunk_bytes
from sooner.models.layout import DecoderLayout
from sooner.models.learned.assistant_network import AssistantNetwork
from sooner.models.learned.mtp_network import MtpNetwork
from sooner.models.learned.network import Network
from sooner.models.peft_module import apply_adapter, without_adapter
from sooner.models.sources import Source
from sooner.options import QUANTISED, Options
from sooner.parallel.ranks import Ranks, neighbours
from sooner.sampling.sampler import Sampler
from sooner.speculation.draft_choices import ModelChoice
from sooner.speculation.learned_setup import load_network, open_layout, open_mtp
from sooner.weights import room
from sooner.weights.opening import open_checkpoint

logger = logging.getLogger("sooner")

_USED: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()


class Loaded(NamedTuple):
    runner: str
    """How the first model runs, in words."""
    models: list[Model]
    networks: list[Network | AssistantNetwork]
    """Of the first model's learned drafters."""
    mtp: MtpNetwork | None
    sampler: Sampler
    free_memory: int
    """Beside the weights, on the rank that has the least."""
    backend: Backend
    layout: DecoderLayout | None
    """Of the whole first model, if it runs natively."""
    drafter_bytes: int
    """Of all other weights."""
    bare_page_bytes: int
    """Of the first model's pages, without the features that it keeps for drafters."""


def load_models(
    sources: Sequence[Source],
    learned: Sequence[ModelChoice],
    mtp: ModelChoice | None,
    device: torch.device,
    threads: int,
    options: Options,
    sharing: Sharing,
    undo: ExitStack,
    files: ExitStack,
) -> Loaded:
    """`undo` is told of the other ranks, so that they end if the engine does not come about.

    The checkpoints stay open as long as `files`.
    """
    with ExitStack() as stack:
        learned_layouts = [open_layout(choice, sources[0], files, options.progress) for choice in learned]
        folders = [source.folder and source.fetch_weights(options.progress) for source in sources]
        layouts = [
            source.lay_out(open_checkpoint(folder, source.architecture.gguf_model), files)
            if source.architecture and folder
            else None
            for source, folder in zip(sources, folders, strict=True)
        ]
        whole, count = layouts[0], options.tensor_parallel
        if whole:  # Only the target: a draft model that is cut short cannot change the text.
            whole.refuse_unused()
        mtp_layout = open_mtp(mtp, whole, sources[0].name)
        if whole and count > 1:
            layouts[0] = whole.for_rank(Shard(0, count))
        sizes = [
            layout.bytes if layout else _stored_bytes(folder) for layout, folder in zip(layouts, folders, strict=True)
        ]
        names = " with ".join(source.name for source in sources)
        needed = sum(sizes) + sum(one.bytes_on(device) for one in learned_layouts)
        needed += sum(layout.bytes_on(device) - layout.bytes for layout in layouts if layout)
        needed += chunk_bytes(device, options, whole.config.vocab_size) if whole else 0
        needed += sizes[0] * (neighbours(count) - 1) if device == CPU else 0
        available = free_memory(device) + sharing.bytes
        if mtp and mtp_layout and not mtp.model and not room.fits(needed + mtp_layout.bytes_on(device), available):
            mtp_layout = None  # Nobody asked for it.
        needed += mtp_layout.bytes_on(device) if mtp_layout else 0
        savings = partial(_savings, layouts[0], neighbours(count) if device == CPU else 1)
        left = sharing.allotment.left_beside(names, needed, savings) if sharing.allotment else None
        room.check_weights_fit(names, needed, available, savings)
        if whole and whole.architecture.is_quantised and sources[0].weights in QUANTISED:
            logger.warning("weights=%s leaves %s as it is stored: %s", options.weights, sources[0].name, whole.formats)

        ranks = undo.enter_context(closing(Ranks(sources[0], whole, device, options))) if whole and count > 1 else None
        with progress_bar(options.progress and device != CPU) as bar:
            bar.add_task("Checking the GPU's kernels; the first start compiles them", total=None)
            backend = make_backend(device, options, threads, next(filter(None, layouts), None))
        bar = stack.enter_context(progress_bar(options.progress))
        task = bar.add_task(f"Loading {escape(Path(sources[0].name).name)}", total=sum(sizes))
        loaded: list[tuple[Model, str, str]] = []
        for source, folder, layout, size in zip(sources, folders, layouts, sizes, strict=True):
            backend.loaded = sharing.matrices_with(source.adapter)
            if layout:
                load = ranks.load if ranks and not loaded else Decoder
                decoder = load(layout, backend, lambda size: bar.advance(task, size))
                loaded.append((decoder, layout.formats, backend.description))
            else:
                loaded.append(_adapt(source, folder, str(device), sharing, is_draft=bool(loaded)))
                bar.advance(task, size)
        target, formats, runner = loaded[0]
        page_bytes = target.page_bytes
        networks, head, backend.loaded = [], None, sharing.matrices_with(sources[0].adapter)
        if isinstance(target, Decoder) and whole:
            networks = [load_network(one, target, whole, backend) for one in learned_layouts]
            head = MtpNetwork(mtp_layout, target, backend) if mtp_layout else None
    if not (layouts[0] and backend.batch_invariant) and _is_first_use(sources[0].given):
        logger.warning("on %s, rounding can vary with the batch and the drafts, and with it the text", runner)
    memory = f" ({(whole.bytes if whole else sizes[0]) / room.GB:.3g} GB)" * bool(sizes[0])
    runner = f"{formats}{memory} on {runner}" + f", {count} ranks" * (count > 1)
    sampler = _device_sampler(backend.guesses, threads) if layouts[0] and backend.guesses is not None else None
    free = ranks.least_free_memory() if ranks else free_memory(device)
    if left is not None:  # What is free just now depends on how far the other replicas have loaded.
        free = left // neighbours(count)
    models = [model for model, _, _ in loaded]
    drafter_bytes = sum(sizes[1:]) + sum(one.bytes for one in (*learned_layouts, mtp_layout) if one)
    sampler = sampler or Sampler(threads)
    return Loaded(runner, models, networks, head, sampler, free, backend, whole, drafter_bytes, page_bytes)


def _savings(layout: DecoderLayout | None, ranks: int) -> dict[str, float]:
    return {name: saved * ranks for name, saved in layout.savings().items()} if layout else {}


def _device_sampler(guesses: torch.Tensor, threads: int) -> Sampler:
    from sooner.sampling.device import DeviceSampler

    return DeviceSampler(guesses, threads)


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise DeviceError("memory ran out while loading; free some, lower kv_cache_gb or use smaller weights") from None


def _adapt(
    source: Source, folder: Path | None, device: str, sharing: Sharing, *, is_draft: bool
) -> tuple[Model, str, str]:
    from sooner.models.adapter import TransformersModel
    from sooner.models.pretrained import load_pretrained

    adapter = source.adapter
    key = (folder, source.weights, device, adapter and adapter.folder)
    if folder and key not in sharing.modules:
        with without_adapter(folder) as base:
            module = load_pretrained(base, source.weights, device, is_draft=is_draft)
        sharing.modules[key] = apply_adapter(module, adapter) if adapter else module
    module = sharing.modules.get(key, source.given)
    return TransformersModel(module), str(module.dtype).removeprefix("torch."), f"transformers ({module.device})"


def _is_first_use(given: object) -> bool:
    """The compat functions make an engine around the same loaded model for every call."""
    if not isinstance(given, torch.nn.Module):
        return True
    is_new = given not in _USED
    _USED.add(given)
    return is_new


def _stored_bytes(folder: Path | None) -> int:
    return sum(path.stat().st_size for path in weight_files(folder) if path.exists()) if folder else 0


def progress_bar(is_wanted: bool) -> Progress:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn())
    return Progress(*columns, console=console, transient=True, disable=not (is_wanted and console.is_terminal))
