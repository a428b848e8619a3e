"""Turns a step's verdicts and logits into a request's output."""

import itertools
from collections.abc import Sequence

import torch

from sooner.engine.request import Request
from sooner.sampling.logprobs import Scores, score_tokens
from sooner.sampling.sampler import UNDRAWABLE
from sooner.tree import ROOT
from sooner.verifiers.base import Claim, Verdict

_NOT_FINITE = "the model's logits are not finite; try weights=float32, or other weights"


def append_tokens(request: Request, claim: Claim, verdict: Verdict, logits: torch.Tensor) -> None:
    """One token at a time, so that a run ends where plain decoding would."""
    tree, stats = claim.tree, request.stats
    stats.steps += stats.output_tokens > 0
    stats.drafted_tokens += len(tree)
    for source in tree.sources:
        stats.drafted_by[source] = stats.drafted_by.get(source, 0) + 1
    if not verdict.fits(tree, logits.shape[1]):
        request.finish("error", error="the verifier's verdict is no path of the tree followed by one token; correct it")
        return
    logprobs: Sequence[Scores] = ()
    if (count := request.params.logprobs) is not None:
        rows = [claim.first_row + 1 + node for node in (ROOT, *verdict.path)]
        logprobs = score_tokens(request.policy.sampler, logits, rows, verdict.tokens, count)
    if tree:  # Counted first, since a reply is read as soon as it ends.
        stats.acceptance_histogram += [0] * (len(verdict.path) + 1 - len(stats.acceptance_histogram))
        stats.acceptance_histogram[len(verdict.path)] += 1
    for token, node, scores in itertools.zip_longest(verdict.tokens, verdict.path, logprobs):
        if token == UNDRAWABLE:
            request.finish("error", error=request.policy.fault or _NOT_FINITE)
        else:
            request.append(token, None if node is None else tree.sources[node], scores)
        if request.reply is not None:
            break


def score_prompt(request: Request, length: int, first_row: int, logits: torch.Tensor) -> None:
    """Row `first_row` follows the first of `length` prompt tokens. After a preemption, some are scored already."""
    scored, count = request.prompt_logprobs, request.params.prompt_logprobs
    assert scored is not None
    assert count is not None
    positions = range(len(scored), min(request.computed + length + 1, request.prompt_length))
    rows = [first_row + position - request.computed - 1 for position in positions]
    for scores in score_tokens(request.policy.sampler, logits, rows, [request.tokens[at] for at in positions], count):
        scored.add(scores)
