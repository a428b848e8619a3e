import errno
import json
import os
import shutil

import pytest
import safetensors.numpy

from sooner import LLM, FileError, SamplingParams
from sooner.drafters import store as store_module


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def accepted(model, store):
    """Starts an engine, answers one request and shuts down."""

    def restart(draft="suffix", cache_salt=None, **options):
        with LLM(**{"model": model, "draft_store": store} | options, draft=draft, draft_tokens=8, threads=1) as llm:
            params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True, cache_salt=cache_salt)
            return llm.generate("Once upon a time", params)[0].stats.accepted_tokens

    return restart


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def test_nothing_is_kept_unless_asked(accepted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert accepted(draft_store=None) == accepted(draft_store=None)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("draft", ["suffix", "recycle"])
def test_learning_carries_over_within_a_salt(accepted, store, draft):
    cold = accepted(draft, "tenant-a")
    assert accepted(draft, "tenant-b") == accepted(draft) == cold
    assert accepted(draft, "tenant-a") > cold + 5
    assert b"tenant-a" not in contents(store)[f"{draft}.safetensors"]
    assert store.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_a_damaged_store_is_set_aside(accepted, store, caplog, damage):
    cold = accepted()
    path = store / "suffix.safetensors"
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert accepted() == cold
    assert "is damaged" in caplog.text
    assert contents(store)["suffix.safetensors.set-aside-1"] == damaged


def test_another_tokenizers_store_is_refused_and_untouched(accepted, model, store, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"].update(a=98, b=97)
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    accepted()
    before = contents(store)
    with pytest.raises(FileError, match="another tokenizer"):
        accepted(model=other)
    assert contents(store) == before


def test_a_later_format_is_refused_and_untouched(accepted, store, monkeypatch):
    with monkeypatch.context() as later_release:
        later_release.setattr(store_module, "FORMAT", "2")
        accepted()
    before = contents(store)
    with pytest.raises(FileError, match="upgrade Sooner"):
        accepted()
    assert contents(store) == before


def test_a_failed_save_leaves_the_old_file(accepted, store, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    accepted()
    before = contents(store)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(FileError, match="free some space"):
        accepted()
    assert contents(store) == before


@pytest.mark.parametrize("draft", ["suffix:shared=false", "none"])
def test_drafters_that_keep_nothing_leave_the_store_alone(accepted, store, caplog, draft):
    accepted()
    before = contents(store)
    accepted(draft)
    assert contents(store) == before
    assert "the draft store is not used" in caplog.text


def test_a_relative_folder_stays_where_it_was_opened(model, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with LLM(model, draft="suffix", draft_store=store.name, threads=1) as llm:
        monkeypatch.chdir(store)
        llm.generate("Once", SamplingParams(max_tokens=4, ignore_eos=True))
    assert list(contents(store)) == ["suffix.safetensors"]


def test_a_corpus_is_stored_once(model, store, tmp_path):
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text('{"prompt": "a", "response": "first"}\n{"prompt": "b", "response": "second"}\n')
    for _ in range(2):
        LLM(model, draft=f"suffix:corpus={corpus}", draft_store=store, threads=1).close()
    assert safetensors.numpy.load_file(store / "suffix.safetensors")["tokens"].tolist() == list(b"firstsecond")


def test_a_missing_corpus_is_noticed_before_the_weights(model, tmp_path):
    weightless = shutil.copytree(model, tmp_path / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(FileError, match=r"absent\.txt"):
        LLM(weightless, draft=f"suffix:corpus={tmp_path}/absent.txt")
