"""A hit in the KV store gives the bits that computing would, and anything that could change them misses."""

import json
import os
import random
import shutil
from dataclasses import replace

import pytest
import torch

from sooner import OptionError
from sooner.backends.variants import VARIANT_VARIABLE, variant_names
from sooner.cache.paging import Paging
from sooner.cache.states import StatePaging
from sooner.cache.windows import WindowPaging
from sooner.cli.main import execute
from sooner.models.registry import families
from support.engines import Adversary
from support.gguf_models import convert, save
from support.kv_store import PARAMS, PROMPT, STORED, answer, bits, entries, prompt_of, start
from support.learned import KINDS, record_drafts, save_drafter
from support.lora import save_adapter
from support.tiny import save_tiny_model

FAMILIES = ("llama", "gemma3_text", "mistral", "qwen3_5_text", "lfm2", "qwen4_exp_text")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    for kind in FAMILIES:
        settings = {} if kind == "llama" else next(iter(families()[kind][0].samples.values()))
        window = {"sliding_window": 40} if kind in ("gemma3_text", "mistral") else {}
        save_tiny_model(root / kind, kind, **settings | window | {"max_position_embeddings": 512})
    return root


@pytest.mark.parametrize(
    ("kind", "options", "paging"),
    [
        ("llama", {}, Paging),
        ("llama", {"kv_cache_dtype": "int8", "weights": "int8"}, Paging),
        ("gemma3_text", {}, WindowPaging),
        ("gemma3_text", {"chunk_size": 512}, Paging),
        ("mistral", {}, WindowPaging),
        ("qwen3_5_text", {}, StatePaging),
        ("lfm2", {"kv_cache_dtype": "int8"}, StatePaging),
        ("qwen4_exp_text", {}, StatePaging),
    ],
)
def test_a_conversation_goes_on_after_each_restart(models, tmp_path, caplog, kind, options, paging):
    model = models / kind
    with start(model, None, **options) as llm:
        assert type(llm._engine.scheduler.paging) is paging
        [first] = llm.generate(PROMPT, PARAMS)
        turn = PROMPT + first.token_ids + prompt_of(1, 30)
        [second] = llm.generate(turn, replace(PARAMS, cache_salt="afresh"))
    for prompt, expected, cached in ((PROMPT, first, 0), (PROMPT, first, STORED), (turn, second, 208)):
        reply = answer(model, tmp_path, prompt, **options)
        assert (reply.stats.cached_tokens, bits(reply)) == (cached, bits(expected))
    assert not caplog.records


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text"])
def test_where_stored_texts_have_parted_the_next_one_hits(models, tmp_path, kind):
    prompts = [PROMPT[:130] + prompt_of(seed, 120) for seed in (1, 2, 3)]
    replies = [answer(models / kind, tmp_path, prompt) for prompt in prompts]
    assert [reply.stats.cached_tokens for reply in replies] == [0, 0, 128]
    assert bits(replies[2]) == bits(answer(models / kind, None, prompts[2]))


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text"])
def test_random_traffic_through_a_small_pool(models, tmp_path, monkeypatch, kind):
    """Pages are reused, reads take several steps, and accepted branches move within their pages."""
    monkeypatch.setattr("sooner.engine.scheduler.READ_SECONDS", 0)
    monkeypatch.setattr("sooner.engine.scheduler.LONE_READ_SECONDS", 0)
    rng = random.Random(0)
    prompts = [prompt_of(rng.randrange(4), rng.randrange(20, 200)) + prompt_of(seed, 9) for seed in range(16)]
    params = [replace(PARAMS, seed=seed) for seed in range(32)]
    with start(models / kind, None) as llm:
        expected = llm.generate(prompts, params[:16])
        prompts += [reply.prompt_token_ids + reply.token_ids for reply in expected]
        expected += llm.generate(prompts[16:], params[16:])
        decoder = llm._engine.model
        size = (24 * decoder.page_bytes + 6 * decoder.state_bytes + 64 * decoder.guess_bytes) / 1e9
    cached = []
    for _ in range(2):
        drafter = Adversary(expected)
        with start(models / kind, tmp_path, kv_cache_gb=size, max_model_len=256, draft=drafter, draft_tokens=8) as llm:
            replies = llm.generate(prompts, params)
            llm._engine.scheduler.paging.audit([])
        assert list(map(bits, replies)) == list(map(bits, expected))
        assert sum(reply.stats.accepted_tokens for reply in replies) > 50
        cached.append(sum(reply.stats.cached_tokens for reply in replies))
    assert cached[1] > max(cached[0], 0.8 * sum(map(len, prompts)))


