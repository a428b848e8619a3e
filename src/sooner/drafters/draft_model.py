"""A small model of the same tokenizer, which grows a tree from its own probabilities."""

import heapq
import logging
import time
from collections.abc import Sequence

import torch

from sooner.backends.base import Segment
from sooner.cache.pages import PAGE_TOKENS
from sooner.drafters.base import DraftContext, Drafter, DraftHost, Outcome
from sooner.models.base import KeptPath, Model
from sooner.sampling.policy import Site, rank_guesses
from sooner.tree import ROOT, DraftTree

logger = logging.getLogger("sooner")

CHILDREN = 4
BEAM = 4
"""The most nodes of one request that a pass expands."""
SHARPNESS = 1.25
"""If the target's logits are the draft's plus Gumbel errors of scale s, a token wins with chance softmax(logit / s)."""
FIRST_CHILD = 0.75
"""A typical best child's share of its parent's chance, by which expanding a node is judged."""
INLINE_TOKENS = 16
"""A backlog up to this rides along in the first drafting pass."""
CATCH_UP_CHUNK = 224


class Growth:
    """One request's tree while it grows."""

    def __init__(self, context: DraftContext, max_positions: int) -> None:
        self.context = context
        self.start = len(context.tokens)
        self.max_depth = min(context.max_depth, max_positions - self.start + 1)
        self.tree = DraftTree()
        self.fed = DraftTree()
        """The nodes that ran through the model, in the order of their slots."""
        self._depths = {ROOT: 0}
        self._slots = {ROOT: ROOT}
        self._leaves: list[tuple[float, int]] = []

    def site(self, row: int, node: int) -> Site:
        assert self.context.policy is not None
        return Site(self.context.policy, row, self.tree.spell(node))

    def add_children(self, node: int, tokens: list[int], probs: list[float]) -> None:
        above, depth = 1.0 if node == ROOT else self.tree.probs[node], self._depths[node] + 1
        for token, prob in zip(tokens, probs, strict=True):
            if above * prob >= self.context.min_prob:
                child = self.tree.add(token, node, above * prob)
                self._depths[child] = depth
                if depth < self.max_depth:
                    heapq.heappush(self._leaves, (-above * prob, child))

    def promising(self) -> tuple[list[int], float]:
        """The leaves whose children could be verified, and the tokens that those are expected to add."""
        room, floor = self.context.max_nodes, 2 * self.context.min_prob
        if len(self.tree) >= room:
            floor = max(floor, heapq.nlargest(room, self.tree.probs)[-1])
        nodes: list[int] = []
        gain = 0.0
        while (
            self._leaves and len(nodes) < min(BEAM, room - len(self.fed)) and -self._leaves[0][0] * FIRST_CHILD > floor
        ):
            negated, node = heapq.heappop(self._leaves)
            nodes.append(node)
            gain += -negated * FIRST_CHILD - floor
        return nodes, gain

    def feed(self, nodes: list[int]) -> Segment:
        for node in nodes:
            self._slots[node] = self.fed.add(self.tree.tokens[node], self._slots[self.tree.parents[node]], 0.0)
        return Segment(self.context.pages, self.start, self.fed.tokens[-len(nodes) :], self.fed.parents, len(nodes))


