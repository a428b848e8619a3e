"""Loads a model over several ranks: the leader's side, and the whole life of each other rank."""

import os
import signal
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import distributed

from sooner.backends.base import Backend, DeltaShape
from sooner.errors import ModelError, OptionError, SoonerError, one_line
from sooner.finding.lookup import find_model
from sooner.layers.builder import Shard
from sooner.models.adapted import adapt_layout
from sooner.models.architecture import Architecture
from sooner.models.devices import CPU, choose_device, free_memory, limit_pytorch, make_backend
from sooner.models.layout import DecoderLayout
from sooner.models.sources import Source
from sooner.options import Options
from sooner.parallel import rendezvous, torchrun
from sooner.parallel.group import Group, LostRankError
from sooner.parallel.leader import Leader
from sooner.parallel.sharded import DecoderShard, LeadingDecoder
from sooner.system import hardware, signals
from sooner.weights import room
from sooner.weights.lora.adapter import find_adapter
from sooner.weights.opening import open_checkpoint

_CHILD_MODULE = "sooner.parallel.child_rank"
_LONGEST_ERROR = 600


@dataclass(frozen=True)
class _Job:
    """What the leader asks of the others. Their own flags count for nothing."""

    model: str
    lora: str | None
    fingerprint: str
    size: int
    weights: str
    kv_cache_dtype: str
    backend: str
    device: str
    """The leader's."""
    threads: int | None


def neighbours(size: int) -> int:
    """How many ranks share this machine."""
    return torchrun.local_size() if size > 1 and torchrun.size() > 1 else size


