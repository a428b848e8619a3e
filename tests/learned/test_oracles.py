"""Draft logits against the packages that write each layout. `make test-oracles` builds their environment."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from sooner import SamplingParams
from sooner.drafters.neural.block_drafter import BlockDrafter
from sooner.tree import ROOT
from support.engines import Adversary
from support.learned import learned_of, load

PYTHON = os.environ.get("SOONER_ORACLE_PYTHON")
PROMPT = list(b"A prompt of twenty-one")
PARAMS = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
LAYOUTS = [
    *(
        "specforge",
        "specforge-ids",
        "speculators-eagle",
        "speculators-eagle-norms",
        "zlab",
        "zlab-sliding",
        "zlab-ahead",
    ),
    *("speculators-dflash", "speculators-dflash-reduced", "speculators-dspark", "speculators-dspark-gated"),
]

pytestmark = pytest.mark.skipif(not PYTHON, reason="run by `make test-oracles`")


@pytest.fixture(scope="module")
def references(target, tmp_path_factory):
    folder, [plain] = tmp_path_factory.mktemp("oracles"), load(target).generate(PROMPT, PARAMS)
    script = Path(__file__).parent / "oracles/write_references.py"
    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
    subprocess.run([PYTHON, script, target, json.dumps(PROMPT + plain.token_ids), folder], check=True, env=environment)
    return folder, plain


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_draft_logits_step_by_step(target, references, layout, backend):
    folder, plain = references
    expected, text = torch.load(folder / layout / "expected.pt"), PROMPT + plain.token_ids
    llm = load(
        target, Adversary([plain]), f"{folder / layout}:weights=float32", backend=backend, chunk_size=7, draft_tokens=60
    )
    drafter, logits, confidences = learned_of(llm), {}, {}

    def follow_the_text(growths):
        """Down the true tokens, each beside a wrong sibling."""
        [growth], node = growths, ROOT
        rows = logits[growth.start - 1] = [drafter._root_logits(growths)[0].clone()]
        chances = confidences[growth.start - 1] = []
        for token in text[growth.start : growth.start + drafter.depth]:
            if (log_odds := drafter._confidences([(growth, node)])) is not None:
                chances += log_odds.sigmoid().tolist()
            wrong, node = growth.tree.add(token ^ 1, node, 0.0), growth.tree.add(token, node, 0.0)
            if len(rows) < drafter.depth:
                rows.append(drafter._logits_below({growth: [wrong, node]})[1].clone())

    drafter._grow_ranked = follow_the_text
    [reply] = llm.generate(PROMPT, PARAMS)
    assert (reply.token_ids, llm._engine.speculator.ensemble.faults) == (plain.token_ids, 0)
    assert 0 < reply.stats.accepted_tokens < reply.stats.drafted_tokens
    anchors = sorted(logits.keys() & expected["logits"].keys())
    assert len(anchors) >= 4
    for anchor in anchors:
        rows = expected["logits"][anchor]
        assert not isinstance(drafter, BlockDrafter) or len(rows) == drafter.depth
        torch.testing.assert_close(torch.stack(logits[anchor][: len(rows)]), rows, atol=3e-4, rtol=1e-4)
        if expected["confidence"]:
            assert confidences[anchor] == pytest.approx(expected["confidence"][anchor].tolist(), abs=1e-4)
