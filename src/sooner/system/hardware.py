"""What this process may use of the machine, container limits included."""

import contextlib
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
CPUS = Path("/sys/devices/system/cpu")
INTEL_EFFICIENCY_CPUS = (Path("/sys/devices/cpu_atom/cpus"), Path("/sys/devices/cpu_lowpower/cpus"))
_MOST_IDLE = 2
"""Efficiency cores for each performance core."""
_EFFICIENCY_CAPACITY = 0.6 * 1024
"""Linux rates a machine's fastest core at 1024."""


def physical_cores() -> int:
    """Cores, not hardware threads: a second thread on a core only competes for its arithmetic and its cache.

    A step waits for its slowest thread, so efficiency cores count only where they are most of the machine.
    """
    try:
        fast, slow = _apple_cores() if sys.platform == "darwin" else _linux_cores()
    except (AttributeError, OSError, ValueError):
        fast, slow = psutil.cpu_count(logical=False) or os.cpu_count() or 1, 0
    cores = fast + slow if slow > _MOST_IDLE * fast else fast
    for folder in _cgroup_folders("cpu"):
        limit = _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        if limit and limit[0] > 0:
            cores = min(cores, limit[0] // limit[1])
    return max(cores, 1)


def processor_name() -> str:
    with contextlib.suppress(OSError):
        if sys.platform == "darwin":
            return _sysctl("machdep.cpu").get("machdep.cpu.brand_string", platform.machine())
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


def _linux_cores() -> tuple[int, int]:
    """The performance and the efficiency cores that this process may use."""
    efficient: set[int] = set()
    for listing in INTEL_EFFICIENCY_CPUS:
        with contextlib.suppress(OSError, ValueError):
            for span in listing.read_text().split(","):
                ends = [int(end) for end in span.split("-")]
                efficient.update(range(ends[0], ends[-1] + 1))
    is_slow = {
        (CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text(): cpu in efficient
        or any(capacity < _EFFICIENCY_CAPACITY for capacity in _numbers(CPUS / f"cpu{cpu}/cpu_capacity"))
        for cpu in os.sched_getaffinity(0)
    }
    return len(is_slow) - sum(is_slow.values()), sum(is_slow.values())


def _apple_cores() -> tuple[int, int]:
    """A chip may have two levels of performance cores, so only their names tell."""
    values = _sysctl("hw")
    levels = [key.removesuffix("name") for key, name in values.items() if name == "Efficiency"]
    slow = sum(int(values[f"{level}physicalcpu"]) for level in levels)
    return int(values.get("hw.physicalcpu", "")) - slow, slow


def _sysctl(prefix: str) -> dict[str, str]:
    lines = subprocess.run(["/usr/sbin/sysctl", prefix], capture_output=True, text=True).stdout.splitlines()
    return {key: value for key, _, value in (line.partition(": ") for line in lines)}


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
