"""Log-probabilities under the model itself, before any option changes its logits."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from sooner.replies import Logprob, Logprobs
from sooner.sampling.sampler import Draw, Logits, Sampler, on_host


def score_tokens(
    sampler: Sampler,
    logits: Logits,
    rows: Sequence[int],
    tokens: Sequence[int],
    count: int,
    spell: Callable[[int], bytes],
) -> list[Logprobs]:
    """For each row, its token and the `count` likeliest. The native sum keeps these independent of the batch."""
    if isinstance(logits, torch.Tensor) and not logits.is_cpu:  # Only these rows are fetched.
        logits, rows = logits[list(rows)], range(len(rows))
    host = on_host(logits)
    ranked = sampler.rank(host, [Draw(row) for row in rows], max(count, 1), 1.0)
    scored = []
    for row, token, (likeliest, probs) in zip(rows, tokens, ranked, strict=True):
        values = host[row]
        offset = math.log(probs[0]) - float(values[likeliest[0]]) if likeliest else math.nan
        ranks = {other: rank for rank, other in enumerate(likeliest[:count], 1)}
        ahead = np.count_nonzero(values[:token] >= values[token]) + np.count_nonzero(values[token:] > values[token])
        scored.append(
            {
                other: Logprob(float(values[other]) + offset, rank, spell(other).decode(errors="replace"))
                for other, rank in ({token: int(ahead) + 1} | ranks).items()
            }
        )
    return scored
