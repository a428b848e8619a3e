import os
from types import SimpleNamespace

import psutil
import pytest

from sooner.system import hardware

GB = 10**9


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight cores of two threads each, and 100 GB, under the control groups that a test writes."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    write({f"cpus/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)})
    monkeypatch.setattr(hardware, "CPUS", tmp_path / "cpus")
    monkeypatch.setattr(hardware, "INTEL_EFFICIENCY_CPUS", (tmp_path / "atoms", tmp_path / "lowpower"))
    monkeypatch.setattr(hardware, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (psutil.RLIM_INFINITY,) * 2, raising=False)
    return write


def version_1_quota(quota):
    group = "cpu,cpuacct/job"
    return {"own": "3:cpu,cpuacct:/job", f"{group}/cpu.cfs_quota_us": quota, f"{group}/cpu.cfs_period_us": 100000}


def capacities(*ratings):
    return {f"cpus/cpu{cpu}/cpu_capacity": ratings[cpu % 8] for cpu in range(16)}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"own": "0::/", "cpu.max": "max 100000"}, 8),
        ({"own": "0::/", "cpu.max": "250000 100000"}, 2),
        ({"own": "0::/", "cpu.max": "50000 100000"}, 1),
        ({"own": "0::/pod/job", "pod/cpu.max": "300000 100000", "pod/job/cpu.max": "600000 100000"}, 3),
        (version_1_quota(400000), 4),
        (version_1_quota(-1), 8),
        ({"atoms": "4-7,12-15"}, 4),
        ({"atoms": "7,15"}, 7),
        ({"atoms": "2-7,10-15"}, 8),
        ({"atoms": ""}, 8),
        ({"atoms": "4-5,12-13", "lowpower": "6-7,14-15"}, 4),
        ({"atoms": "4-7,12-15", "own": "0::/", "cpu.max": "300000 100000"}, 3),
        (capacities(1024, 1024, 1024, 1024, 459, 459, 459, 459), 4),
        (capacities(1024, 870, 870, 870, 870, 280, 280, 280), 5),
    ],
)
def test_cores(machine, files, cores):
    machine(files)
    assert hardware.physical_cores() == cores


def test_affinity_counts_sibling_threads_once(machine, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 8, 1})
    assert hardware.physical_cores() == 2


def test_a_process_that_is_kept_to_efficiency_cores_uses_them(machine, monkeypatch):
    machine({"atoms": "4-7"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {4, 5, 6})
    assert hardware.physical_cores() == 3


@pytest.mark.parametrize(
    ("levels", "cores"), [({"Performance": 4, "Efficiency": 6}, 4), ({"Super": 6, "Performance": 12}, 18)]
)
def test_apples_cores(machine, monkeypatch, levels, cores):
    lines = [f"hw.physicalcpu: {sum(levels.values())}", "hw.optional.arm.FEAT_I8MM: 1"]
    for level, (name, count) in enumerate(levels.items()):
        lines += [f"hw.perflevel{level}.physicalcpu: {count}", f"hw.perflevel{level}.name: {name}"]
    monkeypatch.setattr(hardware.sys, "platform", "darwin")
    monkeypatch.setattr(hardware.subprocess, "run", lambda *_, **__: SimpleNamespace(stdout="\n".join(lines)))
    assert hardware.physical_cores() == cores


@pytest.mark.parametrize(
    ("files", "gigabytes"),
    [
        ({}, 100),
        ({"own": "0::/", "memory.max": "max"}, 100),
        ({"own": "0::/", "memory.max": 8 * GB, "memory.stat": f"anon {GB}\nfile {6 * GB}"}, 7),
        ({"own": "0::/", "memory.max": GB, "memory.stat": f"anon {2 * GB}"}, 0),
        ({"own": "0::/pod/job", "pod/memory.max": 4 * GB, "pod/job/memory.max": "max"}, 4),
        ({"own": "4:memory:/", "memory/memory.limit_in_bytes": 5 * GB, "memory/memory.stat": f"total_rss {GB}"}, 4),
        ({"own": "4:memory:/", "memory/memory.limit_in_bytes": 2**63 - 4096}, 100),
    ],
)
def test_memory(machine, files, gigabytes):
    machine(files)
    assert hardware.available_memory() == gigabytes * GB
