"""Builds an engine. Whatever can be checked is checked before gigabytes are fetched or read."""

import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sooner.backends.cpu import CpuBackend
from sooner.cache.pages import PAGE_TOKENS, PagePool
from sooner.cache.paging import Paging
from sooner.cache.states import StatePaging
from sooner.cache.windows import WindowPaging
from sooner.drafters.base import Drafter, DraftHost
from sooner.drafters.neural.learned_drafter import LearnedDrafter
from sooner.drafters.neural.neural_drafter import NeuralDrafter
from sooner.drafters.store import DraftStore
from sooner.drafters.suffix import preloading
from sooner.engine.engine import Engine
from sooner.engine.intake import Intake
from sooner.errors import OptionError, SoonerError, one_line
from sooner.loading import budget, kv_store
from sooner.loading.fallback import with_cpu_in_reserve
from sooner.loading.found_drafter import attach_found, load_found
from sooner.loading.inspection import Parts, inspect_parts
from sooner.loading.memory_plan import MemoryPlan
from sooner.loading.models import Loaded, explaining_memory, load_models
from sooner.loading.sharing import Sharing
from sooner.models.base import Model
from sooner.models.decoder import Decoder
from sooner.models.devices import choose_device, limit_pytorch
from sooner.models.sources import read_rules
from sooner.options import Options
from sooner.parallel import ranks, torchrun
from sooner.sampling.params import SamplingParams
from sooner.speculation.draft_choices import MTP, ModelChoice
from sooner.speculation.setup import make_model_drafter, make_speculator
from sooner.speculation.speculator import Speculator
from sooner.system import hardware
from sooner.verifiers import RejectionVerifier
from sooner.weights import room

logger = logging.getLogger("sooner")


@dataclass(frozen=True)
class Assembly:
    engine: Engine
    default_params: SamplingParams
    settings: str
    """One line on what was chosen."""
    store: DraftStore | None
    learned: Sequence[ModelChoice] = ()
    """The learned drafters that run, whether named or found."""
    is_batch_invariant: bool = False
    """Whether a token's logits are the same whatever else is in its step."""
    is_same_on_every_cpu: bool = False

    def close(self) -> None:
        try:
            if self.store:
                self.store.close()
        finally:
            self.engine.close()


def assemble(model: Any, options: Options, sharing: Sharing | None = None) -> Assembly:
    """On the other ranks of `torchrun` it never returns: they serve the first one's engine, and then exit."""
    if torchrun.is_follower(options.tensor_parallel):
        ranks.follow_torchrun()
        raise SystemExit
    limit_pytorch(options.threads)

    def start(own: Options, on_device: Callable[[torch.device], None]) -> Assembly:
        with ExitStack() as undo:
            assembly = _assemble(model, own, sharing or Sharing(), undo, on_device)
            undo.pop_all()
        return assembly

    # Replicas and engines that are compared must all run alike, and a loaded model stays where it is.
    if sharing or isinstance(model, torch.nn.Module):
        return start(options, lambda _: None)
    return with_cpu_in_reserve(start, options)


def _assemble(
    model: Any, options: Options, sharing: Sharing, undo: ExitStack, on_device: Callable[[torch.device], None]
) -> Assembly:
    parts = inspect_parts(model, options)
    target, tokenizer, verifier, choices = parts.target, parts.tokenizer, parts.verifier, parts.choices
    rules = read_rules(target)
    device = choose_device(options, [one.architecture for one in parts.sources if one.architecture])
    on_device(device)
    if options.tensor_parallel > 1:
        ranks.check(target, device, options.tensor_parallel)
    folder = kv_store.open_folder(target, device, options)
    threads = options.threads or ranks.default_threads(device, options.tensor_parallel)
    corpora = [(suffix, preloading.read(path, tokenizer)) for suffix, path in choices.corpora]
    store = DraftStore(options.draft_store, tokenizer.fingerprint) if options.draft_store is not None else None

    with explaining_memory(), ExitStack() as files:
        loaded = load_models(parts.sources, parts.learned, choices.mtp, device, threads, options, sharing, undo, files)
        core = _build_core(parts, loaded, options, sharing, threads, device)
        disk = kv_store.open_store(folder, loaded, core.paging, threads) if folder else None
        if disk:
            undo.callback(disk.close)

    if store:
        store.load(core.drafters)
    for suffix, texts in corpora if core.drafters else ():
        preloading.preload(suffix, texts)

    decoder, seed = loaded.models[0], secrets.randbits(64) if options.seed is None else options.seed
    intake = Intake(decoder, tokenizer, rules.eos_token_ids, loaded.sampler, core.pools.max_model_len, seed, rules)
    engine = Engine(
        decoder,
        intake,
        core.paging,
        core.speculator,
        verifier,
        max_batch=core.max_batch,
        chunk_size=core.chunk_size,
        disk=disk,
    )
    stored = f"KV store {folder.given} (up to {folder.limit / room.GB:g} GB); " if folder else ""
    settings = f"{target.title}: {loaded.runner}, {_describe_core(core, options, threads, stored)}"
    if store:
        store.save_periodically()
    return Assembly(
        engine,
        SamplingParams(**target.defaults.sampling),
        settings,
        store,
        core.learned,
        is_batch_invariant=bool(loaded.layout) and loaded.backend.batch_invariant,
        is_same_on_every_cpu=isinstance(loaded.backend, CpuBackend)
        and bool(loaded.layout and loaded.layout.is_same_on_every_cpu),
    )


