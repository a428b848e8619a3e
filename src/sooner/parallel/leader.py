"""Rank 0's hold on the others: it starts or joins them, and ends them all together."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, ClassVar

import torch

from sooner.errors import ModelError, OptionError, SoonerError, one_line
from sooner.parallel import rendezvous, torchrun
from sooner.parallel.children import Children
from sooner.parallel.group import Group, LostRankError
from sooner.system import forks

STOP = "stop"
_SECONDS_FOR_CAUSE = 2.0
_PATIENCE_TO_STOP = timedelta(seconds=5)


class Leader:
    _has_joined_torchrun: ClassVar[bool] = False
    group: Group

    def __init__(self, size: int, device: torch.device, module: str, job: dict[str, Any]) -> None:
        """Without `torchrun`, the other ranks are new processes that run `module`. Each is handed the `job`."""
        forks.in_child(self, forks.never_free)  # Freeing the group there would shut the parent's sockets.
        self._children: Children | None = None
        self._fault: str | None = None
        self._is_in_step = False
        if torchrun.size() > 1:
            if Leader._has_joined_torchrun:
                raise OptionError("the ranks that torchrun started serve one engine; for several, drop torchrun")
            Leader._has_joined_torchrun = True
            self._store = rendezvous.visit_torchrun()
        else:
            if device.type == "cuda":
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            self._store = store = rendezvous.open_local()
            self._children = Children(module, store.port, size)
        with self.in_step():
            rendezvous.offer(self._store, size, job, lambda: self.fault)
            self.group = Group(self._store, 0, size, device, is_local=self._children is not None)
        if self._children:
            self._children.on_failure = self.group.abort

    @property
    def fault(self) -> str | None:
        """Why the ranks cannot go on, if so."""
        cause = self._fault or (self._children and self._children.cause)
        return f"{cause}, so the engine has stopped; start it again" if cause else None

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """For whatever all ranks must do together. If the leader drops out midway, they can never agree again."""
        if self.fault:
            raise ModelError(self.fault)
        self._is_in_step = True
        try:
            yield
        except LostRankError as error:
            cause = self._children and self._children.await_cause(_SECONDS_FOR_CAUSE)
            self._end(cause or f"another rank has ended or does not answer ({one_line(error)[:160]})")
            raise ModelError(self.fault) from None
        except BaseException as error:
            cause = str(error).partition(";")[0] if isinstance(error, SoonerError) else one_line(error)
            self._end(f"rank 0 failed in the middle of a step ({cause})")
            raise
        finally:
            self._is_in_step = False

    def close(self) -> None:
        """Another thread may be stuck within a step. Ranks that hear no stop end when they lose the leader."""
        if not self.fault and not self._children and not self._is_in_step:
            with suppress(LostRankError):
                self.group.tell([STOP], _PATIENCE_TO_STOP)
        self._end("the ranks were stopped")

    def _end(self, cause: str) -> None:
        self._fault = self._fault or cause
        if self._children:
            self._children.end()
        if hasattr(self, "group"):
            self.group.abort()
