"""A part of the GPU report, whose cases end in every way."""

import os
import signal
import sys
import time
from types import SimpleNamespace

from gpu_report.results import Case, check, measure


def cases():
    endings = {"raises": fail, "crashes": crash, "hangs": hang, "poisons": poison}
    jobs = [pair for title, job in endings.items() for pair in ((title, job), (f"after one that {title}", succeed))]
    return [Case("Trial", *pair) for pair in jobs]


def succeed():
    print("Libraries print too")
    yield check("torch" not in sys.modules, "ran", process=os.getpid(), error=float("nan"))


def fail():
    yield measure("half way", process=os.getpid())
    raise ValueError("no good")


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    time.sleep(600)


def poison():
    """As after an illegal address, every later call to the device fails."""

    def synchronize():
        raise RuntimeError("CUDA error: an illegal memory access")

    sys.modules["torch"] = SimpleNamespace(cuda=SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize))
    synchronize()
