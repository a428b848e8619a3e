"""Loads the best drafter that `auto` finds. It comes last, so that leaving it out disturbs nothing else."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import NamedTuple

from sooner.drafters.base import Drafter, DraftHost
from sooner.errors import one_line
from sooner.loading.budget import Demand, Pools
from sooner.loading.candidates import Candidate, DrafterSearch
from sooner.loading.models import Loaded, progress_bar
from sooner.loading.sharing import Sharing
from sooner.models.assistant import AssistantLayout
from sooner.models.decoder import Decoder
from sooner.models.layout import DecoderLayout
from sooner.models.sources import Source
from sooner.options import Options
from sooner.speculation.draft_choices import ModelChoice, Search
from sooner.speculation.learned_setup import load_network
from sooner.speculation.setup import make_model_drafter
from sooner.verifiers import Verifier

logger = logging.getLogger("sooner")

MOST_TRIED = 3


class Found(NamedTuple):
    drafter: Drafter
    learned: list[ModelChoice]
    """If it is a learned drafter, what loads it again without the Hub."""
    pools: Pools


class _NoRoomError(Exception):
    pass


def load_found(
    search: Search,
    target: Source,
    loaded: Loaded,
    verifier: Verifier,
    options: Options,
    sharing: Sharing,
    make_room: Callable[[Demand], Pools | None],
) -> Found | None:
    """It says in one line why there is none, unless none is known."""
    decoder, whole, backend = loaded.models[0], loaded.layout, loaded.backend
    # What lies on the disk must not change a text.
    if not (isinstance(decoder, Decoder) and whole and backend.batch_invariant and verifier.keeps_text):
        return None
    if (loaded.mtp and not search.only) or 0 in (options.draft_tokens, options.max_draft_tokens):
        return None

    def pools_for(demand: Demand) -> Pools:
        if (pools := make_room(demand)) is None:
            raise _NoRoomError
        return pools

    def load(candidate: Candidate) -> Found:
        stored, layout = candidate
        own_pages = 0 if isinstance(layout, AssistantLayout) else backend.kv_store(layout.caches).page_bytes
        weight_bytes = layout.bytes_on(backend.device)
        pools_for(Demand(weight_bytes, own_pages))  # The least that it can take, before anything is read.
        is_model, page_bytes = isinstance(layout, DecoderLayout), decoder.page_bytes
        backend.loaded = matrices = sharing.matrices_with(None if is_model else target.adapter)
        with decoder.tentatively(), _tentatively(matrices), progress_bar(options.progress) as bar:
            bar.add_task("Loading a drafter", total=None)
            if isinstance(layout, DecoderLayout):
                drafter = make_model_drafter(Decoder(layout, backend), ModelChoice(stored.name), verifier)
            else:
                network = load_network(layout, decoder, whole, backend)
                drafter = make_model_drafter(network, ModelChoice(stored.name), verifier)
            own_pages = drafter.page_bytes + decoder.page_bytes - page_bytes
            pools = pools_for(Demand(weight_bytes, own_pages, drafter.state_bytes, drafter.guess_bytes))
        return Found(drafter, [] if is_model else [ModelChoice(stored.path)], pools)

    candidates, faults = DrafterSearch(target, options), []
    with ExitStack() as stack:
        for candidate in islice(candidates.open(stack, search.only), MOST_TRIED):
            try:
                return load(candidate)
            except _NoRoomError:
                remedy = "lower kv_cache_gb" if options.kv_cache_gb else "lower max_model_len"
                cause = f"there is no room for it beside the KV pool; {remedy}, or free some memory"
            except Exception as error:  # Nobody asked for it, so nothing about it may stop the start.
                cause = one_line(error)
            faults.append((candidate.stored.name, cause))
    if faults:
        _report(*faults[0])
    elif candidates.partner and not search.only:
        message = "this machine has no drafter for the model; for more speed, fetch one with --draft %s"
        logger.log(logging.WARNING if options.progress else logging.INFO, message, candidates.partner)
    return None


def attach_found(found: Found, host: DraftHost) -> bool:
    try:
        found.drafter.attach(host)
    except Exception as error:
        _report(found.drafter.name, one_line(error))
        return False
    return True


def _report(name: str, cause: str) -> None:
    logger.warning("the drafter %s is left out: %s", name, cause)


@contextmanager
def _tentatively(matrices: dict[object, object]) -> Iterator[None]:
    known = set(matrices)
    try:
        yield
    except Exception:
        for key in matrices.keys() - known:
            del matrices[key]
        raise
