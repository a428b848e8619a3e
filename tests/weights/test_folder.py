import errno
import json
import os
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from sooner import LLM, SamplingParams
from sooner.errors import ModelError
from sooner.finding.folder import read_json
from sooner.finding.lookup import find_model, model_name
from support.decoders import relative_error
from support.lora import logits_of, our_logits, save_adapter
from support.tiny import save_tiny_model

COMMIT, NEWER = "a" * 40, "b" * 40
SMALL = {
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "additional_chat_templates/tool_use.jinja",
}
SHARDS = {"model-1.safetensors", "model-2.safetensors"}
INDEX = "model.safetensors.index.json"
UNWANTED = {"consolidated.safetensors", "original/config.json", "onnx/model.onnx", "pytorch_model.bin"}


@pytest.fixture(autouse=True)
def published(hub):
    hub.files = {name: name.encode() for name in SMALL | SHARDS | UNWANTED}
    hub.files[INDEX] = json.dumps({"weight_map": {name: name for name in SHARDS}}).encode()


def contents(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def refusal(name, **options):
    with pytest.raises(ModelError) as caught:
        find_model(name, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", ["org/model", "org/model@v2", f"org/model@{COMMIT}"])
@pytest.mark.parametrize("has_tree", [True, False], ids=["hub", "mirror"])
def test_downloads_only_what_is_needed_and_only_once(hub, name, has_tree, capfd):
    hub.has_tree = has_tree
    assert contents(find_model(name, weights=False)) == SMALL
    folder = find_model(name, progress=False)
    assert contents(folder) == SMALL | SHARDS | {INDEX}
    assert model_name(folder) == "org/model"
    hub.requests.clear()
    assert find_model(name) == find_model(name, weights=False) == folder
    assert len(hub.requests) == (0 if COMMIT in name else 2)
    assert all("/revision/" in path for path in hub.requests)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("lost", ["model-2.safetensors", "generation_config.json", INDEX])
def test_completes_a_partial_cache(lost):
    (find_model("org/model") / lost).resolve().unlink()
    assert (find_model("org/model") / lost).exists()


def test_uses_files_that_were_fetched_singly(hub):
    for name in SMALL | SHARDS | {INDEX}:
        huggingface_hub.hf_hub_download("org/model", name)
    hub.requests.clear()
    assert find_model("org/model").name == COMMIT
    assert hub.requests == ["/api/models/org/model/revision/main"]


def test_completes_what_loading_a_tokenizer_left(monkeypatch):
    for name in SMALL - {"generation_config.json"}:
        huggingface_hub.hf_hub_download("org/model", name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert contents(find_model("org/model", weights=False)) < SMALL
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert contents(find_model("org/model", weights=False)) == SMALL


def publish(hub, **files):
    hub.commit = NEWER
    hub.files |= files


@pytest.mark.parametrize("name", ["org/model", f"org/model@{COMMIT}"])
def test_weights_without_their_generation_config_are_not_complete(monkeypatch, name):
    for file in SMALL - {"generation_config.json"} | SHARDS | {INDEX}:
        folder = huggingface_hub.hf_hub_download("org/model", file).removesuffix("/" + file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert f"without generation_config.json, which is not cached, give the folder {folder}" in refusal(name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert (find_model(name) / "generation_config.json").exists()


@pytest.mark.parametrize("has_tree", [True, False], ids=["hub", "mirror"])
def test_a_model_that_has_no_generation_config_starts_offline(hub, monkeypatch, has_tree):
    hub.has_tree = has_tree
    del hub.files["generation_config.json"]
    folder = find_model("org/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_model("org/model") == folder


@pytest.mark.parametrize("name", ["org/model", "org/model@v2"])
def test_a_cached_branch_follows_the_hub_and_a_commit_does_not(hub, monkeypatch, name):
    old = find_model(name)
    publish(hub, **{"generation_config.json": b"fixed"})
    assert (find_model(name) / "generation_config.json").read_text() == "fixed"
    assert find_model(f"org/model@{COMMIT}") == old
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_model(name).name == NEWER


@pytest.mark.parametrize("fault", ["hangs", "gone", 401, 429, 503])
def test_the_cache_serves_when_the_hub_does_not(hub, monkeypatch, fault):
    folder = find_model("org/model")
    for setting in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(constants, setting, 10**6)
    monkeypatch.setattr("sooner.finding.hub._REVALIDATION_SECONDS", 0.2)
    hub.hangs, hub.status = fault == "hangs", fault
    if fault == "gone":
        hub.shutdown()
        hub.server_close()
    hub.requests.clear()
    assert find_model("org/model", found=find_model("org/model", weights=False)) == folder
    assert len(hub.requests) <= 1


def test_a_half_fetched_commit_does_not_spoil_an_offline_start(hub, monkeypatch):
    old = find_model("org/model")
    publish(hub, **{"config.json": b"new", "model-2.safetensors": b"new weights"})
    found = find_model("org/model", weights=False)
    assert found.name == NEWER
    hub.gated = True
    # The old weights do not belong to the configuration that was read.
    assert "to run the version that is cached, set HF_HUB_OFFLINE=1" in refusal("org/model", found=found)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_model("org/model", weights=False) == find_model("org/model") == old


def test_an_engine_gets_a_fix_to_its_model(hub, tmp_path):
    def answer():
        with LLM("org/model", threads=1, kv_cache_gb=0.01) as llm:
            return llm.generate("hi", SamplingParams(temperature=0, max_tokens=4))[0].token_ids

    save_tiny_model(tmp_path / "saved")
    hub.files = {path.name: path.read_bytes() for path in (tmp_path / "saved").iterdir()}
    first, *_ = answer()
    publish(hub, **{"generation_config.json": b'{"eos_token_id": %d}' % first})
    assert answer() == [first]


@pytest.mark.parametrize("beside", [(), ["config.json"], ["config.json", "tokenizer.json", "model.safetensors"]])
def test_an_adapter_is_fetched_and_then_runs_offline(hub, tmp_path, monkeypatch, beside):
    expected = logits_of(save_adapter(save_tiny_model(tmp_path / "base"), tmp_path / "adapter"))
    paths = [*(tmp_path / "adapter").iterdir(), *(tmp_path / "base" / name for name in beside)]
    hub.files = {path.name: path.read_bytes() for path in paths}
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        own = "org/model" if "model.safetensors" in beside else None
        for model, lora in ((tmp_path / "base", "org/model"), ("org/model", own)):
            assert relative_error(our_logits(model, lora=lora), expected) < 2e-4


def test_unknown_model_and_revision():
    assert "neither a folder nor a model on the Hub" in refusal("org/other")
    assert "no revision 'nope'" in refusal("org/model@nope")


def test_gated_model(hub):
    hub.gated = True
    assert "is gated; accept its terms" in refusal("org/model")


def test_no_network(hub):
    hub.shutdown()
    hub.server_close()
    assert "check the network" in refusal("org/model")


def test_offline_mode(hub, monkeypatch):
    folder = find_model("org/model", weights=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_model("org/model", weights=False) == folder
    assert "unset HF_HUB_OFFLINE" in refusal("org/model")


def test_too_little_room_is_noticed_before_downloading(monkeypatch):
    folder = find_model("org/model", weights=False)
    (folder / INDEX).write_text(json.dumps({"weight_map": {name: name for name in SHARDS}}))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=25))
    assert "make room" in refusal("org/model")
    assert not contents(folder) & SHARDS


def test_disk_fills_up(monkeypatch):
    def fail(*args, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("huggingface_hub.file_download.http_get", fail)
    assert "the disk filled up" in refusal("org/model")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["config.json", "pytorch_model.bin"], "only pickled weights"),
        (["mmproj-F16.gguf"], "only GGUF files, of encoders or drafters"),
        (["config.json", "adapter_model.safetensors"], "lacks model.safetensors"),
        (["config.json"], "no .safetensors weights"),
    ],
)
def test_other_weight_formats(hub, tmp_path, names, cause):
    hub.files = dict.fromkeys(names, b"{}")
    assert cause in refusal("org/model")
    for name in names:
        (tmp_path / name).touch()
    assert cause in refusal(tmp_path)


def test_local_paths(hub, tmp_path):
    folder = tmp_path / "models" / "tiny"
    folder.mkdir(parents=True)
    (folder / "model.safetensors").touch()
    assert find_model("models/tiny").resolve() == find_model(folder).resolve() == folder.resolve()
    assert "did you mean 'models/tiny'?" in refusal("./models/tinny")
    assert "there is no folder" in refusal(tmp_path / "nothing")
    assert "there is no folder" in refusal("")
    assert "is a file" in refusal("models/tiny/model.safetensors")
    assert hub.requests == []
    assert "did you mean 'models/tiny'?" in refusal("models/tinny")


def test_read_json(tmp_path):
    path = tmp_path / "config.json"
    with pytest.raises(ModelError, match=r"has no config\.json"):
        read_json(path)
    path.write_text('{"a": "é"}', encoding="utf-8-sig")
    assert read_json(path) == {"a": "é"}
    for text, cause in [('{\n"a": }', "not valid JSON.*line 2"), ("[]", "JSON object")]:
        path.write_text(text)
        with pytest.raises(ModelError, match=cause):
            read_json(path)