def default_threads(device: torch.device, size: int) -> int:
    return max(hardware.physical_cores() // neighbours(size), 1) if device == CPU else 1


def check(target: Source, device: torch.device, size: int) -> None:
    if target.architecture is None:
        raise OptionError(f"tensor_parallel needs the native decoder, which does not run {target.name}; drop it")
    _check_heads(target.name, target.architecture, size)
    if torchrun.size() not in (1, size):
        raise OptionError(f"torchrun started {torchrun.size()} ranks, and tensor_parallel is {size}; make them equal")
    if device.type == "cuda" and (last := device.index + neighbours(size) - 1) >= torch.cuda.device_count():
        raise OptionError(f"the ranks need GPUs {device.index} to {last}, and there are fewer; lower tensor_parallel")


def _check_heads(name: str, architecture: Architecture, size: int) -> None:
    builder = architecture.outline().builder
    shapes = {(cache.heads, cache.kv_heads) for cache in builder.caches}
    shapes |= {(one.value_heads, one.key_heads) for one in builder.states if isinstance(one, DeltaShape)}

    def fits(count: int) -> bool:
        return all(_shares_evenly(*shape, count) for shape in shapes)

    if not fits(size):
        heads, kv_heads = max(shape for shape in shapes if not _shares_evenly(*shape, size))
        raise OptionError(
            f"{name} has {heads} attention heads and {kv_heads} KV heads, which {size} ranks cannot share evenly; "
            f"set tensor_parallel to one of {', '.join(map(str, filter(fits, range(1, heads + 1))))}"
        )


def _shares_evenly(heads: int, key_heads: int, ranks: int) -> bool:
    return heads % ranks == 0 and (key_heads % ranks == 0 or ranks % key_heads == 0)


class Ranks:
    """The others start to load their shards as soon as this is made."""

    def __init__(self, target: Source, whole: DecoderLayout, device: torch.device, options: Options) -> None:
        size, folder = options.tensor_parallel, whole.checkpoint.folder
        # Other hosts have caches of their own.
        model = os.fspath(target.given) if torchrun.size() > 1 else str(folder.absolute())
        lora = None
        if adapter := target.adapter:
            lora = os.fspath(adapter.given) if torchrun.size() > 1 else str(adapter.folder.absolute())
        fingerprint = whole.checkpoint.fingerprint()
        formats = target.weights, target.kv_cache_dtype
        job = _Job(model, lora, fingerprint, size, *formats, options.backend, str(device), options.threads)
        self._device, self._size = device, size
        # The sums run in PyTorch, whose threads must keep off the other ranks' cores.
        limit_pytorch(options.threads or default_threads(device, size))
        self._leader = Leader(size, device, _CHILD_MODULE, asdict(job))

    def load(self, layout: DecoderLayout, backend: Backend, on_loaded: Callable[[int], object]) -> LeadingDecoder:
        decoder = LeadingDecoder(layout, backend, self._leader, on_loaded)
        for rank, report in enumerate(self._collect({"backend": type(backend).__name__})):
            if "error" in report:
                raise ModelError(f"rank {rank}: {report['error']}")
            if report["backend"] != type(backend).__name__:
                raise ModelError(f"rank {rank} runs on another back end than rank 0; see its warning")
        return decoder

    def least_free_memory(self) -> int:
        """Call it once, when all weights are loaded."""
        with self._leader.in_step():
            self._leader.group.tell(None)  # No more assistants.
        self._collect(None)
        return int(min(self._collect(_own_free_memory(self._device, self._size))))

    def close(self) -> None:
        self._leader.close()

    def _collect(self, report: Any) -> list[Any]:
        with self._leader.in_step():
            return self._leader.group.collect(report)


def follow_torchrun() -> None:
    """Returns when the leader has closed its engine."""
    store, rank = rendezvous.visit_torchrun(), torchrun.rank()
    try:
        follow(store, rank, torchrun.local_rank(), is_local=False)
    except LostRankError as error:
        raise ModelError(f"rank {rank} has lost another ({one_line(error)[:160]}); start them all again") from None


def follow(store: distributed.Store, rank: int, local_rank: int, *, is_local: bool) -> None:
    job = _Job(**rendezvous.accept(store, rank))
    first = torch.device(job.device)
    device = torch.device("cuda", first.index + local_rank) if first.type == "cuda" else first
    group = Group(store, rank, job.size, device, is_local=is_local)
    try:
        _serve(job, device, group)
    finally:
        group.abort()


def _serve(job: _Job, device: torch.device, group: Group) -> None:
    try:
        decoder, backend = _load_shard(job, device, group)
    except (SoonerError, MemoryError, torch.OutOfMemoryError) as error:
        group.collect({"error": one_line(error)[:_LONGEST_ERROR]})
        return
    if any("error" in report for report in group.collect({"backend": type(backend).__name__})):
        return
    decoder.load_assistants()
    group.collect(None)
    group.collect(_own_free_memory(device, job.size))
    for number in signals.STOPPING:  # torchrun signals all ranks, and the leader may have requests to finish.
        signal.signal(number, signal.SIG_IGN)
    decoder.follow()


def _load_shard(job: _Job, device: torch.device, group: Group) -> tuple[DecoderShard, Backend]:
    options = Options(weights=job.weights, backend=job.backend, device=str(device))
    folder = find_model(job.model, progress=False)
    architecture = Architecture.from_folder(folder)
    device, threads = choose_device(options, [architecture]), job.threads or default_threads(device, job.size)
    torch.set_num_threads(threads)
    with open_checkpoint(folder) as checkpoint, ExitStack() as stack:
        layout = DecoderLayout(architecture, checkpoint, job.weights, Shard(group.rank, job.size), job.kv_cache_dtype)
        layout = adapt_layout(layout, find_adapter(job.lora, progress=False) if job.lora else None, stack)
        if layout.checkpoint.fingerprint() != job.fingerprint:
            name = " or ".join(filter(None, (job.model, job.lora)))
            raise ModelError(f"its copy of {name} differs from that of rank 0; name a revision, or copy it again")
        room.check_weights_fit(
            f"its shard of {job.model}", layout.bytes_on(device), free_memory(device), layout.savings
        )
        backend = make_backend(device, options, threads, layout)
        return DecoderShard(layout, backend, group), backend


def _own_free_memory(device: torch.device, size: int) -> int:
    return free_memory(device) // (neighbours(size) if device == CPU else 1)
