import json
import os
import socket
import sys

import pytest
import safetensors.torch
import torch

from sooner.finding.lookup import find_model
from support.gguf_models import convert, save
from support.learned import save_drafter
from support.stores import write
from support.tiny import save_tiny_model


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Folders, with GGUF files beside them."""
    root = tmp_path_factory.mktemp("made")
    save_tiny_model(root / "large", num_hidden_layers=8)
    save_tiny_model(root / "small", num_hidden_layers=2, hidden_size=32)
    for name in ("large", "small"):
        metadata, tensors = convert(root / name)
        save(root / f"{name}.gguf", metadata | {"general.file_type": 0}, tensors)
    save(root / "unknown.gguf", metadata | {"tokenizer.ggml.pre": "falcon"}, tensors)
    save(root / "hostile.gguf", metadata | {"general.architecture": "\x1b[2J"}, tensors)
    save(root / "other.gguf", metadata | {"tokenizer.ggml.tokens": metadata["tokenizer.ggml.tokens"][::-1]}, tensors)
    return root


@pytest.fixture
def listed(sooner, stores, monkeypatch):
    def snapshot():
        return {path: path.lstat().st_mtime_ns for path in stores.home.parent.rglob("*")}

    def invoke():
        before = snapshot()
        with monkeypatch.context() as patch:
            patch.setattr(socket, "socket", lambda *_, **__: pytest.fail("it needs no network"))
            result = sooner("list", "--json")
        assert (result.status, result.err, snapshot()) == (0, "", before)
        return {entry["name"]: entry for entry in json.loads(result.out)}

    return invoke


def test_every_store_with_what_can_draft(listed, stores, made, tmp_path, monkeypatch, sooner):
    large, small = (made / "large.gguf").read_bytes(), (made / "small.gguf").read_bytes()
    stores.download("org/large", made / "large")
    stores.download("org/small", made / "small", branch="v2")
    stores.download("org/eagle", save_drafter(tmp_path / "eagle", "eagle"))
    stores.download("org/misfit", save_drafter(tmp_path / "misfit", "dflash", num_target_layers=9))
    stores.download("org/large-GGUF", {"large-Q8_0.gguf": large, "mmproj-F16.gguf": b"", "config.json": b"{}"})
    stores.download("org/large-GGUF", {"large-F32.gguf": large}, "b" * 40)
    stores.download(
        "org/lora", {"adapter_config.json": b'{"peft_type": "LORA", "base_model_name_or_path": "org/large"}'}
    )
    stores.pull("library/tiny/1m", model=small)
    stores.pull("library/other/1m", model=(made / "other.gguf").read_bytes())
    write(stores.lm_studio / "org/large-GGUF/large-F32.gguf", large)
    entries = listed()
    assert {name: (one["store"], one["format"], one["kind"], one["native"]) for name, one in entries.items()} == {
        "org/eagle": ("Hub", "safetensors", "drafter", False),
        "org/misfit": ("Hub", "safetensors", "drafter", False),
        "org/large": ("Hub", "safetensors float32", "model", True),
        "org/small@v2": ("Hub", "safetensors float32", "model", True),
        "org/large-GGUF:F32@main": ("Hub", "GGUF F32", "model", True),
        "org/large-GGUF:Q8_0": ("Hub", "GGUF Q8_0", "model", True),
        "org/lora": ("Hub", "LORA", "adapter", False),
        "other:1m": ("Ollama", "GGUF", "model", True),
        "tiny:1m": ("Ollama", "GGUF F32", "model", True),
        "org/large-GGUF:F32": ("LM Studio", "GGUF F32", "model", True),
    }
    assert (entries["tiny:1m"]["bytes"], entries["org/lora"]["note"]) == (len(small), "for org/large")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name, entry in entries.items():
        is_large = "large" in name
        assert entry["drafters"][:1] == ["org/eagle"] * is_large
        assert sorted(entry["drafters"][1:]) == ["org/small@v2", "tiny:1m"] * is_large
        assert not entry["native"] or str(find_model(name)) == entry["path"]
    [row] = [line for line in sooner("list").out.splitlines() if line.startswith("org/large ")]
    assert " ".join(row.split()).startswith("org/large Hub 1 MB safetensors float32 yes org/eagle, ")
    assert row.endswith(" and 1 more")


def test_a_models_own_head_drafts_if_it_fits(listed, stores, tmp_path):
    folder = tmp_path / "qwen"
    save_tiny_model(folder, "qwen3_5_text", layer_types=["linear_attention", "full_attention"], head_dim=16)
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    head = {f"layers.0.{name.split('.layers.1.')[1]}": one.clone() for name, one in stored.items() if ".1." in name}
    head |= {f"{name}.weight": torch.ones(64) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    for repo, inputs in [("org/whole", 128), ("org/pruned", 96)]:
        tensors = {f"mtp.{name}": one for name, one in (head | {"fc.weight": torch.ones(64, inputs)}).items()}
        safetensors.torch.save_file(stored | tensors, folder / "model.safetensors")
        stores.download(repo, folder)
    entries = {name: (entry["native"], entry["drafters"]) for name, entry in listed().items()}
    assert entries == {"org/whole": (True, ["mtp"]), "org/pruned": (True, [])}


def test_what_is_wrong_with_an_entry_is_its_note(listed, stores, made):
    small = (made / "small.gguf").read_bytes()
    folder = {path.name: path.read_bytes() for path in (made / "small").iterdir()}
    stores.download("org/bert", folder | {"config.json": b'{"architectures": ["BertModel"]}'})
    stores.download("org/odd", folder | {"config.json": b'{"quantization_config": 3}'})
    stores.download("org/cut", folder | {"model.safetensors": folder["model.safetensors"][:-9]})
    stores.download("org/unfetched", {"config.json": folder["config.json"]})
    stores.download("org/pickled", {"config.json": folder["config.json"], "pytorch_model.bin": b"never opened"})
    stores.download("org/split", {"m-Q8_0-00002-of-00002.gguf": small})
    stores.pull("library/cut/1m", model=small[:-99])
    stores.pull("library/unknown/1m", model=(made / "unknown.gguf").read_bytes())
    stores.pull("library/tuned/1m", model=small, adapter=b"LoRA")
    stores.pull("library/seeded/1m", model=small, params={"seed": 1})
    write(stores.ollama / "manifests/registry.ollama.ai/library/broken/1m", b"{")
    write(stores.lm_studio / "org/empty/m-Q4_0.gguf", b"")
    os.mkfifo(stores.lm_studio / "org/empty/pipe.gguf")
    causes = {
        "org/bert": "has architecture 'BertModel'",
        "org/odd": "cannot be read",
        "org/cut": "model.safetensors is truncated",
        "org/unfetched": "has no weights here",
        "org/pickled": "has only pickled weights",
        "org/split:Q8_0": "lacks m-Q8_0-00001-of-00002.gguf",
        "cut:1m": "is truncated",
        "unknown:1m": "has the pre-tokenizer 'falcon'",
        "tuned:1m": "has an ADAPTER",
        "seeded:1m": "in its Modelfile, seed=1",
        "broken:1m": "has damaged JSON",
        "org/empty:Q4_0": "is truncated",
    }
    entries = listed()
    assert {name: entry["note"][: len(causes[name])] for name, entry in entries.items()} == causes
    assert [name for name, entry in entries.items() if entry["native"]] == ["seeded:1m"]


def test_a_store_that_cannot_be_read_is_not_taken_for_empty(listed, stores, sooner, monkeypatch):
    def listdir(path, listdir=os.listdir):
        if str(path).startswith(str(stores.service)):
            raise PermissionError(13, "Permission denied")
        return listdir(path)

    assert listed() == {}
    assert "there is no model" in sooner("list").err
    monkeypatch.setattr(os, "listdir", listdir)
    assert listed()[str(stores.service)]["note"] == "cannot be read (Permission denied)"
    sooner("run", "qwen3:8b", "Hi").assert_refused("cannot be read; join the group")


def test_names_from_files_stay_text(sooner, stores, made, monkeypatch):
    write(stores.lm_studio / "org/m\x1b]0;title\x07\n/m.gguf", (made / "hostile.gguf").read_bytes())
    stores.download("org/lora", {"adapter_config.json": json.dumps({"peft_type": "\x9b2J\r"}).encode()})
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: True, raising=False)
    lines = sooner("list").out.splitlines()
    assert len(lines) == 3
    assert all(line.isprintable() for line in lines)
