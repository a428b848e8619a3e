"""Checks and times the GPU back end, within ten minutes. It needs only the checkout; see docs/gpu.md."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from gpu_report import REHEARSAL_VARIABLE, native
from gpu_report.report import Report
from gpu_report.results import check, measure
from gpu_report.supervisor import Part, run_part

PARTS = (
    Part("compiling", "Compiling ahead", share=120, patience=120, environment={"TRITON_INTERPRET": "0"}),
    Part("kernels", "1. Each kernel against `reference`", share=85, patience=45, is_parallel=True),
    Part("same_text", "2. Same text", share=45, patience=40, is_parallel=True),
    Part("speed", "3. Steps, prefill and products", share=160, patience=45),
    Part("decoding", "4. Decoding against transformers", share=120, patience=45),
)
SECONDS = 560
_BYTES_PER_LANE, _CORES_PER_LANE = 16e9, 4


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu_report", description=__doc__)
    names = [part.module for part in PARTS]
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--only", default="", metavar="REGEX", help="Run the cases whose names match.")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="For everything, the build included.")
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT") or native.ROOT / "build/gpu-report")
    parser.add_argument("--rehearse", action="store_true", help="With tiny shapes, in Triton's interpreter.")
    parser.add_argument("--installed", action="store_true", help="Take the installed Sooner, and build nothing.")
    arguments = parser.parse_args()
    end = time.monotonic() + arguments.seconds

    paths = [*[native.SITE] * (not arguments.installed), Path(__file__).parents[1], os.environ.get("PYTHONPATH")]
    os.environ.update(PYTHONPATH=os.pathsep.join(map(str, filter(None, paths))), HF_HUB_OFFLINE="1")
    if arguments.rehearse:
        os.environ.update({REHEARSAL_VARIABLE: "1", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""})
    with Report(arguments.out) as report:
        if lanes := prepare(report, arguments):
            parts = [part for part in PARTS if part.module in arguments.parts]
            for done, part in enumerate(parts):
                # What a part leaves of its time goes to those after it.
                seconds = (end - time.monotonic()) * part.share / sum(one.share for one in parts[done:])
                part = part._replace(patience=part.patience * max(arguments.seconds / SECONDS, 1))
                report.begin(part.title)
                asyncio.run(run_part(part, lanes if part.is_parallel else 1, seconds, arguments.only, report))
        return 0 if report.summarise() else 1


def prepare(report: Report, arguments: argparse.Namespace) -> int:
    """How many processes can check side by side; 0 if none can run."""
    report.begin("The machine")
    command, patience = [sys.executable, "-m", "gpu_report.machine"], arguments.seconds / 3
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=report.log) as probe:
        try:
            if not arguments.installed:
                native.build(report.log, patience)
                report.add("build", measure("the native modules are built"))
            machine = json.loads(probe.communicate(timeout=patience)[0])
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            report.add("start", check(False, f"{error}; {report.log.name} has the cause"))
            return 0
        finally:
            probe.kill()
    report.add("machine", measure(", ".join(f"{name} {value}" for name, value in machine.items()), **machine))
    if arguments.rehearse:
        report.add("rehearsal", measure("tiny shapes in the interpreter, so no time below means anything"))
        return 1
    if "gpu" not in machine:
        report.add("start", check(False, "PyTorch sees no GPU; to try the report without one, pass --rehearse"))
        return 0
    return int(max(min(machine["gpu_bytes"] // _BYTES_PER_LANE, machine["cores"] // _CORES_PER_LANE), 1))


if __name__ == "__main__":
    sys.exit(main())
