"""Where ranks first meet, and how they learn their job."""

import json
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from importlib.metadata import version
from typing import Any

from torch import distributed

from sooner.errors import ModelError, OptionError, one_line
from sooner.parallel.group import LOOPBACK, LostRankError

JOINING_SECONDS = 600
_POLL_SECONDS = 0.02
_PATIENCE = timedelta(seconds=JOINING_SECONDS)


def open_local() -> distributed.TCPStore:
    """On a free port. Left to bind by itself, the store would listen on every interface.

    In PyTorch 2.6, only the server without libuv takes a socket.
    """
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return distributed.TCPStore(
        LOOPBACK,
        port,
        None,
        True,
        _PATIENCE,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=False,
    )


def visit_local(port: int) -> distributed.Store:
    return distributed.TCPStore(LOOPBACK, port, None, False, _PATIENCE)


def visit_torchrun() -> distributed.Store:
    try:
        store, _, _ = next(distributed.rendezvous("env://", timeout=_PATIENCE))
    except (ValueError, RuntimeError) as error:
        raise OptionError(
            f"cannot meet the other ranks ({one_line(error)[:200]}); start all with torchrun, or unset WORLD_SIZE"
        ) from None
    return distributed.PrefixStore(f"sooner/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def offer(store: distributed.Store, size: int, job: dict[str, Any], is_hopeless: Callable[[], object]) -> None:
    """Returns once all others have taken the job. It polls, so that Ctrl-C and a rank's death are noticed."""
    store.set("job", json.dumps([version("sooner"), job]))
    deadline = time.monotonic() + JOINING_SECONDS
    while (joined := store.add("joined", 0)) < size - 1:
        if store.check(["refusal"]):
            raise ModelError(store.get("refusal").decode())
        if is_hopeless() or time.monotonic() > deadline:
            raise LostRankError(f"only {joined + 1} of {size} ranks joined")
        time.sleep(_POLL_SECONDS)


def accept(store: distributed.Store, rank: int) -> dict[str, Any]:
    """The leader may take any time, since it downloads the model first."""
    try:
        while not store.check(["job"]):
            time.sleep(10 * _POLL_SECONDS)
        release, job = json.loads(store.get("job"))
        if release != version("sooner"):
            store.set(
                "refusal", refusal := f"rank {rank} has Sooner {version('sooner')}, rank 0 {release}; install the same"
            )
            raise ModelError(refusal)
        store.add("joined", 1)
    except RuntimeError as error:
        raise LostRankError(str(error)) from error
    return dict(job)
