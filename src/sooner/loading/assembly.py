"""Builds an engine. Whatever can be checked is checked before gigabytes are fetched or read."""

import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from sooner.backends.cpu import CpuBackend
from sooner.backends.variants import choose_variant
from sooner.cache.pages import PAGE_TOKENS, PagePool
from sooner.cache.paging import Paging
from sooner.cache.states import StatePaging
from sooner.cache.windows import WindowPaging, window_span
from sooner.drafters.base import Drafter, DraftHost
from sooner.drafters.neural.learned_drafter import LearnedDrafter
from sooner.drafters.store import DraftStore
from sooner.drafters.suffix import preloading
from sooner.engine.engine import Engine
from sooner.engine.intake import Intake
from sooner.errors import OptionError, SoonerError, one_line
from sooner.loading import budget, kv_store
from sooner.loading.fallback import with_cpu_in_reserve
from sooner.loading.found_drafter import attach_found, load_found
from sooner.loading.models import explaining_memory, load_models
from sooner.loading.sharing import Sharing
from sooner.models.base import Model
from sooner.models.decoder import Decoder
from sooner.models.devices import CPU, choose_device, limit_pytorch
from sooner.models.footprint import chunk_bytes
from sooner.models.sources import check_tokenizers, inspect_model, read_rules
from sooner.options import ALL_SETTINGS, CPU_CHUNK_SIZE, GPU_CHUNK_SIZE, Options
from sooner.parallel import ranks, torchrun
from sooner.sampling.params import SamplingParams
from sooner.speculation.draft_choices import MTP, ModelChoice, read_draft_option
from sooner.speculation.learned_setup import is_learned
from sooner.speculation.setup import check_shape, make_model_drafter, make_speculator, read_verifier_option
from sooner.system import hardware
from sooner.text.chat_template import read_template_option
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
    verifier = read_verifier_option(options.verifier)
    choices = read_draft_option(options.draft, takes_samples=verifier.takes_samples)
    choose_variant()  # A wrong SOONER_KERNELS need not wait for a download.
    template = None if options.chat_template is None else read_template_option(options.chat_template)
    learned = [choice for choice in choices.models if is_learned(choice, options.progress)]
    target = inspect_model(model, options.weights, options, options.tokenizer)
    if options.kv_cache_dtype == "int8" and target.architecture is None:
        raise OptionError(f"kv_cache_dtype=int8 needs the native decoder, which does not run {target.name}; drop it")
    tokenizer = target.tokenizer if template is None else target.tokenizer.with_template(template)
    rules = read_rules(target)
    if target.architecture:
        budget.check_context(target.architecture.config.max_positions, options)
    # Without a tokenizer for the target, there is none to compare a draft model's with.
    fallback = None if tokenizer.vocab_size else tokenizer
    small = [choice for choice in choices.models if choice not in learned]
    draft_options = replace(options, ignore_settings=ALL_SETTINGS, lora="none")  # Only the target shapes the text.
    drafts = [inspect_model(choice.model, choice.weights, draft_options, fallback) for choice in small]
    for draft in drafts:
        check_tokenizers(target, draft)
    for choice in filter(None, [*choices.models, choices.mtp]):
        check_shape(choice, verifier)
    device = choose_device(options, [one.architecture for one in (target, *drafts) if one.architecture])
    on_device(device)
    if options.tensor_parallel > 1:
        ranks.check(target, device, options.tensor_parallel)
    folder = kv_store.open_folder(target, device, options)
    threads = options.threads or ranks.default_threads(device, options.tensor_parallel)
    has_spare_core = threads * ranks.neighbours(options.tensor_parallel) < hardware.physical_cores()
    corpora = [(suffix, preloading.read(path, tokenizer)) for suffix, path in choices.corpora]
    store = DraftStore(options.draft_store, tokenizer.fingerprint) if options.draft_store is not None else None

    with explaining_memory(), ExitStack() as files:
        loaded = load_models([target, *drafts], learned, choices.mtp, device, threads, options, sharing, undo, files)
        runner, (decoder, *draft_decoders), networks, mtp, sampler, free, *_ = loaded
        budget.check_context(decoder.max_positions, options)
        drafters = choices.drafters + [
            make_model_drafter(*pair, verifier) for pair in zip(draft_decoders, small, strict=True)
        ]
        drafters += [make_model_drafter(*pair, verifier) for pair in zip(networks, learned, strict=True)]
        drafters += [make_model_drafter(mtp, choices.mtp, verifier)] if mtp and choices.mtp else []
        if drafters and not decoder.can_roll_back:
            logger.warning("%s cannot take back a wrong guess, so it decodes plainly, without drafters", target.name)
            drafters, corpora = [], []
        wanted = [layer for drafter in drafters for layer in drafter.feature_layers]
        features = decoder.share_features(wanted) if wanted and isinstance(decoder, Decoder) else None
        speculator = make_speculator(decoder, drafters, verifier, options.draft_tokens, options.max_draft_tokens)
        share = (budget.KV_SHARE if device == CPU else budget.GPU_KV_SHARE) / sharing.engines
        chunk_size = options.chunk_size or (CPU_CHUNK_SIZE if device == CPU else GPU_CHUNK_SIZE)
        available = free - chunk_bytes(device, options, decoder.vocab_size)
        ahead, most_guesses = max(chunk_size, speculator.slots + 1), 2 * max(speculator.slots, options.max_batch)
        cost = _page_cost(decoder, drafters, ahead, most_guesses if drafters else 0)
        pools = budget.size_pools(cost, decoder.max_positions, available, options, share)
        make_room = partial(budget.make_room, pools, cost, most_guesses, available, options)
        found = choices.search and load_found(choices.search, target, loaded, verifier, options, sharing, make_room)
        pools = found.pools if found else pools
        paging = allocate(decoder, pools, ahead, most_guesses)
        disk = kv_store.open_store(folder, loaded, paging, threads) if folder else None
        if disk:
            undo.callback(disk.close)
        max_batch = pools.batch(options) if decoder.state_bytes else options.max_batch
        host = DraftHost(
            decoder.vocab_size,
            paging.pool,
            has_spare_core=has_spare_core and verifier.keeps_text,
            threads=threads,
            shares_noise=verifier.keeps_text,
            max_batch=max_batch,
            max_nodes=speculator.max_nodes,
            sampler=sampler,
            features=features,
            state_slots=pools.state_slots,
            takes_device_proposals=type(verifier) is RejectionVerifier,
        )
        _attach(drafters, host)
        if found and attach_found(found, host):
            drafters, learned = [*drafters, found.drafter], learned + found.learned
            speculator = make_speculator(decoder, drafters, verifier, options.draft_tokens, options.max_draft_tokens)

    if store:
        store.load(drafters)
    for suffix, texts in corpora:
        preloading.preload(suffix, texts)

    seed = secrets.randbits(64) if options.seed is None else options.seed
    intake = Intake(decoder, tokenizer, rules.eos_token_ids, sampler, pools.max_model_len, seed, rules)
    engine = Engine(
        decoder, intake, paging, speculator, verifier, max_batch=max_batch, chunk_size=chunk_size, disk=disk
    )
    states = f" and {pools.state_slots} states" * bool(pools.state_slots)
    kv_type = " in int8" * (options.kv_cache_dtype == "int8")
    stored = f"KV store {folder.given} (up to {folder.limit / room.GB:g} GB); " if folder else ""
    settings = (
        f"{target.title}: {runner}, {threads} thread{'s' * (threads > 1)}; context {pools.max_model_len:,}; "
        f"KV pool {pools.pages * PAGE_TOKENS:,} tokens{kv_type}{states} ({pools.bytes / room.GB:.2g} GB); "
        f"{stored}drafters: {', '.join(map(_describe, speculator.ensemble.names, drafters)) or 'none'}"
    )
    if store:
        store.save_periodically()
    is_exact = isinstance(loaded.backend, CpuBackend) and bool(loaded.layout and loaded.layout.is_exact)
    return Assembly(engine, SamplingParams(**target.defaults.sampling), settings, store, learned, is_exact)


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


def _page_cost(model: Model, drafters: Sequence[Drafter], ahead: int, most_guesses: int) -> budget.PageCost:
    users: list[Model | Drafter] = [model, *drafters]
    return budget.PageCost(
        bytes=sum(user.page_bytes for user in users),
        window_bytes=0 if model.state_bytes else model.window_page_bytes,
        span=window_span(model.window, ahead),
        state_bytes=sum(user.state_bytes for user in users),
        trail_bytes=most_guesses * sum(user.guess_bytes for user in users),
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
