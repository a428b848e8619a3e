"""From files to tokens and logprobs, every CPU gives the fingerprints in fingerprints.json.

After a change that is meant to round otherwise, run this file with SOONER_RECORD=1, and without -n.
"""

import json
import math
import os
import random
import zlib
from pathlib import Path
from shutil import copytree

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from sooner.backends.variants import VARIANT_VARIABLE, variant_names
from sooner.bench.check import fingerprint
from sooner.loading.assembly import assemble
from sooner.models.registry import families
from sooner.options import Options
from support.gguf_models import FIXED, convert, save
from support.lora import save_adapter
from support.tiny import save_tiny_model

RECORDED = Path(__file__).with_name("fingerprints.json")
FORMATS = [("int8", "auto"), ("int4", "int8"), ("int16", "auto"), ("float32", "auto")]


def numbers(name, shape):
    """PyTorch's random numbers differ between processors."""
    drawn = np.frombuffer(random.Random(name).randbytes(2 * math.prod(shape)), "<i2").reshape(shape) / 2**15
    return (drawn * 2.5 / math.sqrt(shape[-1]) if len(shape) > 1 else 1 + drawn / 2).astype(np.float32)


def redraw(file):
    tensors = {
        name: torch.from_numpy(numbers(name, tensor.shape)).bfloat16() if tensor.is_floating_point() else tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(tensors, file)


def run(model, **options):
    assembly = assemble(model, Options(draft="none", threads=1, kv_cache_gb=0.01, max_model_len=64, **options))
    try:
        return fingerprint(assembly.engine), assembly.is_same_on_every_cpu
    finally:
        assembly.close()


@pytest.fixture
def check(request, monkeypatch):
    def compare(model, variants=None, **options):
        recorded, key = json.loads(RECORDED.read_text()), request.node.name.removeprefix("test_")
        if os.environ.get("SOONER_RECORD"):
            recorded[key] = run(model, **options)[0]
            RECORDED.write_text(json.dumps(recorded, indent=2, sort_keys=True) + "\n")
        for variant in variants or variant_names():
            monkeypatch.setenv(VARIANT_VARIABLE, variant)
            assert run(model, **options) == (recorded[key], True), variant

    return compare


def test_family(sample, check, tmp_path, request):
    redraw(copytree(sample.folder, tmp_path / "model") / "model.safetensors")
    weights, kv_cache_dtype = FORMATS[zlib.crc32(request.node.name.encode()) % len(FORMATS)]
    check(tmp_path / "model", weights=weights, kv_cache_dtype=kv_cache_dtype)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "qwen3_5_text"])
def test_gguf_with_some_bfloat16(kind, check, tmp_path):
    settings = next(iter(families()[kind][0].samples.values()), {}) | FIXED.get(kind, {})
    if "linear_value_head_dim" in settings:
        settings |= {"linear_value_head_dim": 32, "linear_num_value_heads": 6}
    save_tiny_model(tmp_path, kind, **settings)
    metadata, tensors = convert(tmp_path)
    for name, tensor in tensors.items():
        if "rope" not in name:
            tensors[name] = numbers(name, tensor.shape) * (-1 if name.endswith("ssm_a") else 1)
    check(save(tmp_path / "model.gguf", metadata, tensors, ["Q4_0", "BF16", "Q8_0", "F16", "Q5_1"]))


@pytest.mark.parametrize("use_dora", [False, True])
def test_adapter(use_dora, check, tmp_path):
    save_adapter(save_tiny_model(tmp_path / "model"), tmp_path / "adapter", use_dora=use_dora, use_rslora=True)
    redraw(tmp_path / "model/model.safetensors")
    redraw(tmp_path / "adapter/adapter_model.safetensors")
    check(tmp_path / "model", weights="int8", lora=tmp_path / "adapter")


def test_smollm(smollm_folder, check):
    check(smollm_folder, variant_names()[:1], weights="int8")


def test_bfloat16_is_not_promised(tmp_path):
    save_tiny_model(tmp_path, dtype=torch.bfloat16)
    assert not run(tmp_path)[1]
    assert run(tmp_path, weights="float32")[1]
    assert not run(tmp_path, weights="float32", backend="reference")[1]