def test_a_request_waits_for_a_slot_beside_its_snapshot(models, tmp_path, monkeypatch):
    monkeypatch.setattr("sooner.loading.budget._state_slots", lambda *_: 4)
    cold = answer(models / "qwen3_5_text", tmp_path)
    with start(models / "qwen3_5_text", tmp_path) as llm:
        scheduler, held = llm._engine.scheduler, []
        scheduler.paging.side_pool.grow(held, 3 * 16)  # As other requests' states and sources would.
        llm._engine.add(request := llm._engine.prepare(PROMPT, PARAMS))
        while llm._engine.step() or scheduler.running:
            pass
        assert list(scheduler.waiting) == [request]
        scheduler.paging.side_pool.shrink(held, 0)
        while not llm._engine.is_idle:
            llm._engine.step()
        scheduler.paging.audit([])
    assert (request.stats.cached_tokens, bits(request.reply)) == (STORED, bits(cold))


def test_requests_with_one_prompt_read_it_once(models, tmp_path, monkeypatch):
    answer(models / "qwen3_5_text", tmp_path)
    reads, readv = [], os.readv
    monkeypatch.setattr(os, "readv", lambda *arguments: reads.append(1) or readv(*arguments))
    with start(models / "qwen3_5_text", tmp_path) as llm:
        replies = llm.generate(PROMPT, replace(PARAMS, n=3))
    assert ([reply.stats.cached_tokens for reply in replies], len(reads)) == ([STORED] * 3, 12 + 1)


@pytest.mark.parametrize("kind", ["eagle", "dflash", "qwen3_5_text", "llama"])
def test_drafters_guess_after_a_hit_as_they_do_without(models, tmp_path, kind):
    target = tmp_path / "target"
    save_tiny_model(target, num_hidden_layers=8)
    drafter = save_drafter(tmp_path / "drafter", kind) if kind in KINDS else models / kind
    answer(target, tmp_path / "store")  # These pages lack the hidden states that a learned drafter reads.
    runs = []
    for store in (None, tmp_path / "store", tmp_path / "store"):
        with start(target, store, draft=["none", drafter], draft_tokens=48, kv_cache_gb=0.05) as llm:
            trees = record_drafts(llm)
            [reply] = llm.generate(PROMPT, PARAMS)
        runs.append((bits(reply), trees, reply.stats.accepted_tokens))
    assert runs[0] == runs[1] == runs[2]
    assert reply.stats.cached_tokens == STORED
    assert reply.stats.accepted_tokens > 0


def test_a_prompt_that_is_scored_is_computed(model, tmp_path):
    answer(model, tmp_path)
    reply = answer(model, tmp_path, params=replace(PARAMS, prompt_logprobs=0))
    assert (reply.stats.cached_tokens, len(reply.prompt_logprobs)) == (0, len(PROMPT))


def test_options_that_change_bits_miss_and_others_hit(model, tmp_path):
    def cached(**options):
        return answer(model, tmp_path, **options).stats.cached_tokens

    assert cached() == 0
    assert cached(threads=2, chunk_size=7, kv_cache_gb=0.02, max_model_len=300, draft="ngram") == STORED
    salted = {"params": replace(PARAMS, cache_salt="another tenant")}
    for options in ({"weights": "int8"}, {"weights": "int16"}, {"kv_cache_dtype": "int8"}, salted):
        assert (cached(**options), cached(**options)) == (0, STORED)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sooner.loading.kv_store._build", lambda: "a later release"),
        ("sooner.system.hardware.processor_name", lambda: "another processor"),
        ("sooner.cache.disk.shelf.FORMAT", 2),
        ("torch.__version__", "99.0"),
    ],
)
def test_other_arithmetic_misses(model, tmp_path, monkeypatch, name, value):
    answer(model, tmp_path)
    monkeypatch.setattr(name, value)
    assert answer(model, tmp_path).stats.cached_tokens == 0


