"""What `sooner serve` makes of its own flags and of vLLM's, up to loading the model."""

import re
import shlex
import socket
import sys
from pathlib import Path

import pytest

from sooner.cli import serve
from sooner.cli.vllm_flags import translate
from sooner.errors import ModelError
from sooner.server.replicas.cluster import joining
from sooner.speculation.draft_choices import read_draft_option
from sooner.speculation.setup import read_verifier_option


@pytest.fixture
def flags(sooner, monkeypatch):
    """The result, with the model and the engine's options if it came to loading."""

    def invoke(line):
        def open_engine(model, engine):
            opened.update(engine, model=model)
            raise ModelError("stopped; as planned")

        opened = {}
        monkeypatch.setattr(serve, "open_engine", open_engine)
        return sooner("serve", "--port", 0, *shlex.split(line)), opened

    return invoke


@pytest.mark.parametrize("module", ["sql=org/sql", '{"name": "sql", "path": "org/sql"}'])
def test_vllms_one_adapter_is_served_under_its_name_alone(module):
    given = ["org/model", "-q", "awq_marlin", "--served-model-name", "base", "--enable-lora", "--lora-modules", module]
    assert translate([*given, "--max-lora-rank", "64"]) == ["org/model", "--lora=org/sql", "--served-model-name=sql"]


def test_a_pasted_vllm_line(flags):
    result, opened = flags(
        "org/model --served-model-name a b --api-key secret-1 secret-2 --max_model_len 8K --max-num-seqs=16 -tp 1 "
        "--gpu-memory-utilization 0.9 --dtype float32 --trust-remote-code --enable-prefix-caching "
        "--revision v2 --seed -3 -O3 --limit-mm-per-prompt.image 0 -q --kv-cache-dtype int8 "
        "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 --kv-cache-memory-bytes 2g "
        "--speculative-config.method ngram --speculative-config.num_speculative_tokens 5"
    )
    assert opened == {
        "model": "org/model@v2",
        "max_model_len": 8192,
        "max_batch": 16,
        "tensor_parallel": 1,
        "weights": "float32",
        "seed": -3,
        "kv_cache_gb": 2,
        "kv_cache_dtype": "int8",
        "draft": ["prediction", "ngram"],
        "max_draft_tokens": 5,
        "chunk_size": 64,
    }
    assert "--gpu-memory-utilization is ignored: --kv-cache-gb" in result.err
    assert "secret" not in result.err
    assert (
        flags("--api-key key org/model")[1]["model"]
        == flags("--model org/model --enforce-eager")[1]["model"]
        == flags("--api-key one two --model org/model")[1]["model"]
        == "org/model"
    )


@pytest.mark.parametrize(
    ("config", "more", "drafters", "verifier"),
    [
        (
            '"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4',
            "--draft recycle",
            ["recycle", "prediction", "ngram"],
            "Match",
        ),
        (
            '"method": "suffix", "suffix_decoding_max_cached_requests": 0',
            "--draft org/small",
            ["suffix", "prediction", "recycle"],
            "Match",
        ),
        ('"model": "org/small", "num_speculative_tokens": 3', "", ["prediction", "suffix", "recycle"], "Match"),
        ('"method": "ngram"', "--draft qwen3:0.6b", ["ngram", "prediction", "suffix", "recycle"], "Match"),
        ('"model": "org/small", "draft_sample_method": "probabilistic"', "", [], "Rejection"),
        ('"model": "org/small", "rejection_sample_method": "block"', "", [], "Block"),
        (
            '"method": "ngram", "rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [0.9, 0.5]',
            "",
            ["prediction", "ngram"],
            "Synthetic",
        ),
    ],
)
def test_speculative_config(flags, config, more, drafters, verifier):
    _, opened = flags(f"org/model --speculative-config '{{{config}}}' {more}")
    chosen = read_verifier_option(opened.get("verifier", "match"))
    choices = read_draft_option(opened["draft"], takes_samples=chosen.takes_samples)
    assert ([drafter.name for drafter in choices.drafters], type(chosen).__name__) == (drafters, f"{verifier}Verifier")
    assert [choice.model for choice in choices.models] == [
        name for name in ("org/small", "qwen3:0.6b") if name in config + more
    ]


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("--quantization bitsandbytes", "--weights int8"),
        ("-q fp8", "--weights int8"),
        ("--data-parallel-size 4", "--replicas"),
        ("--enable-lora --lora-modules a=org/a b=org/b", "one adapter"),
        ("--lora-modules org/a", "NAME=PATH"),
        ("--api-key ''", "key is empty"),
        ("--tool-call-parser jamba", "hermes"),
        ("--speculative-config {", "not valid JSON"),
        ("""--speculative-config '{"method": "medusa"}'""", "'medusa' is not available"),
        ("""--speculative-config '{"method": "ngram", "num_speculative_token": 2}'""", "did you mean"),
        ("""--override-generation-config '{"temperature": -1}'""", "temperature"),
        ("--record /dev/null/file", "cannot record"),
        ("--ssl-certfile absent.pem", "certificate"),
        ("--max-model-len long", "--max-model-len"),
        ("--replicas 0", "--replicas must be"),
        ("--replicas 2 --max-batch 0", "max_batch must be"),
        ("--replicas 2 --device cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("--ray-address auto", "needs --replicas"),
    ],
)
def test_refusals(flags, line, phrase):
    result, opened = flags(f"org/model {line}")
    result.assert_refused(phrase)
    assert not opened


def test_a_port_in_use_is_noticed_before_loading(flags):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result, opened = flags(f"org/model --port {taken.getsockname()[1]}")
    result.assert_refused("cannot listen", "--port")
    assert not opened


def test_a_cluster_names_the_extra_that_it_needs(flags, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    flags("org/model --replicas 2 --ray-address auto")[0].assert_refused("pip install 'ray[serve]")


def test_what_replicas_cannot_use_is_noticed_before_ray_starts(flags, monkeypatch):
    monkeypatch.setattr(joining, "check_installed", lambda: None)
    monkeypatch.setitem(sys.modules, "ray", None)  # Importing it fails.
    with socket.socket() as deaf, socket.create_server(("127.0.0.1", 0)) as taken:
        deaf.bind(("127.0.0.1", 0))
        for line, phrase in {
            f"--port {taken.getsockname()[1]}": "cannot listen",
            f"--ray-address 127.0.0.1:{deaf.getsockname()[1]}": "cannot reach Ray",
            "--ray-address ray://127.0.0.1": "HOST:PORT",
        }.items():
            assert phrase in flags(f"org/model --replicas 2 {line}")[0].err
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    assert "need 4 GPUs, and there are 3" in flags("org/model --replicas 2 --tensor-parallel 2")[0].err


def test_the_docs_name_every_flag(sooner):
    docs = "".join((Path(__file__).parents[2] / "docs" / name).read_text() for name in ("reference.md", "server.md"))
    assert not [flag for flag in re.findall(r"--[a-z-]+[a-z]\b", sooner("serve", "--help").out) if flag not in docs]
