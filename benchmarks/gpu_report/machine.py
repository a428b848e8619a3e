"""Prints the machine's versions and sizes. It runs beside the build, so the first, slow import costs no time."""

import json
import os
import platform
from contextlib import suppress
from importlib import metadata

import torch

from gpu_report import IS_REHEARSAL


def main() -> None:
    machine: dict[str, object] = {"python": platform.python_version(), "cores": len(os.sched_getaffinity(0))}
    for package in ("torch", "triton", "numpy", "transformers", "huggingface_hub", "nanobind"):
        with suppress(metadata.PackageNotFoundError):
            machine[package] = metadata.version(package)
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        machine |= {"gpu": card.name, "sm": 10 * card.major + card.minor, "gpu_bytes": card.total_memory}
    if not IS_REHEARSAL:
        with suppress(Exception):  # The part that needs it reports why not.
            from transformers import Qwen3ForCausalLM  # noqa: F401
    print(json.dumps(machine))


if __name__ == "__main__":
    main()