class _Core(NamedTuple):
    """The drafters, and the memory that they share with the model."""

    drafters: list[Drafter]
    learned: list[ModelChoice]
    speculator: Speculator
    pools: budget.Pools
    paging: Paging
    max_batch: int
    chunk_size: int


def _build_core(
    parts: Parts, loaded: Loaded, options: Options, sharing: Sharing, threads: int, device: torch.device
) -> _Core:
    decoder, verifier, search, learned = loaded.models[0], parts.verifier, parts.choices.search, parts.learned
    budget.check_context(decoder.max_positions, options)
    drafters = _make_drafters(parts, loaded)
    speculator = make_speculator(decoder, drafters, verifier, options.draft_tokens, options.max_draft_tokens)
    memory = MemoryPlan(loaded, speculator.slots, options, sharing.engines, device)
    wanted = [layer for drafter in drafters for layer in drafter.feature_layers]
    features = decoder.share_features(wanted) if wanted and isinstance(decoder, Decoder) else None
    named = zip(speculator.ensemble.names, drafters, strict=True)
    pools = memory.size_pools(
        drafters, [name for name, one in named if one.page_bytes or isinstance(one, NeuralDrafter)]
    )
    found = search and load_found(search, parts.target, loaded, verifier, options, sharing, memory.make_room)
    pools = found.pools if found else pools
    paging = allocate(decoder, pools, memory.ahead, memory.most_guesses)
    has_spare_core = threads * ranks.neighbours(options.tensor_parallel) < hardware.physical_cores()
    host = DraftHost(
        decoder.vocab_size,
        paging.pool,
        has_spare_core=has_spare_core and verifier.keeps_text,
        threads=threads,
        shares_noise=verifier.keeps_text,
        max_batch=pools.batch(options) if decoder.state_bytes else options.max_batch,
        max_nodes=speculator.max_nodes,
        sampler=loaded.sampler,
        features=features,
        state_slots=pools.state_slots,
        takes_device_proposals=type(verifier) is RejectionVerifier,
    )
    _attach(drafters, host)
    if found and attach_found(found, host):
        drafters, learned = [*drafters, found.drafter], learned + found.learned
        speculator = make_speculator(decoder, drafters, verifier, options.draft_tokens, options.max_draft_tokens)
    return _Core(drafters, learned, speculator, pools, paging, host.max_batch, memory.chunk_size)


def _make_drafters(parts: Parts, loaded: Loaded) -> list[Drafter]:
    (decoder, *small), choices, verifier = loaded.models, parts.choices, parts.verifier
    drafters = choices.drafters + [make_model_drafter(*pair, verifier) for pair in zip(small, parts.small, strict=True)]
    drafters += [make_model_drafter(*pair, verifier) for pair in zip(loaded.networks, parts.learned, strict=True)]
    drafters += [make_model_drafter(loaded.mtp, choices.mtp, verifier)] if loaded.mtp and choices.mtp else []
    if drafters and not decoder.can_roll_back:
        logger.warning("%s cannot take back a wrong guess, so it decodes plainly, without drafters", parts.target.name)
        return []
    return drafters


def allocate(model: Model, pools: budget.Pools, ahead: int, most_guesses: int) -> Paging:
    """A step adds up to `ahead` tokens and guesses to a text."""
    model.allocate(pools.pages, pools.window_pages)
    if model.state_bytes:
        model.allocate_states(pools.state_slots)
        paging: Paging = StatePaging(PagePool(pools.pages), pools.state_slots)
    elif pools.window_pages:
        paging = WindowPaging(PagePool(pools.pages), PagePool(pools.window_pages), model.window, ahead)
    else:
        paging = Paging(PagePool(pools.pages))
    if pools.state_slots:
        paging.most_guesses = most_guesses
    return paging


def _describe_core(core: _Core, options: Options, threads: int, stored: str) -> str:
    pools, kv_type = core.pools, " in int8" * (options.kv_cache_dtype == "int8")
    states = f" and {pools.state_slots} states" * bool(pools.state_slots)
    return (
        f"{threads} thread{'s' * (threads > 1)}; context {pools.max_model_len:,}; "
        f"KV pool {pools.pages * PAGE_TOKENS:,} tokens{kv_type}{states} ({pools.bytes / room.GB:.2g} GB); "
        f"{stored}drafters: {', '.join(map(_describe, core.speculator.ensemble.names, core.drafters)) or 'none'}"
    )


def _describe(name: str, drafter: Drafter) -> str:
    if not isinstance(drafter, LearnedDrafter) or name == MTP:
        return name
    return f"{name} ({drafter.network.kind} on hidden states {list(drafter.hidden_states)}, {drafter.depth} deep)"


def _attach(drafters: Sequence[Drafter], host: DraftHost) -> None:
    for drafter in drafters:
        try:
            drafter.attach(host)
        except (MemoryError, SoonerError):
            raise
        except Exception as error:
            raise OptionError(f"drafter {drafter.name} failed to start ({one_line(error)}); correct it") from error
