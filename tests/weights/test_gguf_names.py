import json

import huggingface_hub
import pytest
from huggingface_hub import constants

from sooner.errors import ModelError, OptionError
from sooner.finding import gguf_names
from sooner.finding.lookup import find_model, find_tokenizer, model_name
from sooner.speculation.draft_choices import ModelChoice, read_draft_option
from support.stores import write

SPLIT = ["BF16/M-BF16-00001-of-00002.gguf", "BF16/M-BF16-00002-of-00002.gguf"]
MODELS = ["M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", "M-UD-Q4_K_XL.gguf", "m.q8_0.gguf", "M-F16.gguf", "M-Q4_K_S.gguf"]
TWINS = ["M-IQ4_XS.gguf", "M-MTP-IQ4_XS.gguf"]
COMPANIONS = ["mmproj-F16.gguf", "mtp-M-Q4_K_M.gguf", "MTP/M-Q8_0.gguf", "imatrix.gguf", "config.json"]


@pytest.fixture(autouse=True)
def published(hub):
    hub.files = {name: f"GGUF {name}".encode() for name in SPLIT + MODELS + TWINS + COMPANIONS}


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def refusal(name):
    with pytest.raises(ModelError) as caught:
        find_model(name, progress=False)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def fetched(stores):
    return sorted(path.read_text().removeprefix("GGUF ") for path in stores.cache.glob("*/snapshots/*/**/*.*"))


@pytest.mark.parametrize(
    ("suffix", "files", "tag"),
    [
        ("", ["M-Q4_K_M.gguf"], "Q4_K_M"),
        ("@v2", ["M-Q4_K_M.gguf"], "Q4_K_M"),
        (":Q8_0@v2", ["m.q8_0.gguf"], "Q8_0"),
        ("@v2:q4_k_xl", ["M-UD-Q4_K_XL.gguf"], "UD-Q4_K_XL"),
        (":ud-q4_k_m", ["M-UD-Q4_K_M.gguf"], "UD-Q4_K_M"),
        (":F16", ["M-F16.gguf"], "F16"),
        (":bf16", SPLIT, "BF16"),
        (":M-MTP-IQ4_XS.gguf", ["M-MTP-IQ4_XS.gguf"], "M-MTP-IQ4_XS"),
    ],
)
def test_only_the_named_quantisation_is_downloaded(stores, go_offline, suffix, files, tag):
    path = find_model(f"org/model{suffix}", weights=False, progress=False)
    assert path.read_text() == f"GGUF {files[0]}"
    assert fetched(stores) == files
    assert model_name(path) == f"org/model:{tag}"
    go_offline()
    assert find_model(f"org/model{suffix}") == find_model(f"org/model{suffix}", found=path) == path


def test_an_absent_or_ambiguous_tag_lists_what_there_is(hub, stores):
    assert refusal("org/model:Q4_K").endswith(
        "no Q4_K; write org/model:TAG with one of "
        "BF16, F16, M-IQ4_XS, M-MTP-IQ4_XS, Q4_K_M, Q4_K_S, UD-Q4_K_M, UD-Q4_K_XL, Q8_0"
    )
    assert refusal("org/model:iq4_xs").endswith(
        "several iq4_xs; write org/model:TAG with one of M-IQ4_XS, M-MTP-IQ4_XS"
    )
    assert "'org/other' is neither" in refusal("org/other:Q8_0")
    assert "no revision 'nope'" in refusal("org/model:Q8_0@nope")
    del hub.files[SPLIT[1]]
    assert f"lacks {SPLIT[1]}" in refusal("org/model:BF16")
    hub.files = {"config.json": b"{}", "model.safetensors": b""}
    assert "holds no GGUF model; drop ':Q8_0'" in refusal("org/model:Q8_0")
    assert fetched(stores) == []


def test_the_only_model_needs_no_tag_but_the_only_cached_one_does(hub, go_offline):
    find_model("org/model:Q8_0")
    hub.commit, hub.files = "b" * 40, {"m-mxfp4.gguf": b"GGUF", "mmproj-F16.gguf": b""}
    path = find_model("org/model@v2")
    go_offline()
    assert find_model("org/model@v2") == path
    assert "offline mode is on" in refusal("org/model")
    assert "(the cache has Q8_0)" in refusal("org/model:Q4_K_S")


