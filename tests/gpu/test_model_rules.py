"""A model's own bans, where tokens are otherwise drawn on the device."""

import json
import shutil

from sooner import LLM, SamplingParams
from sooner.models import gpu_check


def test_bans_hold_on_the_device_with_and_without_drafts(shallow, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "find_fault", lambda *_: None)
    shutil.copytree(shallow, tmp_path, dirs_exist_ok=True)
    settings = {"suppress_tokens": list(range(6, 259)), "no_repeat_ngram_size": 1}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    texts = []
    for draft, verifier in (("none", "match"), (tmp_path, "match"), (tmp_path, "rejection")):
        options = {"draft": ["none", draft], "draft_tokens": 2, "verifier": verifier}
        with LLM(tmp_path, backend="triton", kv_cache_gb=0.002, threads=1, **options) as llm:
            [reply] = llm.generate([7], SamplingParams(max_tokens=6, seed=0))
        assert sorted(reply.token_ids) == list(range(6))
        assert bool(reply.stats.accepted_tokens) == (draft != "none")
        texts.append(reply.token_ids)
    assert texts[0] == texts[1]
