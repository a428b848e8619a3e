"""Deploys the replicas on Ray Serve, waits for them, and takes them down."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from sooner.errors import OptionError, SoonerError
from sooner.server.replicas.cluster.actor import ReplicaActor
from sooner.server.replicas.cluster.router import AffinityRouter
from sooner.server.replicas.pool import HEALTH_CHECK_SECONDS
from sooner.server.replicas.replica import Blueprint
from sooner.system.signals import postponed

logger = logging.getLogger("sooner")

CLOSE_SECONDS = 60
_SPARE_CALLS = 1024
"""Ray's limit on a replica lies beyond the server's own, so that a full queue answers 429 and holds up no probe."""
_QUIET = {"log_level": "CRITICAL", "enable_access_log": False}
_LAST_EXCEPTION = re.compile(r".*^([\w.]+(?:Error|Exception)): ([^\n]*)", re.DOTALL | re.MULTILINE)


def cluster_has_gpus() -> bool:
    return bool(ray.cluster_resources().get("GPU"))


def start_serve() -> None:
    """A cluster on which Serve is running keeps its settings, and any cluster keeps its controller's log."""
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
    serve.start(proxy_location="Disabled")


@contextmanager
def deployed(name: str, blueprint: Blueprint, needs: dict[str, int]) -> Iterator[DeploymentHandle]:
    """`needs` is the CPUs and GPUs of each replica, by Ray's names."""
    count, capacity = blueprint.count, blueprint.capacity * blueprint.tenants
    if name in serve.status().applications:  # A front at this address was killed.
        serve.delete(name)
    _warn_of_shortage({kind: count * amount for kind, amount in needs.items()})
    deployment = serve.deployment(
        ReplicaActor,
        num_replicas=count,
        ray_actor_options={"num_cpus": needs["CPU"], "num_gpus": needs["GPU"]},
        request_router_config=RequestRouterConfig(request_router_class=AffinityRouter),
        max_ongoing_requests=capacity + _SPARE_CALLS,
        max_queued_requests=count * capacity + _SPARE_CALLS,
        max_constructor_retry_count=1,
        health_check_period_s=HEALTH_CHECK_SECONDS,
        graceful_shutdown_wait_loop_s=0.1,
        logging_config=_QUIET,
    )
    target = serve.RunTarget(deployment.bind(blueprint), name=name, route_prefix=None)
    try:
        [handle] = serve.run_many([target], wait_for_applications_running=False)
        _await_replicas(name)
        try:
            yield handle
        finally:
            with postponed():  # A second Ctrl-C must not cost the draft stores.
                _close_replicas(handle)
    finally:
        with suppress(RayError, RayServeException):  # The cluster has gone.
            serve.delete(name, _blocking=False)


def _warn_of_shortage(needs: dict[str, int]) -> None:
    for kind, amount in needs.items():
        if amount > (free := ray.available_resources().get(kind, 0)):
            logger.warning(
                "the replicas need %d %ss, and the cluster has %d free; waiting for more", amount, kind, free
            )


def _await_replicas(name: str) -> None:
    """Once any replica has started, Ray would restart a failing one for ever."""
    while (application := serve.status().applications[name]).status != "RUNNING":
        report = "\n".join([application.message, *(one.message for one in application.deployments.values())])
        if application.status == "DEPLOY_FAILED" or "failed to start" in report:
            raise _explain(report)
        time.sleep(0.25)


def _close_replicas(handle: DeploymentHandle) -> None:
    try:
        outcomes = handle.broadcast("close").results(timeout_s=CLOSE_SECONDS, return_exceptions=True)
    except (RayError, RayServeException, TimeoutError):  # None is left to close.
        return
    for outcome in outcomes:
        if isinstance(cause := getattr(outcome, "cause", None), SoonerError):
            raise cause


def _explain(report: str) -> SoonerError:
    """Ray keeps only the traceback's text."""
    if not (found := _LAST_EXCEPTION.match(report)):
        return SoonerError(f"a replica did not start ({' '.join(report.split())}); try without --replicas")
    kind, message = found.groups()
    if not kind.startswith("sooner."):
        return SoonerError(f"a replica did not start ({kind}: {message}); try without --replicas")
    return OptionError(message) if kind.endswith(".OptionError") else SoonerError(message)