def test_files_of_earlier_commits_serve_when_the_hub_does_not(hub):
    old = find_model("org/model:Q8_0")
    hub.commit = "b" * 40
    new = find_model("org/model")
    hub.requests.clear()
    assert find_model(f"org/model:Q8_0@{'a' * 40}") == old
    assert hub.requests == []
    hub.status = 503
    assert (find_model("org/model:Q8_0"), find_model("org/model")) == (old, new)


def test_a_fixed_file_is_fetched_and_a_lost_part_too(hub):
    (find_model("org/model:BF16").parent.parent / SPLIT[1]).resolve().unlink()
    assert (find_model("org/model:BF16").parent.parent / SPLIT[1]).exists()
    hub.commit, hub.files[SPLIT[0]] = "b" * 40, b"fixed"
    assert find_model("org/model:BF16").read_text() == "fixed"


def test_what_other_programs_have_cached_is_found(hub, go_offline):
    hub.has_tree = False
    paths = [huggingface_hub.hf_hub_download("org/model", name) for name in ("M-Q4_K_M.gguf", "config.json")]
    go_offline()
    assert str(find_model("org/model", weights=False)) == paths[0]


def test_safetensors_and_tokenizers_beside_gguf_files_stay_what_the_name_means(hub, go_offline):
    hub.files["tokenizer.json"] = b"{}"
    assert find_tokenizer("org/model").is_dir()
    assert find_model("org/model", weights=False).name == "M-Q4_K_M.gguf"
    hub.commit, hub.files["model.safetensors"] = "b" * 40, b"weights"
    folder = find_model("org/model")
    hub.commit = "c" * 40
    path = find_model("org/model:Q8_0")
    go_offline()
    assert (find_model("org/model"), find_model("org/model:Q8_0")) == (folder, path)
    assert folder.is_dir()


def test_local_files_and_folders(hub, tmp_path):
    folder = tmp_path / "quants"
    for name in [*SPLIT, "M-Q4_K_M.gguf", *COMPANIONS]:
        write(folder / name)
    assert find_model(folder / SPLIT[1]) == find_model(f"{folder}:bf16") == find_model(folder / "BF16")
    assert find_model(folder / "BF16") == folder / SPLIT[0]
    assert find_model(folder) == folder / "M-Q4_K_M.gguf"
    assert model_name(find_model(write(tmp_path / "blob"))) == str(tmp_path / "blob")
    assert "did you mean 'quants/M-Q4_K_M.gguf'?" in refusal("quants/M-Q4_K_N.gguf")
    assert "there is no file 'model.gguf'" in refusal("model.gguf")
    write(folder / "Other-Q8_0.gguf")
    assert "holds several models" in refusal(folder)
    (folder / SPLIT[0]).unlink()
    assert "lacks M-BF16-00001-of-00002.gguf" in refusal(folder / SPLIT[1])
    write(folder / "model.safetensors")
    assert find_model(folder) == folder
    assert hub.requests == []


@pytest.mark.parametrize(
    ("manifest", "names"),
    [
        ("library/qwen3/8b", ["qwen3:8b", "Qwen3:8B", "library/qwen3:8b", "registry.ollama.ai/library/qwen3:8b"]),
        ("user/model/q4", ["user/model:q4"]),
        ("hf.co/org/model/Q8_0", ["hf.co/org/model:Q8_0", "hf.co/org/model:q8_0"]),
        ("hf.co/org/model/latest", ["hf.co/org/model:latest", "hf.co/org/model"]),
        ("localhost:5000/me/model/latest", ["localhost:5000/me/model:latest", "localhost:5000/me/model"]),
    ],
)
def test_ollamas_names(hub, stores, manifest, names):
    blob = stores.pull(manifest, model=b"GGUF", license=b"MIT", projector=b"GGUF vision")
    assert {find_model(name) for name in names} == {blob}
    assert model_name(blob) == names[0]
    assert hub.requests == []


def test_a_name_without_a_tag_is_the_hubs_first(hub, stores, go_offline):
    blob = stores.pull("library/qwen3/latest", model=b"GGUF 1")
    namesake = stores.pull("org/model/latest", model=b"GGUF 2")
    hub.files = {"config.json": b"{}", "model.safetensors": b"weights"}
    assert find_model("qwen3") == blob
    assert find_model("org/model").is_dir()
    assert find_model("org/model:latest") == namesake
    go_offline()
    assert (find_model("qwen3"), find_model("org/model").is_dir()) == (blob, True)


