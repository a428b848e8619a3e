import psutil
import pytest
from server.conftest import tiny  # noqa: F401


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if any(name != "lo" and card.isup for name, card in psutil.net_if_stats().items()):
        pytest.exit("these tests start Ray, and run only in a network namespace; use `make test-replicas`", 2)
