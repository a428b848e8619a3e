"""Starts a private Ray instance on this machine, or joins a cluster.

Ray reads many settings from the environment when it is imported, so import it only within these blocks.
"""

import importlib.util
import logging
import os
import secrets
import signal
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from sooner.errors import OptionError, SoonerError, one_line

_OBJECT_STORE_BYTES = 2**29
"""It holds only bodies and replies on their way. Ray's default is 30% of the memory."""
_CONNECT_SECONDS = 10
_LOG_DEFAULTS = {"RAY_DEDUP_LOGS": "0", "RAY_COLOR_PREFIX": "0"}
_LOCAL_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, it keeps the node on loopback, with no route look-up.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # A replica's own port is open on every interface.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
}


def check_installed() -> None:
    # Ray without its `serve` extra lacks grpc.
    if not all(importlib.util.find_spec(name) for name in ("ray", "grpc")):
        raise SoonerError("--replicas needs the ray extra; install it with: pip install 'ray[serve]>=2.61,<2.62'")


@contextmanager
def local_instance(cpus: int, gpus: int) -> Iterator[str]:
    """Yields its address. It contacts nothing outside this machine, and leaves no process or file behind."""
    os.environ.update(_LOCAL_SETTINGS, PYTHONUSERBASE=site.getuserbase())
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    os.environ.setdefault("PYTHONWARNINGS", "ignore:This API is deprecated")  # Ray warns of its own calls.
    home, others = str(Path.home()), set(psutil.Process().children(recursive=True))
    with tempfile.TemporaryDirectory(prefix="sooner-", ignore_cleanup_errors=True) as folder:
        # Unless its home names a provider, Ray asks the clouds' metadata services, even with usage statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        try:
            os.environ["HOME"] = folder
            try:
                address = _connect(
                    "local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    runtime_env={"env_vars": {"HOME": home}},  # Replicas find the models' cache there.
                    _temp_dir=folder,
                )
            finally:
                os.environ["HOME"] = home
            yield address
        finally:
            started = set(psutil.Process().children(recursive=True)) - others
            _disconnect()
            for process in started:  # Ray waits for its own children only.
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(started, timeout=5)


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


def _connect(address: str, **options: Any) -> str:
    for name, value in _LOG_DEFAULTS.items():
        os.environ.setdefault(name, value)
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        return str(ray.init(address, logging_level=logging.ERROR, **options).address_info["address"])
    except Exception as error:
        remedy = "correct that, or drop --replicas" if address == "local" else "check --ray-address"
        raise SoonerError(f"Ray did not start ({one_line(error)}); {remedy}") from None
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own there.


def _disconnect() -> None:
    import ray

    ray.shutdown()
