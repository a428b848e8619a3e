"""What a retrieval drafter would gain on recorded traffic, without a model."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass

from sooner.checks import check_integer
from sooner.data.trace import Trace
from sooner.drafters.base import DraftContext, Drafter, DraftHost, Outcome
from sooner.sampling.params import SamplingParams

DEFAULT_MAX_NODES = 32


@dataclass(slots=True)
class ReplayScore:
    """Counts over one category. `tokens` includes the model's own token of each step."""

    requests: int = 0
    steps: int = 0
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0

    @property
    def tokens_per_step(self) -> float:
        """1 for plain decoding, and where there were no steps."""
        return self.tokens / self.steps if self.steps else 1.0

    @property
    def drafted_per_step(self) -> float:
        return self.drafted / self.steps if self.steps else 0.0


def replay(
    traces: Iterable[Trace | tuple[str, Sequence[int], Sequence[int]]],
    make_drafter: Callable[[], Drafter],
    vocab_size: int,
    max_nodes: int = DEFAULT_MAX_NODES,
) -> dict[str, ReplayScore]:
    """Score the traces in order, with a fresh drafter for each category.

    A step accepts the longest drafted path that matches the response, then adds one more of its tokens.
    """
    max_nodes = check_integer("max_nodes", max_nodes, 0)
    categories: dict[str, list[Trace]] = {}
    for trace in itertools.starmap(Trace, traces):
        categories.setdefault(trace.category, []).append(trace)

    scores = {category: ReplayScore() for category in categories}
    for category, members in categories.items():
        with closing(make_drafter()) as drafter:
            drafter.attach(DraftHost(vocab_size))
            for trace in members:
                _replay_request(trace, drafter, max_nodes, scores[category])
    return scores


def _replay_request(trace: Trace, drafter: Drafter, max_nodes: int, score: ReplayScore) -> None:
    # The drafter is not told how much of the response is left: a live one would not know.
    context = DraftContext(
        score.requests,
        list(trace.prompt),
        len(trace.prompt),
        SamplingParams(cache_salt=trace.cache_salt),
        prediction=trace.prediction,
        max_nodes=max_nodes,
        max_depth=max_nodes,
    )
    written = 0
    while written < len(trace.response):
        [tree] = drafter.draft([context])
        if len(tree) > max_nodes:
            tree = tree.prune(max_nodes)
        if not tree.sources:
            tree.sources = [drafter.name] * len(tree)
        accepted = len(tree.follow(trace.response[written : written + max_nodes]))
        new_tokens = list(trace.response[written : written + accepted + 1])
        context.tokens += new_tokens
        written += len(new_tokens)
        drafter.observe([Outcome(context, new_tokens, tree, first_row=0)], None)
        score.steps += 1
        score.drafted += len(tree)
        score.accepted += accepted
    drafter.release(context)
    score.requests += 1
    score.tokens += written