class DraftModel(Drafter):
    """Its KV lies beside the target's, under the same page numbers, so it follows prefix hits and preemption."""

    def __init__(self, model: Model, name: str = "draft model", *, branches: bool = True) -> None:
        self.page_bytes = model.page_bytes
        self._model = model
        self._branches = branches
        self._name = name
        self._computed: dict[DraftContext, int] = {}
        self._growths: dict[DraftContext, Growth] = {}
        self._pass_seconds = 0.0
        self._has_warned = False

    @property
    def name(self) -> str:
        return self._name

    def attach(self, host: DraftHost) -> None:
        assert host.pages is not None
        self._model.allocate(host.pages.size)
        self._generations = host.pages.generations
        self._filled_in = [0] * host.pages.size  # the generation in which this model filled each page
        self._vocab_size = min(host.vocab_size, self._model.vocab_size)
        self._shares_noise = host.shares_noise

    def backlog(self, context: DraftContext) -> int:
        if not self._fits(context):
            return 0
        missing = len(context.tokens) - self._first_missing(context)
        return missing if missing > INLINE_TOKENS else 0

    def catch_up(self, contexts: Sequence[DraftContext]) -> None:
        # One request at a time, so that a prefix which several share is computed once.
        for context in contexts:
            while (start := self._first_missing(context)) < len(context.tokens) - 1:
                end = min(start + CATCH_UP_CHUNK, len(context.tokens) - 1)
                self._model.forward([self._chain(context, start, end, outputs=0)])
                self._advance(context, end)

    def draft(self, contexts: Sequence[DraftContext]) -> list[DraftTree]:
        self._growths = {one: Growth(one, self._model.max_positions) for one in contexts if self._fits(one)}
        if self._growths:
            self._grow(list(self._growths.values()))
        return [self._growths[context].tree if context in self._growths else DraftTree() for context in contexts]

    def observe(self, outcomes: Sequence[Outcome], logits: torch.Tensor | None) -> None:
        paths = {
            context: KeptPath(context.pages, growth.start, growth.fed.follow(outcome.new_tokens[:-1]))
            for outcome in outcomes
            if (growth := self._growths.get(context := outcome.context))
        }
        self._growths = {}
        self._model.keep(list(paths.values()))
        for context, path in paths.items():
            self._advance(context, path.start + len(path.nodes))

    def release(self, context: DraftContext) -> None:
        self._computed.pop(context, None)
        self._growths.pop(context, None)
        self._model.free(context.pages)

    preempt = release

    def _grow(self, growths: list[Growth]) -> None:
        self._expand(self._first_segments(growths), [(growth, ROOT) for growth in growths])
        token_seconds = growths[0].context.token_seconds
        while True:
            choices = [(growth, *growth.promising()) for growth in growths]
            gain = sum(gain for _, _, gain in choices)
            if gain <= 0 or gain * token_seconds < self._pass_seconds:
                return
            growths = [growth for growth, nodes, _ in choices if nodes]
            started = time.perf_counter()
            segments = [growth.feed(nodes) for growth, nodes, _ in choices if nodes]
            self._expand(segments, [(growth, node) for growth, nodes, _ in choices for node in nodes])
            self._pass_seconds += 0.2 * (time.perf_counter() - started - self._pass_seconds)

    def _expand(self, segments: list[Segment], rows: list[tuple[Growth, int]]) -> None:
        # With the target's noise, a guess is what the target will draw, not merely its favourite.
        sites = [growth.site(row, node) for row, (growth, node) in enumerate(rows)]
        ranked = rank_guesses(self._forward(segments), sites, CHILDREN, SHARPNESS, noisy=self._shares_noise)
        for (growth, node), site, (tokens, probs) in zip(rows, sites, ranked, strict=True):
            width = CHILDREN if self._may_branch(growth.context) else 1
            growth.add_children(node, tokens[:width], probs[:width])
            if not tokens and not site.policy.fault:
                self._warn_of_logits()

    def _forward(self, segments: list[Segment]) -> torch.Tensor:
        logits = self._model.forward(segments)
        return logits[:, : self._vocab_size] if self._vocab_size < self._model.vocab_size else logits

    def _warn_of_logits(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s gave logits that are not finite; those guesses are skipped", self.name)

    def _may_branch(self, context: DraftContext) -> bool:
        fits = len(context.tokens) + context.max_depth < self._model.branches_below
        return self._branches and context.may_branch and fits

    def _first_segments(self, growths: list[Growth]) -> list[Segment]:
        return [self._chain(one.context, self._first_missing(one.context), one.start, outputs=1) for one in growths]

    def _chain(self, context: DraftContext, start: int, end: int, outputs: int) -> Segment:
        # The target's matrices may be padded further than this model's; any stand-in will do for such a token.
        tokens = [token if token < self._vocab_size else 0 for token in context.tokens[start:end]]
        return Segment(context.pages, start, tokens, range(-1, len(tokens) - 1), outputs)

    def _fits(self, context: DraftContext) -> bool:
        return len(context.tokens) < self._model.max_positions

    def _first_missing(self, context: DraftContext) -> int:
        """Skips pages that were filled for another request. The last token is always missing, for its logits."""
        computed, last = self._computed.get(context, 0), len(context.tokens) - 1
        for index in range(computed // PAGE_TOKENS, last // PAGE_TOKENS if self._model.shares_prefixes else 0):
            page = context.pages[index]
            if self._filled_in[page] != self._generations[page]:
                break
            computed = self._computed[context] = (index + 1) * PAGE_TOKENS
        return min(computed, last)

    def _advance(self, context: DraftContext, computed: int) -> None:
        for page in context.pages[self._computed.get(context, 0) // PAGE_TOKENS : computed // PAGE_TOKENS]:
            self._filled_in[page] = self._generations[page]
        self._computed[context] = computed
