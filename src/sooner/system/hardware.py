"""What this process may use of the machine, container limits included."""

import contextlib
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
CPUS = Path("/sys/devices/system/cpu")


def physical_cores() -> int:
    """Cores, not hardware threads: a second thread on a core only competes for its arithmetic and its cache."""
    try:
        cores = len({(CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in os.sched_getaffinity(0)})
    except (AttributeError, OSError):
        cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        limit = _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        if limit and limit[0] > 0:
            cores = min(cores, limit[0] // limit[1])
    return max(cores, 1)


def processor_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def available_memory() -> int:
    """Bytes that can be taken without swapping or being killed."""
    available = psutil.virtual_memory().available
    for folder in _cgroup_folders("memory"):
        if limit := _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes"):
            available = min(available, limit[0] - _anonymous_bytes(folder))
    with contextlib.suppress(AttributeError):
        address_space, _ = psutil.Process().rlimit(psutil.RLIMIT_AS)
        if address_space != psutil.RLIM_INFINITY:
            available = min(available, address_space - psutil.Process().memory_info().vms)
    return max(available, 0)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, in either version's layout."""
    with contextlib.suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (CGROUPS / controllers / part for part in (group, *group.parents))


def _numbers(*files: Path) -> list[int]:
    """Empty where a file is missing or says "max"."""
    try:
        return [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []


def _anonymous_bytes(folder: Path) -> int:
    """A group's use apart from the file cache, which gives way on demand."""
    try:
        figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except OSError:
        return 0
    return int(figures.get("anon") or figures.get("total_rss") or 0)
