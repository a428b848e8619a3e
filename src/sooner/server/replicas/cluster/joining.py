"""Joins a Ray cluster.

Ray reads many settings from the environment when it is imported, so import it only within `joined_cluster`.
"""

import importlib.util
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from sooner.errors import OptionError, SoonerError, one_line

_CONNECT_SECONDS = 10
_LOG_DEFAULTS = {"RAY_DEDUP_LOGS": "0", "RAY_COLOR_PREFIX": "0"}


def check_installed() -> None:
    # Ray without its `serve` extra lacks grpc.
    if not all(importlib.util.find_spec(name) for name in ("ray", "grpc")):
        raise SoonerError("--ray-address needs the ray extra; install it with: pip install 'ray[serve]>=2.61,<2.62'")


@contextmanager
def joined_cluster(address: str) -> Iterator[None]:
    if address != "auto":
        _check_reachable(address)
    try:
        _connect(address)
        yield
    finally:
        _disconnect()


def _check_reachable(address: str) -> None:
    """Ray would go on trying for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise OptionError(f"--ray-address must be the head node's HOST:PORT, or auto, not {address!r}")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise SoonerError(f"cannot reach Ray at {address} ({one_line(error)}); check --ray-address") from None


def _connect(address: str) -> None:
    for name, value in _LOG_DEFAULTS.items():
        os.environ.setdefault(name, value)
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise SoonerError(f"Ray did not start ({one_line(error)}); check --ray-address") from None
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own there.


def _disconnect() -> None:
    import ray

    ray.shutdown()
