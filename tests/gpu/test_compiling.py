import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import sooner.backends.gpu

SMALLEST_SHARED_MEMORY = 99 << 10


def compile_for(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(architecture)]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile for the GPU at hand")
def test_every_kernel_compiles_for_ampere_and_hopper():
    package = Path(sooner.backends.gpu.__file__).parents[2]
    sources = [*package.glob("backends/gpu/*.py"), package / "sampling/device.py"]
    launched = {name for path in sources for name in re.findall(r"Launch\(\s*(?:\w+\.)?(\w+),", path.read_text())}
    with ThreadPoolExecutor() as pool:
        ampere, hopper = pool.map(compile_for, (80, 90))
    for compiled, instruction in ((ampere, "mma.sync"), (hopper, "wgmma")):
        assert {one["kernel"] for one in compiled.values()} == launched
        for key, one in compiled.items():
            if one["kernel"] == "_multiply" and "fp32" not in key.split("), (")[2]:
                assert one["instructions"] == [instruction], key
    assert [key for key, one in ampere.items() if one["shared"] > SMALLEST_SHARED_MEMORY] == []
    assert [key for key, one in hopper.items() if one["shared"] > 227 << 10] == []
