"""Qwen4's checkpoints, and their table of n-grams, which stays on disk."""

import json
import random
import shutil

import psutil
import pytest
import safetensors.torch
import torch

from sooner import ModelError
from sooner.models.registry import families
from support.decoders import chain_logits, load_decoder, random_tokens, relative_error
from support.tiny import EOS_TOKEN_ID, save_tiny_model

TABLE = "model.layers.0.ple.ple_embedding"
TOKENS = random_tokens(random.Random(0), 40)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, [settings] = tmp_path_factory.mktemp("ngrams"), families()["qwen4_exp_text"][0].samples.values()
    return folder, save_tiny_model(folder, "qwen4_exp_text", **settings)


def changed(saved, folder, changes):
    """A tensor that is None is left out."""
    shutil.copytree(saved[0], folder, dirs_exist_ok=True)
    tensors = safetensors.torch.load_file(saved[0] / "model.safetensors")
    tensors |= {f"{TABLE}.{name}": tensor for name, tensor in changes.items()}
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    safetensors.torch.save_file(kept, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("chunk", [1, 40])
def test_no_ngram_reaches_past_the_end_of_a_text(saved, chunk):
    tokens = [EOS_TOKEN_ID if place in (0, 7, 8, 15, 17, 31) else token for place, token in enumerate(TOKENS)]
    with torch.no_grad():
        expected = saved[1](torch.tensor([tokens])).logits[0]
    assert relative_error(chain_logits(load_decoder(saved[0]), tokens, chunk=chunk), expected) < 2e-4


def test_it_may_be_one_tensor(saved, tmp_path):
    whole = saved[1].get_parameter(f"{TABLE}.ngram_embedding.weight").detach()
    parts = {f"ngram_embedding.shard_{number}.weight": None for number in range(4)}
    model = load_decoder(changed(saved, tmp_path, parts | {"ngram_embedding.weight": whole}))
    assert torch.equal(chain_logits(model, TOKENS), chain_logits(load_decoder(saved[0]), TOKENS))


def test_one_that_is_larger_than_memory_runs(saved, tmp_path):
    """Its last part is a hole in a file of its own, and each head's rows spread over all of it."""
    rows, name = 2 * psutil.virtual_memory().total // 32, f"{TABLE}.ngram_embedding.shard_4.weight"
    hashing = {"ngram_heads_vocab_sizes": rows - torch.arange(6), "ngram_heads_offsets": torch.arange(6)}
    (changed(saved, tmp_path, hashing) / "model.safetensors").rename(tmp_path / "small.safetensors")
    header = json.dumps({name: {"dtype": "F32", "shape": [rows, 8], "data_offsets": [0, 32 * rows]}}).encode()
    with (tmp_path / "large.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + 32 * rows)
    index = {"weight_map": {name: "large.safetensors", "lm_head.weight": "small.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    before = psutil.Process().memory_info().rss
    assert chain_logits(load_decoder(tmp_path), TOKENS).isfinite().all()
    assert psutil.Process().memory_info().rss - before < 100e6
    (tmp_path / "large.safetensors").unlink()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"ngram_embedding.shard_2.weight": None}, "lacks rows"),
        ({"ngram_embedding.shard_3.weight": torch.zeros(900, 8, dtype=torch.float16)}, "several types"),
        ({"ngram_embedding.shard_3.weight": torch.zeros(900, 4)}, "has shape"),
        ({"ngram_heads_vocab_sizes": torch.zeros(6, dtype=torch.int64)}, "lacks rows"),
        ({"layer_multipliers": torch.ones(4)}, "64-bit integers"),
        ({"layer_multipliers": None}, "lacks the tensor"),
    ],
)
def test_a_damaged_one_is_refused(saved, tmp_path, changes, cause):
    with pytest.raises(ModelError, match=cause):
        load_decoder(changed(saved, tmp_path, changes))


def test_a_file_that_shrinks_is_named(saved, tmp_path):
    model = load_decoder(changed(saved, tmp_path, {}))
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(ModelError, match="the file has shrunk"):
        chain_logits(model, TOKENS)


def test_newer_exports_name_the_sparse_layers_otherwise(saved, tmp_path):
    config = changed(saved, tmp_path, {}) / "config.json"
    config.write_text(config.read_text().replace('"indexed_attention"', '"qwen_sparse_attention"'))
    assert "qwen_sparse" in config.read_text()
    assert torch.equal(chain_logits(load_decoder(tmp_path), TOKENS), chain_logits(load_decoder(saved[0]), TOKENS))
