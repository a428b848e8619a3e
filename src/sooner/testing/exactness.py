"""The checks themselves. Each is seeded, and raises AssertionError with what went wrong."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from sooner.drafters.base import Drafter
from sooner.drafters.neural.draft_model import DraftModel
from sooner.replies import tokens_per_step
from sooner.sampling.params import SamplingParams
from sooner.testing.distribution import p_value, transition_probs
from sooner.testing.toy import ChainModel, RankedGuesser, run_toy
from sooner.verifiers import MatchVerifier, RejectionVerifier, Verifier

SIGNIFICANCE = 1e-5
DRAFT_TOKENS = 4
SAMPLED_TREE_TOKENS = 9
"""Enough for a sampled shape to branch at two depths."""
_TEXT_LENGTH = 240
_SPANS = (1, 3)
_MODELLED_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "logits_processor")

_DRAFTS: dict[str, Callable[[ChainModel], Drafter]] = {
    "wrong": lambda model: RankedGuesser(model, [-1]),
    "right": lambda model: RankedGuesser(model, [0]),
    "tree": lambda model: RankedGuesser(model, [1, 0]),
    "perfect samples": lambda model: DraftModel(model, branches=False, samples=True),
    "sampled chain": lambda model: DraftModel(model.misled(), branches=False, samples=True),
    "sampled tree": lambda model: DraftModel(ChainModel(model.vocab_size, seed=1), samples=True),
}


def check_verifier(
    verifier: Verifier,
    params: SamplingParams | None = None,
    *,
    drafts: Sequence[str] = tuple(_DRAFTS),
    vocab_size: int = 4,
    tokens: int = 8000,
) -> dict[str, float]:
    """Check that `verifier` keeps the model's distribution, and return its tokens per step with each kind of draft.

    Of `params`, only the temperature, top-k, top-p, min-p and logits processor count.
    """
    model = ChainModel(vocab_size, seed=0)
    speeds = {}
    for name in drafts:
        nodes = SAMPLED_TREE_TOKENS if name == "sampled tree" else DRAFT_TOKENS
        speeds[name] = _check_distribution(model, _DRAFTS[name](model), verifier, nodes, params, tokens, name)
    return speeds


def check_drafter(make_drafter: Callable[[], Drafter], *, vocab_size: int = 8, tokens: int = 8000) -> float:
    """Check that a drafter never fails and leaves the text as it is, and return its tokens per step.

    That is 1 if it is never right. If it samples, its proposals must also be what it really draws from.
    """
    model = ChainModel(vocab_size, seed=0)
    jobs = [SamplingParams(temperature=seed % 3 / 2, seed=seed, max_tokens=1 + 9 * seed) for seed in range(20)]
    plain, _ = run_toy(model, [], MatchVerifier(), 0, jobs)
    replies, faults = run_toy(model, [drafter := make_drafter()], MatchVerifier(), DRAFT_TOKENS, jobs)
    _require(not faults, f"the drafter failed {faults} times; the logger 'sooner' has the cause")
    _require([one.token_ids for one in replies] == [one.token_ids for one in plain], "the drafter changed the text")
    if drafter.samples:
        _check_distribution(model, make_drafter(), RejectionVerifier(), DRAFT_TOKENS, None, tokens, drafter.name)
    return tokens_per_step([reply.stats for reply in replies])


def _check_distribution(
    model: ChainModel,
    drafter: Drafter,
    verifier: Verifier,
    nodes: int,
    params: SamplingParams | None,
    tokens: int,
    kind: str,
) -> float:
    params = SamplingParams(**{name: getattr(params or SamplingParams(), name) for name in _MODELLED_OPTIONS})
    case = f"with {kind!r} drafts"
    jobs = [replace(params, seed=seed, max_tokens=_TEXT_LENGTH) for seed in range(-(-tokens // _TEXT_LENGTH))]
    replies, faults = run_toy(model, [drafter], verifier, nodes, jobs)
    _require(not faults, f"{case}, the drafter failed {faults} times; the logger 'sooner' has the cause")
    for reply in replies:
        _require(not reply.error, f"{case}, a request failed: {reply.error}")
    texts = [reply.prompt_token_ids + reply.token_ids for reply in replies]
    for span in _SPANS:
        chance = p_value(texts, transition_probs(model.table, params), span)
        _require(chance > SIGNIFICANCE, f"{case}, runs of {span} tokens are biased (p = {chance:.1e})")
    return tokens_per_step([reply.stats for reply in replies])


def _require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)
