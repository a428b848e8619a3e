"""Same text at the size of Qwen3-8B where there is a GPU, and the benchmark's own working."""

import random

import pytest
import random_models
import torch

from sooner import LLM, SamplingParams
from sooner.models import gpu_check
from support.engines import Adversary


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU with 24 GB")
def test_same_text_in_bfloat16(tmp_path):
    rng, config = random.Random(0), random_models.QWEN3_8B
    prompts = [rng.choices(range(config["vocab_size"]), k=length) for length in (1, 60, 250, 700, 2500)]
    params = [
        SamplingParams(temperature=seed % 2, top_p=0.95, seed=seed, max_tokens=48, logprobs=3) for seed in range(5)
    ]
    options = {"kv_cache_gb": 1, "device": "cuda"}
    with random_models.random_model(tmp_path / "model", config) as model:
        with LLM(model, draft="none", **options) as llm:
            assert " on cuda" in llm.settings
            plain = [llm.generate(prompt, one)[0] for prompt, one in zip(prompts, params, strict=True)]
        draft = ["auto", Adversary(plain, nodes=64), random_models.write_eagle(tmp_path / "eagle", config)]
        with LLM(model, draft=draft, draft_tokens=80, chunk_size=100, **options) as llm:
            replies = llm.generate(prompts, params)
            assert llm._engine.speculator.ensemble.faults == 0
    assert [(one.token_ids, one.logprobs) for one in replies] == [(one.token_ids, one.logprobs) for one in plain]
    assert sum(reply.stats.accepted_tokens for reply in replies) > 50


def test_the_benchmark_runs(capsys, monkeypatch):
    import gpu_goals

    monkeypatch.setattr(gpu_check, "find_fault", lambda *_: None)
    gpu_goals.main(["--tiny"])
    output = capsys.readouterr().out
    assert output.count("goal: ") == 5
    assert "draft=auto: " in output
