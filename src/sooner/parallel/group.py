"""What the ranks of one engine say to each other. Nothing here uses torch.distributed's global group."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import distributed
from torch._C import _distributed_c10d as c10d

LOOPBACK = "127.0.0.1"
STEP_PATIENCE = timedelta(minutes=2)
"""Ranks do equal work, so one that lags this far within a step hangs."""
_FOREVER = timedelta(days=3650)
_FIRST_BYTES = 2048
"""Most messages fit, with their length, into one broadcast of this size."""
_POLL_SECONDS = 0.01
_SECONDS_TO_ABORT = 10.0


class LostRankError(Exception):
    """Another rank has ended, or does not answer."""


class Group:
    """Rank 0 leads. Messages are JSON, so that no rank can be made to run code."""

    def __init__(self, store: distributed.Store, rank: int, size: int, device: torch.device, *, is_local: bool) -> None:
        self.rank, self.size = rank, size
        self.drop_graphs: Callable[[], None] = lambda: None
        """Frees those that have captured `sum`."""
        self._is_aborting, self._aborter = threading.Event(), None
        with _noticing_loss():
            self._host = _gloo(distributed.PrefixStore("host", store), rank, size, is_local)
            self._device = self._host
            if device.type == "cuda":
                options = c10d.ProcessGroupNCCL.Options()
                options._timeout = STEP_PATIENCE
                self._device = c10d.ProcessGroupNCCL(distributed.PrefixStore("device", store), rank, size, options)
                # Started now, since Python may refuse new threads at exit.
                self._aborter = threading.Thread(target=self._abort_when_asked, name="sooner-abort", daemon=True)
                self._aborter.start()

    def sum(self, rows: torch.Tensor) -> None:
        """In place, and in the order of the ranks. That of `all_reduce` depends on the size of the batch."""
        parts, options = rows.new_empty((self.size, *rows.shape)).unbind(), c10d.AllgatherOptions()
        options.timeout = STEP_PATIENCE
        with _noticing_loss():
            self._device.allgather([list(parts)], [rows.contiguous()], options).wait()
        torch.add(parts[0], parts[1], out=rows)
        for part in parts[2:]:
            rows += part

    def gather(self, columns: torch.Tensor) -> torch.Tensor:
        """For the leader, all ranks' columns side by side. The others get their own back."""
        columns, options = columns.contiguous(), c10d.GatherOptions()
        options.rootRank, options.timeout = 0, STEP_PATIENCE
        parts = [torch.empty_like(columns) for _ in range(0 if self.rank else self.size)]
        with _noticing_loss():
            self._device.gather([parts] if parts else [], [columns], options).wait()
        return torch.cat(parts, dim=1) if parts else columns

    def tell(self, message: Any, patience: timedelta | None = None) -> None:
        """From the leader to those who `listen`."""
        text = json.dumps(message, separators=(",", ":"), default=list).encode()
        framed = (len(text).to_bytes(8, "little") + text).ljust(_FIRST_BYTES)
        for part in filter(None, (framed[:_FIRST_BYTES], framed[_FIRST_BYTES:])):
            self._broadcast(part, patience or STEP_PATIENCE)

    def listen(self) -> Any:
        framed = self._broadcast(bytes(_FIRST_BYTES), _FOREVER)
        end = 8 + int.from_bytes(framed[:8], "little")
        if end > _FIRST_BYTES:
            framed += self._broadcast(bytes(end - _FIRST_BYTES), STEP_PATIENCE)
        return json.loads(framed[8:end])

    def collect(self, report: Any) -> list[Any]:
        """Every rank's short report. It waits as long as the slowest takes, and can be interrupted meanwhile."""
        own = _as_tensor(json.dumps(report).encode().ljust(4 * _FIRST_BYTES))
        parts = [torch.empty_like(own) for _ in range(self.size)]
        options = c10d.AllgatherOptions()
        options.timeout = _FOREVER
        with _noticing_loss():
            work = self._host.allgather([parts], [own], options)
            while not work.is_completed():
                time.sleep(_POLL_SECONDS)
            work.wait()
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def abort(self) -> None:
        """A GPU would wait for a lost rank for ever. NCCL ends only once no graph holds one of its calls."""
        if self._aborter:
            self.drop_graphs()
            self._is_aborting.set()
            self._aborter.join(_SECONDS_TO_ABORT)

    def _abort_when_asked(self) -> None:
        self._is_aborting.wait()
        self._device.abort()

    def _broadcast(self, data: bytes, patience: timedelta) -> bytes:
        tensor, options = _as_tensor(data), c10d.BroadcastOptions()
        options.rootRank, options.timeout = 0, patience
        with _noticing_loss():
            self._host.broadcast([tensor], options).wait()
        return tensor.numpy().tobytes()


@contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Threads started here do not take a core from another when they wake.

    With no core to spare, gloo's socket thread would displace its own worker, and then spin on that worker's lock.
    """
    with ExitStack() as restore:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):  # Sandboxes may forbid it.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


@_starting_patient_threads()
def _gloo(store: distributed.Store, rank: int, size: int, is_local: bool) -> Any:
    """The patience is for connecting. Every operation brings its own."""
    gloo: Any = c10d.ProcessGroupGloo
    if not is_local:
        return gloo(store, rank, size, STEP_PATIENCE)
    options = gloo._Options()  # By default it would listen on the address that the host's name has.
    options._devices, options._timeout, options._threads = [gloo.create_device(hostname=LOOPBACK)], STEP_PATIENCE, 1
    return gloo(store, rank, size, options)


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


@contextmanager
def _noticing_loss() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise LostRankError(str(error)) from error
