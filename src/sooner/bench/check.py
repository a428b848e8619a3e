"""Shows that speculation leaves the text alone, and measures which guesses pass."""

import hashlib
import itertools
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sooner.engine.engine import Engine
from sooner.errors import RequestError
from sooner.replies import Reply
from sooner.sampling.params import SamplingParams

Job = tuple[list[int], SamplingParams]

_SALTS = itertools.count()
_FINGERPRINTED = "Once upon a time, in 1843, a clerk wrote: f(x) = x + 1. And then"


@dataclass
class Acceptance:
    """By drafter and depth: the steps in which it had a guess on the true path, and those in which one passed."""

    offered: Counter[tuple[str, int]] = field(default_factory=Counter)
    accepted: Counter[tuple[str, int]] = field(default_factory=Counter)

    def rate(self, drafter: str, depth: int = 1) -> float:
        return self.accepted[drafter, depth] / max(self.offered[drafter, depth], 1)


def run_jobs(engine: Engine, jobs: Sequence[Job], acceptance: Acceptance, *, together: bool) -> list[Reply]:
    """Each run starts with empty caches, so that no answer is drafted from an earlier run of it."""
    salt = f"check {next(_SALTS)}"
    requests = [engine.prepare(prompt, replace(params, cache_salt=salt)) for prompt, params in jobs]
    for wave in [requests] if together else [[request] for request in requests]:
        for request in wave:
            engine.add(request)
        while not engine.is_idle:
            for outcome in engine.step():
                tree = outcome.tree
                path = tree.follow(outcome.new_tokens)
                depths = {node: depth for depth, node in enumerate([-1, *path][: len(outcome.new_tokens)], 1)}
                offers = {
                    (source, depths[parent])
                    for source, parent in zip(tree.sources, tree.parents, strict=True)
                    if parent in depths
                }
                acceptance.offered.update(offers)
                acceptance.accepted.update((tree.sources[node], depth) for depth, node in enumerate(path, 1))
    replies = [request.reply for request in requests if request.reply]
    if error := next((reply.error for reply in replies if reply.error), None):
        raise RequestError(error)
    return replies


def fingerprint(engine: Engine) -> str:
    """Of one sampled answer's tokens and logprobs. It takes no chat template, which may write the date."""
    params = SamplingParams(
        temperature=0.8, top_p=0.95, seed=1, max_tokens=16, ignore_eos=True, logprobs=5, speculate=False
    )
    [reply] = run_jobs(engine, [(engine.tokenizer.encode(_FINGERPRINTED)[:24], params)], Acceptance(), together=False)
    scores = [(token, score.logprob) for position in reply.logprobs or () for token, score in position.items()]
    digest = hashlib.sha256(b"".join(struct.pack("<id", *score) for score in scores))
    return digest.digest()[:8].hex("-", 2)


def first_difference(plain: Reply, other: Reply) -> str | None:
    """Where two replies part, if they do. Both must have the logprobs of their two likeliest tokens."""
    pairs = itertools.zip_longest(*(zip(one.token_ids, one.logprobs or (), strict=True) for one in (plain, other)))
    for place, (ours, theirs) in enumerate(pairs):
        if ours is None or theirs is None:
            return f"one ends after {place} tokens"
        if ours[0] != theirs[0]:
            first, second, *_ = sorted((score.logprob for score in ours[1].values()), reverse=True)
            return f"token {place + 1} differs, where the two likeliest are {first - second:.2g} apart"
    return None
