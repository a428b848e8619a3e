import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from safetensors.torch import save_file

from sooner.errors import ModelError
from sooner.weights.opening import open_checkpoint
from support.tiny import save_tiny_model


@pytest.fixture
def weights(tmp_path):
    save_file({"a": torch.ones(200, 3), "packed": torch.ones(4, dtype=torch.int32)}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize(
    ("architecture", "dtype", "shard"),
    [("llama", torch.float32, False), ("qwen2", torch.bfloat16, True), ("qwen3", torch.float16, True)],
)
def test_reads_what_transformers_saved(tmp_path, architecture, dtype, shard):
    expected = save_tiny_model(tmp_path, architecture, dtype=dtype, shard=shard).state_dict()
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == shard
    (tmp_path / "consolidated.safetensors").write_bytes(b"never opened")
    with open_checkpoint(tmp_path) as checkpoint:
        assert set(checkpoint.names) == set(expected)
        checkpoint.require({name: tuple(tensor.shape) for name, tensor in expected.items()})
        for name, tensor in expected.items():
            stored = checkpoint.read(name, tuple(tensor.shape))
            assert stored.dtype == checkpoint.dtype(name) == dtype
            assert torch.equal(stored, tensor)


def test_a_matrix_comes_in_runs_of_rows(weights, monkeypatch):
    monkeypatch.setattr("sooner.weights.checkpoint.RUN_BYTES", 100)
    matrix = torch.randn(2000, 3).bfloat16()
    save_file({"before": torch.ones(5), "matrix": matrix}, weights, metadata={"format": "pt"})
    with open_checkpoint(weights.parent) as checkpoint:
        runs = [run.clone() for run in checkpoint.read_runs("matrix", (2000, 3), range(7, 2000))]
        weights.write_bytes(b"")
        with pytest.raises(ModelError, match="cannot read matrix"):
            list(checkpoint.read_runs("matrix", (2000, 3), range(7, 2000)))
    assert len(runs) > 1
    assert torch.equal(torch.cat(runs), matrix[7:])


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_the_file_is_never_mapped(weights):
    with open_checkpoint(weights.parent) as checkpoint:
        tensor = checkpoint.read("a", (200, 3))
        assert str(weights) not in Path("/proc/self/maps").read_text()
    assert tensor.sum() == 600


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"a": (200, 3), "b": (1,), "c": (1,)}, "lacks the tensor b and 1 more"),
        ({"a": (3, 200)}, r"shape \(200, 3\), but config.json implies \(3, 200\)"),
        ({"packed": (4,)}, "stores packed as I32"),
    ],
)
def test_require_names_the_fault(weights, shapes, cause):
    with open_checkpoint(weights.parent) as checkpoint, pytest.raises(ModelError, match=cause):
        checkpoint.require(shapes)


@pytest.mark.parametrize(("name", "cause"), [("a", "has shape"), ("b", "lacks the tensor b;")])
def test_read_checks_too(weights, name, cause):
    with open_checkpoint(weights.parent) as checkpoint, pytest.raises(ModelError, match=cause):
        checkpoint.read(name, (1,))


@pytest.mark.parametrize("length", [0, 5, 20, -1])
def test_truncated_file(weights, length):
    weights.write_bytes(weights.read_bytes()[:length])
    with pytest.raises(ModelError, match=r"model\.safetensors is truncated"):
        open_checkpoint(weights.parent)


def test_git_lfs_pointer(weights):
    weights.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    with pytest.raises(ModelError, match="git lfs pull"):
        open_checkpoint(weights.parent)


@pytest.mark.parametrize(
    ("shard", "cause"), [("second.safetensors", "lacks the shard second"), ("../outside.safetensors", "own folder")]
)
def test_bad_index(weights, shard, cause):
    weights.rename(weights.with_name("first.safetensors"))
    index = {"weight_map": {"a": "first.safetensors", "b": shard}}
    weights.with_name("model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ModelError, match=cause):
        open_checkpoint(weights.parent)


def test_the_fingerprint_notices_any_changed_tensor_but_not_sharding(tmp_path):
    module = save_tiny_model(tmp_path / "base")
    save_tiny_model(tmp_path / "sharded", shard=True)
    shutil.copytree(tmp_path / "base", tmp_path / "tuned")
    tensors = module.state_dict()
    tensors["model.layers.0.self_attn.q_proj.weight"] += 1
    safetensors.torch.save_file(tensors, tmp_path / "tuned/model.safetensors")
    found = []
    for name in ("base", "sharded", "tuned"):
        with open_checkpoint(tmp_path / name) as checkpoint:
            found.append(checkpoint.fingerprint())
    assert found[0] == found[1] != found[2]
