import psutil
import pytest
from server.conftest import tiny  # noqa: F401

from support.ray_cluster import ray_cluster
from support.servers import wait_until


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if any(name != "lo" and card.isup for name, card in psutil.net_if_stats().items()):
        pytest.exit("these tests start Ray, and run only in a network namespace; use `make test-replicas`", 2)


@pytest.fixture(scope="session")
def cluster():
    with ray_cluster(cpus=2) as address:
        import ray

        yield address
        wait_until(lambda: ray.available_resources().get("CPU") == 2)  # No server has left a replica behind.


@pytest.fixture(scope="module", params=["machine", "cluster"])
def place(request):
    """The flags that say where replicas run."""
    return ("--ray-address", request.getfixturevalue("cluster")) if request.param == "cluster" else ()
