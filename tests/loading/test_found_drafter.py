import itertools
import json
import logging
import re
import socket

import pytest
import torch

from sooner import LLM, OptionError, SamplingParams
from sooner.cli.main import execute
from sooner.drafters.neural.draft_model import DraftModel
from sooner.loading import budget, partners
from sooner.loading.assembly import assemble
from sooner.loading.sharing import Sharing
from sooner.options import Options
from sooner.system import hardware
from sooner.weights.room import WORKING_BYTES
from support.gguf_models import convert, save
from support.learned import save_drafter
from support.tiny import save_tiny_model

WEIGHTLESS = ["prediction", "suffix", "recycle"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Folders, with GGUF files beside them."""
    root = tmp_path_factory.mktemp("made")
    save_tiny_model(root / "Large-8B", num_hidden_layers=8)
    save_tiny_model(root / "small", num_hidden_layers=1, hidden_size=32, intermediate_size=64)
    save_tiny_model(root / "medium", num_hidden_layers=3, hidden_size=32)
    save(root / "large.gguf", *convert(root / "Large-8B"))
    metadata, tensors = convert(root / "small")
    save(root / "small.gguf", metadata, tensors)
    save(root / "other.gguf", metadata | {"tokenizer.ggml.tokens": metadata["tokenizer.ggml.tokens"][::-1]}, tensors)
    return root


@pytest.fixture
def load(made, stores, monkeypatch):
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: attempts.append("look-up"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: attempts.append("connection"))
    yield lambda model=made / "Large-8B", **options: LLM(model, threads=1, **options)
    assert not attempts


def found_by(llm):
    names = list(llm._engine.speculator.ensemble.names)
    assert names[:3] == WEIGHTLESS
    return names[3:]


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_is_as_if_the_best_small_model_had_been_named(load, stores, made):
    for name in ("Large-8B", "medium", "small"):
        stores.download(f"org/{name}", made / name)
    llm, params = load(draft_tokens=4), SamplingParams(seed=1, max_tokens=24, ignore_eos=True)
    assert found_by(llm) == ["small"]
    named = load(draft=made / "small").settings  # Only its cache counts as part of the pool.
    assert re.sub(r"\(.{1,9} GB\)", "", llm.settings) == re.sub(r"\(.{1,9} GB\)", "", named)
    [reply], [plain] = llm.generate("Hello", params), load(draft="none").generate("Hello", params)
    assert reply.token_ids == plain.token_ids
    assert reply.stats.drafted_by["small"]
    assert found_by(load(made / "large.gguf")) == ["small"]
    assert found_by(load(made / "medium")) == []


def test_where_it_does_not_search(load, stores, made, monkeypatch):
    stores.download("org/small", made / "small")
    for options in ({"draft": "auto:search=false"}, {"verifier": "rejection"}, {"backend": "reference"}):
        assert found_by(load(**options)) == []
    assert found_by(load(draft=made / "medium")) == ["medium"]
    assert load(draft="suffix").settings.endswith("drafters: suffix")
    monkeypatch.setenv("SOONER_DRAFT_SEARCH", "0")
    assert (found_by(load()), found_by(load(draft="auto:search=true"))) == ([], ["small"])


def test_what_cannot_be_used_is_passed_over(load, stores, made, tmp_path, monkeypatch, caplog):
    small, file = files_of(made / "small"), (made / "small.gguf").read_bytes()
    remote = json.loads(small["config.json"]) | {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    stores.download("org/remote", small | {"config.json": json.dumps(remote).encode(), "own.py": b"raise SystemExit"})
    stores.download("org/cut", small | {"model.safetensors": small["model.safetensors"][:-9]})
    stores.download("org/odd", small | {"config.json": b'{"vocab_size": "many"}'})
    stores.download("org/untokenized", {name: one for name, one in small.items() if name != "tokenizer.json"})
    eagle = files_of(save_drafter(tmp_path / "eagle", "eagle"))
    stores.download("org/pickled", {"config.json": eagle["config.json"], "pytorch_model.bin": b"never opened"})
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a pickle was opened"))
    stores.pull("library/cut/1m", model=file[:-99])
    stores.pull("library/empty/1m", model=b"")
    stores.pull("library/other/1m", model=(made / "other.gguf").read_bytes())
    assert (found_by(load()), caplog.messages) == ([], [])
    stores.pull("library/whole/1m", model=file)
    assert found_by(load()) == ["whole:1m"]


def test_heads_are_told_apart_by_their_names(load, stores, made, tmp_path, capsys):
    declared = {"speculators_config": {"verifier": {"name_or_path": "org/Other-8B"}}}
    stores.download("org/foreign", save_drafter(tmp_path / "foreign", "eagle", **declared))
    stores.download("org/Large-8B-misfit", save_drafter(tmp_path / "misfit", "dflash", num_target_layers=9))
    assert found_by(load()) == []
    stores.download("org/unnamed", head := save_drafter(tmp_path / "head", "dflash"))
    assert found_by(load()) == ["unnamed"]
    stores.download("org/small", made / "small")
    assert found_by(load()) == ["small"]
    stores.download("org/DFlash-8b-LARGE", head)
    assert execute(["check", str(made / "Large-8B"), "--threads", "1", "--max-tokens", "3"]) == 0
    assert "First guesses of DFlash-8b-LARGE" in capsys.readouterr().out


def test_one_that_fails_while_loading_leaves_nothing_behind(load, stores, made, tmp_path, monkeypatch, caplog):
    def start():
        assembly = assemble(made / "Large-8B", Options(threads=1), sharing := Sharing())
        return assembly.settings, sharing.bytes

    without = start()
    stores.download("org/Large-8B-eagle", save_drafter(tmp_path / "head", "eagle", {"d2t": -torch.arange(130)}))
    assert start() == without
    [line] = caplog.messages
    assert line.startswith("the drafter org/Large-8B-eagle is left out: ")
    stores.download("org/small", made / "small")
    assert found_by(load()) == ["small"]
    monkeypatch.setattr(DraftModel, "attach", lambda *_: bytearray(2**62))
    assert found_by(llm := load()) == []
    assert llm.generate("Hello", SamplingParams(max_tokens=3, ignore_eos=True))[0].stats.output_tokens == 3


@pytest.mark.parametrize(
    ("room", "options", "fits"),
    [
        (10**7, {"kv_cache_gb": 0.001}, True),
        (1_100_000, {"kv_cache_gb": 0.001}, False),
        (1_150_000, {"max_model_len": 512}, False),
        (1_500_000, {}, True),
    ],
)
def test_it_takes_no_context_and_no_pool_that_was_asked_for(
    load, stores, made, monkeypatch, caplog, room, options, fits
):
    free = [10**9, WORKING_BYTES + room] * 2  # Before and after the weights are read.
    monkeypatch.setattr(hardware, "available_memory", lambda: free.pop(0))
    without = load(**options)
    stores.download("org/small", made / "small")
    llm = load(**options)
    assert (found_by(llm), llm.max_model_len) == (["small"] * fits, without.max_model_len)
    assert llm.settings.startswith(without.settings) or not options
    assert ["org/small is left out: there is no room" in line for line in caplog.messages] == [True] * (not fits)


def test_a_recurrent_model_keeps_its_batch():
    cost, options, available = budget.PageCost(10**4, state_bytes=10**6), Options(), WORKING_BYTES + 10**8
    pools = budget.size_pools(cost, 1000, available, options)
    assert pools.batch(options) < options.max_batch
    assert budget.make_room(pools, cost, 0, available, options, budget.Demand(10**6, 10**3, 10**5)) == pools
    assert budget.make_room(pools, cost, 0, available, options, budget.Demand(10**6, 10**3, 10**6)) is None


def test_a_missing_partner_is_suggested(load, stores, made, monkeypatch, caplog):
    monkeypatch.setattr(partners, "_PARTNERS", [partners.Partner("large", (259,), "org/medium", 55_000)])
    caplog.set_level(logging.WARNING)
    load(progress=False)
    load()
    stores.download("org/small", made / "small")
    stores.download("org/medium-GGUF", made / "medium")
    assert found_by(load()) == ["medium-GGUF"]
    [line] = caplog.messages
    assert line.endswith("--draft org/medium")


@pytest.mark.parametrize(
    ("name", "vocab_size", "partner"),
    [
        ("bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:Q4_K_M", 128_256, "meta-llama/Llama-3.2-1B-Instruct"),
        ("meta-llama/Meta-Llama-3-8B-Instruct", 128_256, None),
        ("qwen3:8b", 151_936, "Qwen/Qwen3-0.6B"),
        ("Qwen/Qwen2.5-3B-Instruct@v2", 151_936, "Qwen/Qwen2.5-0.5B-Instruct"),
        ("models/gemma-4-26B-A4B-it-UD-Q4_K_XL.gguf", 262_144, "google/gemma-4-26B-A4B-it-assistant"),
        ("Qwen/Qwen3-8B", 32_000, None),
    ],
)
def test_known_partners(name, vocab_size, partner):
    assert getattr(partners.find_partner(name, vocab_size), "name", None) == partner


def test_a_benchmark_tries_the_candidates(load, stores, made, tmp_path, capsys):
    for name in ("medium", "small"):
        stores.download(f"org/{name}", made / name)
    (prompts := tmp_path / "prompts.jsonl").write_text('{"prompt": "Hello"}\n')
    flags = ["--threads", "1", "--max-tokens", "4", "--repeats", "1", "--concurrency", "1", "--json"]
    assert execute(["bench", str(made / "Large-8B"), str(prompts), *flags]) == 0
    last = {arm["name"]: arm["settings"].split()[-1] for arm in json.loads(capsys.readouterr().out)["arms"]}
    expected = {"--draft auto": "small", "--draft auto:search=false": "recycle", "--draft org/medium": "medium"}
    assert last.items() >= expected.items()


@pytest.mark.parametrize(("page_bytes", "least"), [(200, 1.0), (800, 0.8)])
def test_the_default_pool_yields_only_what_free_memory_cannot_give(page_bytes, least):
    cost, available, options = budget.PageCost(1000), WORKING_BYTES + 10**7, Options()
    pools = budget.size_pools(cost, 8192, available, options)
    kept = budget.make_room(pools, cost, 0, available, options, budget.Demand(10**5, page_bytes))
    assert least <= kept.pages / pools.pages <= 1


@pytest.mark.parametrize("kind", ["medium", "head"])
@pytest.mark.parametrize("options", [{"kv_cache_gb": 0.0004}, {}])
def test_a_named_drafter_that_shortens_the_context_comes_with_a_remedy(
    load, made, tmp_path, monkeypatch, caplog, kind, options
):
    draft = (
        made / kind
        if kind == "medium"
        else f"{save_drafter(tmp_path / 'head', 'eagle')}:layers=[2,4,5],rope_theta=10000"
    )
    free = itertools.cycle([10**9, WORKING_BYTES + (10**7 if options else 2_000_000)])
    monkeypatch.setattr(hardware, "available_memory", lambda: next(free))
    without, shortened = (load(draft=one, **options).max_model_len for one in ("suffix", draft))
    [line] = caplog.messages
    assert line.startswith(f"with the drafter {kind}, the context is {shortened} tokens instead of ")
    remedy = {name: json.loads(value) for name, value in re.findall(r"(\w+) to ([\d.]+)", line)}
    assert load(draft=draft, **options | remedy).max_model_len >= without > shortened
    assert caplog.messages == [line]


def test_a_context_that_only_the_drafter_prevents_is_blamed_on_it(load, made):
    options = {"kv_cache_gb": 0.0004}
    options["max_model_len"] = load(draft="suffix", **options).max_model_len
    with pytest.raises(OptionError, match=r"lower max_model_len, or go without the drafter medium$"):
        load(draft=made / "medium", **options)
