"""What must hold of the kernels on every architecture. Two files share the architectures, and so do two workers."""

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from gpu_report.specialisations import CARDS

ROOT = Path(__file__).parents[2]


@cache
def _compile(architectures):
    paths = [ROOT / "benchmarks", os.environ.get("PYTHONPATH")]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    command = [sys.executable, ROOT / "tests/gpu/compile_kernels.py", *map(str, architectures)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def checks_for(*architectures):
    @pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile for the GPU at hand")
    @pytest.mark.parametrize("architecture", architectures)
    class Checks:
        @pytest.fixture
        def compiled(self, architecture):
            ended = _compile(architectures)
            assert ended.returncode == 0, ended.stderr[-3000:]
            return json.loads(ended.stdout)[str(architecture)]

        def test_every_kernel_is_compiled(self, compiled):
            sources = [*ROOT.glob("src/sooner/backends/gpu/*.py"), ROOT / "src/sooner/sampling/device.py"]
            launched = {
                name for path in sources for name in re.findall(r"Launch\(\s*(?:\w+\.)?(\w+),", path.read_text())
            }
            assert {key.split()[0].rpartition(".")[2] for key in compiled["usage"]} == launched

        def test_each_fits_in_shared_memory(self, compiled, architecture):
            most = CARDS[architecture].shared_bytes
            assert {key: one["shared"] for key, one in compiled["usage"].items() if one["shared"] > most} == {}

        def test_spills(self, compiled, architecture):
            """Among all specialisations, a few products spill a little, except on Hopper. docs/gpu.md counts them."""
            spills = {key: one["spilled"] for key, one in compiled["usage"].items() if one["spilled"]}
            most = 10 if os.environ.get("SOONER_COMPILE_ALL") and architecture != 90 else 0
            assert len(spills) <= most, spills
            assert all("._multiply " in key and size <= 96 for key, size in spills.items()), spills

        def test_products_of_16_bits_take_the_best_tensor_cores(self, compiled, architecture):
            products = [one for key, one in compiled["usage"].items() if re.search(r"\._multiply .*\*(bf|fp)16", key)]
            assert {tuple(one["instructions"]) for one in products} == {
                ("wgmma" if architecture == 90 else "mma.sync",)
            }

        def test_no_batch_compiles_a_kernel_of_its_own(self, compiled):
            assert compiled["late"] == []

    return Checks