def test_each_kernel_variant_has_its_own_entries(model, tmp_path, monkeypatch):
    for name in variant_names():
        monkeypatch.setenv(VARIANT_VARIABLE, name)
        assert [answer(model, tmp_path).stats.cached_tokens for _ in range(2)] == [0, STORED]


@pytest.mark.parametrize("kind", ["safetensors", "gguf", "adapter"])
def test_one_changed_bit_of_the_weights_misses_whatever_the_date(tmp_path, kind):
    module = save_tiny_model(model := tmp_path / "model", dtype=torch.bfloat16, intermediate_size=512)
    file, options = model / "model.safetensors", {}
    if kind == "gguf":
        save(file := tmp_path / "model.gguf", *convert(model))
        model = file
    if kind == "adapter":
        answer(model, tmp_path / "store")
        save_adapter(module, tmp_path / "adapter")
        file, options = tmp_path / "adapter/adapter_model.safetensors", {"lora": tmp_path / "adapter"}
    cold, stored = (answer(model, tmp_path / "store", **options) for _ in range(2))
    assert (cold.stats.cached_tokens, stored.stats.cached_tokens, bits(stored)) == (0, STORED, bits(cold))
    before = file.stat()
    with file.open("r+b") as opened:
        [byte] = os.pread(opened.fileno(), 1, place := before.st_size // 8 * 4)
        os.pwrite(opened.fileno(), bytes([byte ^ 1]), place)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert answer(model, tmp_path / "store", **options).stats.cached_tokens == 0


def test_another_rope_misses(model, tmp_path):
    answer(model := shutil.copytree(model, tmp_path / "model"), tmp_path / "store")
    config = json.loads((model / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 2
    (model / "config.json").write_text(json.dumps(config))
    assert answer(model, tmp_path / "store").stats.cached_tokens == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "transformers"}, "kv_store needs the native decoder"),
        ({"backend": "reference"}, "kv_store needs exact arithmetic"),
        ({"tensor_parallel": 2}, "kv_store does not work with tensor_parallel"),
        ({"kv_store_gb": 0}, "kv_store_gb must be a number above 0"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_made(model, tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        start(model, tmp_path / "store", **options)
    assert not (tmp_path / "store").exists()


def test_a_gpu_a_file_and_a_limit_without_a_store_are_refused(model, monkeypatch, tmp_path):
    for store, options, message in (
        (model / "config.json", {}, "to be a folder of your own"),
        ("", {}, "kv_store must be a folder"),
        (None, {"kv_store_gb": 1}, "give kv_store a folder"),
    ):
        with pytest.raises(OptionError, match=message):
            start(model, store, **options)
    monkeypatch.setattr("sooner.loading.assembly.choose_device", lambda *_: torch.device("cuda", 0))
    with pytest.raises(OptionError, match="the GPU back end lacks kv_store"):
        start(model, tmp_path)


def test_run_uses_the_store_and_measurements_do_not(model, tmp_path, capsys):
    (prompts := tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "word " * 20}))
    flags = [str(model), "--threads=1", "--max-tokens=3", f"--kv-store={tmp_path}", "--kv-store-gb=0.5"]
    assert execute(["check", *flags]) == 0
    assert execute(["bench", *flags, str(prompts)]) != 0
    assert "drop --kv-store" in capsys.readouterr().err
    assert not entries(tmp_path)
    assert execute(["run", *flags, "word " * 20]) == 0
    assert f"KV store {tmp_path} (up to 0.5 GB)" in " ".join(capsys.readouterr().err.split())
    assert entries(tmp_path)
