"""Shares a machine or a cluster among the replicas, and puts the front before them."""

from __future__ import annotations

import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from sooner.checks import check_integer
from sooner.errors import OptionError
from sooner.options import Options
from sooner.server.recorder import Record
from sooner.server.replicas.cluster import joining
from sooner.server.settings import SERVING_CHUNK_SIZE, ServerSettings
from sooner.system import hardware

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from sooner.server.replicas.pool import Pool
    from sooner.server.replicas.replica import Blueprint

MAX_REPLICAS = 4096


@dataclass(frozen=True)
class Fleet:
    model: str
    options: Options
    count: int
    ray_address: str | None
    """None runs them on this machine, without Ray."""

    def __post_init__(self) -> None:
        check_integer("--replicas", self.count, 1, MAX_REPLICAS)
        if self.options.device not in ("auto", "cpu", "cuda"):
            raise OptionError(
                f"each replica is given its devices, so --device cannot be {self.options.device!r}; "
                "use cpu or cuda, and choose GPUs with CUDA_VISIBLE_DEVICES"
            )
        if self.ray_address is not None:
            joining.check_installed()

    @contextmanager
    def serving(self, settings: ServerSettings, record: Record | None, url: str) -> Iterator[ASGIApp]:
        """The front's application, once every replica has loaded. `url` tells this front from others on a cluster."""
        from sooner.server.replicas.front import Front
        from sooner.server.replicas.replica import Blueprint

        blueprint = Blueprint(
            model=self.model,
            options=self.options,
            settings=replace(settings, api_keys=(), allowed_origins=(), response_store_mb=None),  # The front's.
            count=self.count,
            tenants=len(settings.api_keys) or 1,
            shared_memory=None,
            records=record is not None,
            logs_requests=logging.getLogger("sooner.requests").isEnabledFor(logging.INFO),
        )
        address = self.ray_address
        with self._on_machine(blueprint) if address is None else self._on_cluster(blueprint, address, url) as pool:
            yield Front(pool, blueprint, settings, record).app

    @contextmanager
    def _on_machine(self, blueprint: Blueprint) -> Iterator[Pool]:
        from sooner.server.replicas.local.supervisor import LocalPool

        options, needs = self.share(self._finds_local_gpus())
        memory = None if needs["GPU"] else hardware.available_memory()
        variables = [local_variables(number, options.threads or 1, needs["GPU"]) for number in range(self.count)]
        pool = LocalPool(replace(blueprint, options=options, shared_memory=memory), variables)
        with pool.running():
            yield pool

    @contextmanager
    def _on_cluster(self, blueprint: Blueprint, address: str, url: str) -> Iterator[Pool]:
        with joining.joined_cluster(address):
            from sooner.server.replicas.cluster.calls import ClusterPool
            from sooner.server.replicas.cluster.deployment import cluster_has_gpus, deployed, start_serve

            uses_gpus = self.options.may_use_gpu and (self.options.device == "cuda" or cluster_has_gpus())
            options, needs = self.share(uses_gpus)
            name = re.sub(r"[^\w.]+", "-", f"sooner-{socket.gethostname()}-{url.partition('//')[2]}")
            start_serve()
            with deployed(name, replace(blueprint, options=options), needs) as replicas:
                yield ClusterPool(replicas)

    def share(self, uses_gpus: bool) -> tuple[Options, dict[str, int]]:
        """Each replica's options, and the CPUs and GPUs that it needs."""
        options, ranks = self.options, self.options.tensor_parallel
        if uses_gpus:
            return options, {"CPU": (options.threads or 1) * ranks, "GPU": ranks}
        if self.ray_address and not (options.threads and options.kv_cache_gb):
            raise OptionError(
                "replicas on a cluster's CPUs may share a node; give each its --threads and --kv-cache-gb"
            )
        needed, free = (options.kv_cache_gb or 0) * self.count * ranks, hardware.available_memory() / 1e9
        if not self.ray_address and needed > free:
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


def local_variables(number: int, threads: int, gpus: int) -> dict[str, str]:
    """The environment that keeps a replica to its own cores and GPUs."""
    variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}
    if gpus:
        visible, own = os.environ.get("CUDA_VISIBLE_DEVICES"), range(number * gpus, (number + 1) * gpus)
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[one] if visible else str(one) for one in own)
    return variables
