"""Chi-square tests of texts against the Markov chain that should have written them."""

from collections.abc import Sequence

import torch

from sooner.sampling.params import SamplingParams

MIN_EXPECTED = 5


def transition_probs(table: torch.Tensor, params: SamplingParams) -> torch.Tensor:
    """The chance of each token after each token, worked out apart from the engine's kernels."""
    processor = params.logits_processor
    is_greedy = processor.is_greedy if processor else params.temperature == 0
    if is_greedy:
        return torch.eye(len(table), dtype=torch.float64)[(processor(table) if processor else table).argmax(-1)]
    probs = processor(table).double() if processor else torch.softmax(table.double() / params.temperature, -1)
    ordered, order = probs.sort(descending=True)
    ordered[:, params.top_k if params.top_k > 0 else len(table) :] = 0
    ordered /= ordered.sum(-1, keepdim=True)
    ordered *= (ordered.cumsum(-1) - ordered < params.top_p) & (ordered >= params.min_p * ordered[:, :1])
    return torch.zeros_like(probs).scatter(-1, order, ordered / ordered.sum(-1, keepdim=True))


def p_value(texts: Sequence[Sequence[int]], transitions: torch.Tensor, span: int) -> float:
    """Of the joint distribution of each `span` tokens in a row, given the token before them."""
    size = len(transitions)
    joint = transitions
    for _ in range(span - 1):
        joint = joint[..., None] * transitions
    runs = [text[start : start + span + 1] for text in texts for start in range(0, len(text) - span, span)]
    cells = (torch.tensor(runs) * size ** torch.arange(span, -1, -1)).sum(-1)
    observed = torch.bincount(cells, minlength=joint.numel()).double().view(size, -1)
    expected = joint.reshape(size, -1) * observed.sum(-1, keepdim=True)
    if observed[expected == 0].any():
        return 0.0

    is_rare = expected < MIN_EXPECTED
    observed, expected = (
        torch.cat([counts * ~is_rare, (counts * is_rare).sum(-1, keepdim=True)], -1) for counts in (observed, expected)
    )
    is_used = expected >= MIN_EXPECTED
    freedom = (is_used.sum(-1) - 1).clamp(min=0).sum()
    statistic = ((observed - expected) ** 2 / expected)[is_used].sum()
    return float(torch.special.gammaincc(freedom / 2, statistic / 2)) if freedom else 1.0
