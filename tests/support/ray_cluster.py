"""A Ray cluster of one node. Its actors listen on every interface, so run it only in a network namespace."""

import logging
import os
import secrets
import signal
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, it keeps the node on loopback, with no route look-up.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
    "PYTHONWARNINGS": "ignore:This API is deprecated",  # Ray warns of its own calls.
}


@contextmanager
def ray_cluster(cpus):
    """Yields its address. Its token and its settings are in the environment, which servers inherit."""
    others, on_sigterm = set(psutil.Process().children(recursive=True)), signal.getsignal(signal.SIGTERM)
    with (
        tempfile.TemporaryDirectory(prefix="sooner-", ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, _SETTINGS, HOME=folder, RAY_AUTH_TOKEN=secrets.token_hex(32)),
    ):
        # Unless its home names a provider, Ray asks the clouds' metadata services, even with usage statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        import ray

        sizes = {"num_cpus": cpus, "num_gpus": 0, "object_store_memory": 2**29}
        try:
            context = ray.init("local", include_dashboard=False, logging_level=logging.ERROR, _temp_dir=folder, **sizes)
            signal.signal(signal.SIGTERM, on_sigterm)
            yield context.address_info["address"]
        finally:
            started = set(psutil.Process().children(recursive=True)) - others
            ray.shutdown()
            for process in started:  # Ray waits for its own children only.
                with suppress(psutil.NoSuchProcess):
                    process.kill()
