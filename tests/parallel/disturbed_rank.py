"""Run by torchrun: every rank disturbs the global generators in its own way, before the engine and during its steps."""

import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch

from sooner import LLM, SamplingParams
from sooner.parallel.group import Group
from sooner.sampling.noise import Stream, noise_bits, noise_key

SEED = 5
PROMPTS = [list(b"abcabcabd"), [7]]
PARAMS = SamplingParams(temperature=1, max_tokens=12, ignore_eos=True)


def noise():
    """Of the first request that brings no seed of its own."""
    seed = noise_key(SEED, Stream.SEED, 0)
    return [noise_bits(noise_key(seed, stream, 3), 259).tolist() for stream in (Stream.TARGET, Stream.DRAFT)]


def sampled_drafts(target, draft):
    options = {"verifier": "rejection", "draft_tokens": 4, "seed": SEED, "threads": 1, "kv_cache_gb": 0.01}
    with LLM(target, draft=["none", draft], tensor_parallel=2, **options) as llm:
        [drafter], trees = llm._engine.speculator.ensemble.drafters, []
        draft = drafter.draft

        def recording(contexts):
            drafted = draft(contexts)
            trees.extend([tree.tokens, tree.parents] for tree in drafted)
            return drafted

        drafter.draft = recording
        return {"trees": trees, "texts": [reply.token_ids for reply in llm.generate(PROMPTS, PARAMS)]}


def main(target, draft, folder):
    rank, plain_sum = int(os.environ["RANK"]), Group.sum

    def disturb():
        for _ in range(rank + 1):
            random.random(), np.random.random(), torch.rand(3)

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(1000 + rank)
    Group.sum = lambda self, rows: (disturb(), plain_sum(self, rows))
    report = {}
    try:
        report |= sampled_drafts(target, draft)
    finally:
        Path(folder, f"{rank}.json").write_text(json.dumps(report | {"noise": noise(), "global": random.random()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
