"""Shares a machine or a cluster among the replicas, and puts the front before them."""

from __future__ import annotations

import logging
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from sooner import hardware
from sooner.checks import check_integer
from sooner.errors import OptionError
from sooner.options import Options
from sooner.server.recorder import Record
from sooner.server.replicas import instance
from sooner.server.settings import SERVING_CHUNK_SIZE, ServerSettings

if TYPE_CHECKING:
    from starlette.types import ASGIApp

MAX_REPLICAS = 4096


@dataclass(frozen=True)
class Fleet:
    model: str
    options: Options
    count: int
    ray_address: str | None
    """None is a private instance on this machine."""

    def __post_init__(self) -> None:
        check_integer("--replicas", self.count, 1, MAX_REPLICAS)
        if self.options.device not in ("auto", "cpu", "cuda"):
            raise OptionError(
                f"Ray gives each replica its devices, so --device cannot be {self.options.device!r}; "
                "use cpu or cuda, and choose GPUs with CUDA_VISIBLE_DEVICES"
            )
        instance.check_installed()

    @contextmanager
    def serving(self, settings: ServerSettings, record: Record | None, url: str) -> Iterator[ASGIApp]:
        """The front's application, once every replica has loaded. `url` tells this front from others on a cluster."""
        with self._connected() as (options, needs):
            from sooner.server.replicas.deployment import deployed, start_serve
            from sooner.server.replicas.front import Front
            from sooner.server.replicas.replica import Blueprint

            blueprint = Blueprint(
                model=self.model,
                options=options,
                settings=replace(settings, api_keys=(), allowed_origins=()),  # The front sees to those.
                engines_sharing_memory=1 if self.ray_address or needs["GPU"] else self.count,
                records=record is not None,
                logs_requests=logging.getLogger("sooner.requests").isEnabledFor(logging.INFO),
            )
            name = re.sub(r"[^\w.]+", "-", f"sooner-{socket.gethostname()}-{url.partition('//')[2]}")
            start_serve(is_private=self.ray_address is None)
            with deployed(name, blueprint, self.count, needs) as replicas:
                yield Front(replicas, blueprint.capacity, settings, record).app

    @contextmanager
    def _connected(self) -> Iterator[tuple[Options, dict[str, int]]]:
        """Yields each replica's options, and what it needs of Ray's resources."""
        if self.ray_address is None:
            options, needs = self.share(self._finds_local_gpus())
            with instance.local_instance(self.count * needs["CPU"], self.count * needs["GPU"]):
                yield options, needs
        else:
            with instance.joined_cluster(self.ray_address):
                from sooner.server.replicas.deployment import cluster_has_gpus

                yield self.share(self.options.may_use_gpu and (self.options.device == "cuda" or cluster_has_gpus()))

    def share(self, uses_gpus: bool) -> tuple[Options, dict[str, int]]:
        options, ranks = self.options, self.options.tensor_parallel
        if uses_gpus:
            return options, {"CPU": (options.threads or 1) * ranks, "GPU": ranks}
        if self.ray_address and not (options.threads and options.kv_cache_gb):
            raise OptionError(
                "replicas on a cluster's CPUs may share a node; give each its --threads and --kv-cache-gb"
            )
        needed, free = (options.kv_cache_gb or 0) * self.count * ranks, hardware.available_memory() / 1e9
        if not self.ray_address and needed > free:  # Starting together, each would find room for its own.
            raise OptionError(
                f"the replicas' KV pools take {needed:g} GB, and {free:.1f} GB is free; lower --kv-cache-gb"
            )
        threads = options.threads or max(hardware.physical_cores() // (self.count * ranks), 1)
        options = replace(options, threads=threads, chunk_size=options.chunk_size or SERVING_CHUNK_SIZE)
        return options, {"CPU": threads * ranks, "GPU": 0}

    @property
    def counts_local_gpus(self) -> bool:
        """Only that takes torch into the front."""
        return self.ray_address is None and self.options.may_use_gpu

    def _finds_local_gpus(self) -> bool:
        if not self.counts_local_gpus:
            return False
        import torch

        found, needed = torch.cuda.device_count(), self.count * self.options.tensor_parallel
        if found < needed and (found or self.options.device == "cuda"):
            raise OptionError(
                f"these replicas need {needed} GPUs, and there are {found}; lower --replicas, or use --device cpu"
            )
        return found > 0
