"""A language that a tiny model and its drafter learn in seconds."""

import random

import torch

from sooner import SamplingParams
from sooner.replies import tokens_per_step


def sentences(rng, count, length):
    """Each letter follows from the two before it, so a guess needs both the token and the state."""
    rows = [[rng.randrange(7), rng.randrange(1, 7)] for _ in range(count)]
    for row in rows:
        while len(row) < length:
            row.append((row[-1] + 4 * row[-2]) % 7)
    return torch.tensor(rows) + ord("a")


def fit(module, loss_of, steps=150):
    optimiser, rng = torch.optim.Adam(module.parameters(), lr=0.004, fused=True), random.Random(0)
    for _ in range(steps):
        optimiser.zero_grad()
        loss_of(sentences(rng, 16, 16)).backward()
        optimiser.step()


def speed(llm):
    """In tokens per step. The model must speak the language."""
    prompts = sentences(random.Random(1), 4, 4).tolist()
    replies = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=12))
    assert [one.prompt_token_ids + one.token_ids for one in replies] == sentences(random.Random(1), 4, 16).tolist()
    return tokens_per_step([reply.stats for reply in replies])
