import json
from dataclasses import replace

import pytest

from sooner import LLM
from sooner.sampling.policy import Policy
from sooner.text.tokenizer import Tokenizer
from support import scripted


@pytest.fixture(scope="session")
def reasoner(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reasoner")
    scripted.save_model(folder)
    config = {"do_sample": True, "top_k": 3, "stop_strings": ["END", "<|im_start|>"]}
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def llm(reasoner):
    with LLM(reasoner, threads=1, kv_cache_gb=0.02, draft="prediction", draft_tokens=4) as llm:
        yield llm


@pytest.fixture
def script(reasoner, monkeypatch):
    """Every engine writes what `say` asks of it. Gives the prompts that reach one."""
    processor, prompts, tokenizer = scripted.Script(reasoner), [], Tokenizer.from_folder(reasoner)

    def steered(params, seed, tokens, *rest):
        prompts.append(tokenizer.decode(tokens, skip_special_tokens=False))
        return Policy(replace(params, logits_processor=processor), seed, tokens, *rest)

    monkeypatch.setattr("sooner.engine.intake.Policy", steered)
    return prompts
