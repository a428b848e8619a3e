"""Ranks that torchrun has started."""

import json
import subprocess

import pytest
from parallel import disturbed_rank

from sooner import SamplingParams
from support.learned import KINDS, load, save_drafter
from support.torchrun import run_as_torchrun_would, torchrun


@pytest.mark.parametrize("kind", ["model", *KINDS])
@pytest.mark.usefixtures("forked_ranks")
def test_global_generators_change_neither_noise_nor_sampled_drafts(target, model, tmp_path, kind):
    draft = str(model if kind == "model" else save_drafter(tmp_path / "learned", kind))
    if kind == "model":
        subprocess.run(**torchrun(disturbed_rank.__file__, target, draft, tmp_path), check=True)
    else:
        assert run_as_torchrun_would(disturbed_rank.__name__, target, draft, tmp_path) == [0, 0]
    undisturbed = disturbed_rank.sampled_drafts(target, draft)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first["global"] != second["global"]
    assert first["noise"] == second["noise"] == disturbed_rank.noise()
    assert {"trees": first["trees"], "texts": first["texts"]} == undisturbed
    assert len({tuple(tokens) for tokens, _ in undisturbed["trees"]}) > 5


@pytest.mark.usefixtures("forked_ranks")
def test_only_the_first_rank_runs_a_command(target):
    flags = [
        "--tensor-parallel=2",
        "--threads=1",
        "--kv-cache-gb=0.01",
        "--seed=3",
        "--max-tokens=8",
        "--raw",
        "--json",
    ]
    done = subprocess.run(**torchrun("-m", "sooner", "run", target, "abc", *flags), capture_output=True, check=True)
    with load(target, tensor_parallel=2) as llm:
        [expected] = llm.generate("abc", SamplingParams(seed=3, max_tokens=8))
    assert json.loads(done.stdout)["token_ids"] == expected.token_ids