def test_where_ollamas_store_is(stores, tmp_path, monkeypatch):
    shared = stores.pull("library/qwen3/8b", stores.service, model=b"GGUF")
    assert find_model("qwen3:8b") == shared
    assert refusal("qwen3:4b").endswith("run `ollama pull qwen3:4b`, or use qwen3:8b")
    assert refusal("qwen3").endswith("; or use qwen3:8b")
    chosen = stores.pull("library/qwen3/8b", tmp_path / "disk", model=b"GGUF")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "disk"))
    assert find_model("qwen3:8b") == chosen
    assert find_model("hf.co/org/model:Q8_0").name == "m.q8_0.gguf"


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ({"model": b"GGUF", "adapter": b"LoRA"}, "has an ADAPTER"),
        ({"tensor": b"weights"}, "format for MLX"),
        ({"model": b"GGUF", "steering": b"vector"}, "unknown kind 'steering'"),
        ({}, "Ollama's cloud"),
    ],
)
def test_layers_that_cannot_be_honoured(stores, layers, cause):
    stores.pull("library/m/1b", **layers)
    assert cause in refusal("m:1b")


@pytest.mark.parametrize(
    "manifest", [b"", b"[]", b'{"layers": 3}', b'{"layers": [{"mediaType": "model", "digest": ".."}]}']
)
def test_damaged_manifests(stores, manifest):
    stores.pull("library/m/1b", model=b"GGUF").unlink()
    assert "lacks its weights" in refusal("m:1b")
    write(stores.ollama / "manifests/registry.ollama.ai/library/m/1b", manifest)
    assert refusal("m:1b").endswith("run `ollama pull m:1b`")


def test_lm_studios_copy_saves_a_download(hub, stores, tmp_path):
    path = write(stores.lm_studio / "org/model/M-Q4_K_M.gguf")
    write(stores.lm_studio / "org/model" / SPLIT[0])
    assert find_model("org/model:q4_k_m") == find_model("org/model") == path
    assert model_name(path) == "org/model:Q4_K_M"
    assert fetched(stores) == []
    assert stores.cache in find_model("org/model:BF16").parents  # LM Studio's lacks a part.
    assert stores.cache in find_model("org/model:Q4_K_M@main").parents
    hub.files = {"M-MXFP4.gguf": b"GGUF"}
    assert write(stores.lm_studio / "org/model/M-MXFP4.gguf") == find_model("org/model")
    moved = write(tmp_path / "disk/me/mine/mine.gguf")
    write(stores.home / ".lmstudio-home-pointer", f"{tmp_path / 'studio'}\n".encode())
    write(tmp_path / "studio/settings.json", json.dumps({"downloadsFolder": str(tmp_path / "disk")}).encode())
    assert find_model(model_name(moved)) == moved


@pytest.mark.parametrize(
    "name",
    ["qwen3:0.6b", "qwen3:8b", "org/model:Q8_0", "org/model:Q8_0@v2", "hf.co/org/model:F16", "small.gguf", "a,b=c"],
)
def test_drafts_are_named_the_same_way(tmp_path, name):
    write(tmp_path / "a,b=c")
    assert read_draft_option(name).models == [ModelChoice(name)]
    assert read_draft_option(f"{name}:tree=true,sample=false").models == [ModelChoice(name, tree=True, sample=False)]


def test_a_bare_draft_is_a_drafter_or_ollamas(stores):
    for name in ("ngram", "smol"):
        stores.pull(f"library/{name}/latest", model=b"GGUF")
    assert read_draft_option("smol:tree=true").models == [ModelChoice("smol:latest", tree=True)]
    assert read_draft_option("ngram").models == []
    for text, remedy in [("ngam", "did you mean 'ngram'"), ("qwen3:8b,tree=true", "write qwen3:8b:tree=true")]:
        with pytest.raises(OptionError, match=remedy):
            read_draft_option(text)


@pytest.mark.parametrize("tag", [None, "q4_k_m", "coder-q4_k_m"])
def test_a_quantisation_that_is_there_whole_and_in_parts(tag):
    names = ["coder-q4_k_m.gguf", "coder-q8_0.gguf", *gguf_names.parts("coder-q4_k_m-00001-of-00002.gguf")]
    assert gguf_names.choose("org/coder", names, tag) == "coder-q4_k_m.gguf"
