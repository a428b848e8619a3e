"""The base of drafters that have a network: it ranks or samples their logits into trees."""

import logging
import math
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence

import torch

from sooner.drafters.base import DraftContext, Drafter, DraftHost
from sooner.drafters.neural.device_drafting import DeviceDrafting
from sooner.drafters.neural.tree_builder import TreeBuilder, fixed_shape, weigh
from sooner.sampling.policy import rank_guesses
from sooner.sampling.sampler import Row, on_host
from sooner.tree import ROOT, DraftTree

logger = logging.getLogger("sooner")

SHARPNESS = 1.25
"""If the target's logits are the draft's plus Gumbel errors of scale s, a token wins with chance softmax(logit / s)."""

Level = Mapping[TreeBuilder, list[int]]
"""The nodes to expand in one pass. Their rows of logits are in this order."""


class NeuralDrafter(Drafter):
    width = 4
    """The most children of a node, and the most nodes of one request that a pass expands."""
    reads_placeholders = True

    def __init__(self, name: str, *, branches: bool, samples: bool) -> None:
        self.samples = samples
        self._name = name
        self._branches = branches
        self._builders: dict[DraftContext, TreeBuilder] = {}
        self._pass_seconds = 0.0
        self._has_warned = False

    @property
    def name(self) -> str:
        return self._name

    def attach(self, host: DraftHost) -> None:
        self._shares_noise = host.shares_noise
        sampler = host.sampler.on_device if host.sampler else None
        can_look_ahead = self.reads_placeholders and (host.takes_device_proposals or not self.samples)
        self._lookahead = DeviceDrafting(sampler, self.width, host.vocab_size) if sampler and can_look_ahead else None

    def draft(self, contexts: Sequence[DraftContext]) -> list[DraftTree]:
        builders = [builder for place, context in enumerate(contexts) if (builder := self._begin(context, place))]
        self._builders = {}
        ahead: list[TreeBuilder] = []
        stepwise: list[TreeBuilder] = []
        for builder in builders:
            (ahead if self._lookahead and self._needs_no_tokens(builder) else stepwise).append(builder)
        if ahead and self._lookahead:
            self._grow_ahead(ahead, self._lookahead)
        if stepwise:
            (self._grow_sampled if self.samples else self._grow_ranked)(stepwise)
        self._builders = {builder.context: builder for builder in builders}
        return [self._builders[context].tree if context in self._builders else DraftTree() for context in contexts]

    @abstractmethod
    def _begin(self, context: DraftContext, place: int) -> TreeBuilder | None:
        """An empty tree for the request at this place in the batch, or None to leave it out."""

    @abstractmethod
    def _root_logits(self, builders: Sequence[TreeBuilder]) -> torch.Tensor:
        """A row for each, over the target's vocabulary or its start."""

    @abstractmethod
    def _logits_below(self, level: Level) -> torch.Tensor: ...

    def _confidences(self, parents: Sequence[tuple[TreeBuilder, int]]) -> torch.Tensor | None:
        """If the network estimates them: the log-odds that each node's first child passes."""
        return None

    def _needs_no_tokens(self, builder: TreeBuilder) -> bool:
        if not self.samples:
            return not builder.policy.adjusts
        shape = fixed_shape(builder.context.max_nodes, builder.max_depth, builder.branches)
        return not builder.policy.adjusts and builder.policy.temperature > 0 and set(shape.values()) == {1}

    def _grow_ahead(self, builders: Sequence[TreeBuilder], lookahead: DeviceDrafting) -> None:
        lookahead.begin()
        if self.samples:
            lookahead.add_sampled(growing := builders, self._root_logits(builders))
            while growing := [one for one in growing if len(one.tree) < min(one.context.max_nodes, one.max_depth)]:
                lookahead.add_sampled(growing, self._logits_below({one: [len(one.tree) - 1] for one in growing}))
        else:
            self._grow_ranked(builders, lookahead)
        if not lookahead.settle(builders, are_ranked=not self.samples):
            self._warn_of_logits()

    def _grow_ranked(self, builders: Sequence[TreeBuilder], lookahead: DeviceDrafting | None = None) -> None:
        """Each pass expands the likeliest leaves, for as long as that is expected to pay."""
        self._expand({builder: [ROOT] for builder in builders}, self._root_logits(builders), lookahead)
        token_seconds = builders[0].context.token_seconds
        # Only a pass renews the estimate, so one stall must not rule passes out for good.
        self._pass_seconds *= 0.97
        while True:
            choices = [(builder, *builder.promising(self.width)) for builder in builders]
            gain = sum(gain for _, _, gain in choices)
            if gain <= 0 or gain * token_seconds < self._pass_seconds + (lookahead.wait_seconds if lookahead else 0):
                return
            level = {builder: nodes for builder, nodes, _ in choices if nodes}
            builders, started = list(level), time.perf_counter()
            self._expand(level, self._logits_below(level), lookahead)
            seconds = min(time.perf_counter() - started, 3 * self._pass_seconds or math.inf)
            self._pass_seconds += 0.2 * (seconds - self._pass_seconds)

    def _expand(self, level: Level, logits: torch.Tensor, lookahead: DeviceDrafting | None) -> None:
        # With the target's noise, a guess is what the target will draw, not merely its favourite.
        parents = [(builder, node) for builder, nodes in level.items() for node in nodes]
        sites = [builder.site(row, node) for row, (builder, node) in enumerate(parents)]
        confidences = self._confidences(parents)
        if lookahead:
            lookahead.add_ranked(parents, sites, logits, confidences, SHARPNESS, noisy=self._shares_noise)
            return
        ranked = rank_guesses(logits, sites, self.width, SHARPNESS, noisy=self._shares_noise)
        log_odds = None if confidences is None else confidences.tolist()
        for (builder, node), (policy, row, path), (tokens, probs) in zip(parents, sites, ranked, strict=True):
            builder.add_children(node, len(path) + 1, tokens, weigh(probs, log_odds[row]) if log_odds else probs)
            if not tokens and not policy.fault:
                self._warn_of_logits()

    def _grow_sampled(self, builders: Sequence[TreeBuilder]) -> None:
        shapes = {
            builder: fixed_shape(builder.context.max_nodes, builder.max_depth, builder.branches) for builder in builders
        }
        logits = self._root_logits(builders)
        level: dict[TreeBuilder, dict[int, tuple[int, ...]]] = {builder: {ROOT: ()} for builder in builders}
        while True:
            rows = iter(on_host(logits))
            below: dict[TreeBuilder, dict[int, tuple[int, ...]]] = {}
            for builder, places in level.items():
                for node, place in places.items():
                    for order, child in enumerate(self._draw(builder, node, next(rows), shapes[builder][place])):
                        if (*place, order) in shapes[builder]:
                            below.setdefault(builder, {})[child] = (*place, order)
            if not (level := below):
                return
            logits = self._logits_below({builder: list(places) for builder, places in level.items()})

    def _draw(self, builder: TreeBuilder, node: int, logits: Row, count: int) -> list[int]:
        policy, _, path = site = builder.site(0, node)
        if policy.temperature == 0:  # There is nothing to draw, so the likeliest tokens are guessed.
            [(tokens, chances)] = rank_guesses(logits[None], [site], count, 1.0, noisy=False)
            above = 1.0 if node == ROOT else builder.tree.probs[node]
            children = [builder.tree.add(token, node, above * p) for token, p in zip(tokens, chances, strict=True)]
        else:
            probs = policy.probs(logits, path, is_draft=True)
            children = [] if probs is None else builder.context.sample_children(builder.tree, node, probs, count)
        if not children and not policy.fault:
            self._warn_of_logits()
        return children

    def _warn_of_logits(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s gave logits that are not finite; those guesses are skipped", self.name)
