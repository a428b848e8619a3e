"""Makes the checkout importable without pip or a network: its native modules, beside links to its sources."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parents[2]
_BUILD = ROOT / "build/bare"
SITE = _BUILD / "site"


def build(log: IO[str], seconds: float | None = None) -> None:
    """It needs CMake, nanobind and a C++20 compiler. Beside a GPU, the portable CPU kernels are enough."""
    environment = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])}
    objects = _BUILD / sys.implementation.cache_tag
    settings = ["-DCMAKE_BUILD_TYPE=Release", "-DSOONER_VARIANTS=portable", f"-DPython_EXECUTABLE={sys.executable}"]
    settings += ["-GNinja"] if shutil.which("ninja", path=environment["PATH"]) else []
    shutil.rmtree(SITE, ignore_errors=True)
    for arguments in (
        ["-S", ROOT, "-B", objects, *settings],
        ["--build", objects, "--parallel", len(os.sched_getaffinity(0))],
        ["--install", objects, "--prefix", SITE],
    ):
        command = ["cmake", *map(str, arguments)]
        subprocess.run(command, env=environment, stdout=log, stderr=log, check=True, timeout=seconds)
    for source in (ROOT / "src/sooner").iterdir():
        if source.suffix != ".so":
            (SITE / "sooner" / source.name).symlink_to(source)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    (record := SITE / f"sooner-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: sooner\nVersion: {version}\n")


if __name__ == "__main__":
    build(sys.stderr)
