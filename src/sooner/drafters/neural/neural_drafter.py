"""The base of drafters that have a network: it ranks or samples their logits into trees."""

import logging
import time
from abc import abstractmethod
from collections.abc import Sequence

import torch

from sooner.drafters.base import DraftContext, Drafter, DraftHost
from sooner.drafters.neural.device_drafting import DeviceDrafting
from sooner.drafters.neural.pass_cost import CPU_FIXED_ROWS, GPU_FIXED_ROWS, PassCost
from sooner.drafters.neural.tree_builder import TreeBuilder, fixed_shape, sites_of, weigh
from sooner.sampling.policy import Site, rank_guesses
from sooner.sampling.sampler import Draw, Ranking, Row, on_host
from sooner.tree import ROOT, DraftTree

logger = logging.getLogger("sooner")

SHARPNESS = 1.25
"""If the target's logits are the draft's plus Gumbel errors of scale s, a token wins with chance softmax(logit / s)."""


class NeuralDrafter(Drafter):
    width = 4
    """The most children of a node, and the most nodes of one request that a pass expands."""
    reads_placeholders = True
    token_ids: Sequence[int] = ()
    """If its logits are of some tokens only, the target's id for each."""

    def __init__(self, name: str, *, branches: bool, samples: bool) -> None:
        self.samples = samples
        self._name = name
        self._branches = branches
        self._builders: dict[DraftContext, TreeBuilder] = {}
        self._has_warned = False

    @property
    def name(self) -> str:
        return self._name

    def attach(self, host: DraftHost) -> None:
        self._shares_noise = host.shares_noise
        sampler = host.sampler if host.sampler and host.sampler.is_on_device else None
        self._cost = PassCost(GPU_FIXED_ROWS if sampler else CPU_FIXED_ROWS)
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
        """A row for each row of their first levels, over `token_ids`, or else the target's vocabulary or its start."""

    @abstractmethod
    def _logits_below(self, builders: Sequence[TreeBuilder]) -> torch.Tensor:
        """The same for a later level."""

    def _widen(self, logits: torch.Tensor) -> torch.Tensor:
        """From `token_ids` to the target's vocabulary."""
        return logits

    def _confidences(self, builders: Sequence[TreeBuilder]) -> torch.Tensor | None:
        """If the network estimates them: for each row of the levels, the log-odds that its first child passes."""
        return None

    def _hint(self, builder: TreeBuilder, pass_price: float, row_price: float) -> None:
        """A network that can run a row together with its parent may tell the tree which rows are likely to come."""

    def _needs_no_tokens(self, builder: TreeBuilder) -> bool:
        if builder.policy.adjusts_within(builder.max_depth):  # The device would also judge samples unadjusted.
            return False
        if not self.samples:
            return True
        shape = fixed_shape(builder.context.max_nodes, builder.max_depth, builder.branches)
        return builder.policy.temperature > 0 and set(shape.values()) == {1}

    def _grow_ahead(self, builders: Sequence[TreeBuilder], lookahead: DeviceDrafting) -> None:
        lookahead.begin()
        if self.samples:
            lookahead.add_sampled(growing := builders, self._widen(self._root_logits(builders)))
            while growing := [one for one in growing if len(one.tree) < min(one.context.max_nodes, one.max_depth)]:
                for builder in growing:
                    builder.feed(builder.tree.tokens[-1:], builder.tree.parents[-1:])
                lookahead.add_sampled(growing, self._widen(self._logits_below(growing)))
        else:
            self._grow_ranked(builders, lookahead)
        if not lookahead.settle(builders, are_ranked=not self.samples):
            self._warn_of_logits()

    def _grow_ranked(self, builders: Sequence[TreeBuilder], lookahead: DeviceDrafting | None = None) -> None:
        """Each pass expands the likeliest leaves, for as long as that is expected to pay."""
        token_seconds = builders[0].context.token_seconds
        pass_price, row_price = self._cost.quote(token_seconds)
        pass_price += lookahead.wait_seconds / token_seconds if lookahead else 0
        share = pass_price / len(builders)
        for builder in builders if share and not lookahead else ():
            self._hint(builder, share, row_price)
        self._expand(growing := builders, self._root_logits(builders), lookahead)
        while True:
            gains = {builder: builder.growth.choose(self.width, share, row_price) for builder in growing}
            if sum(gains.values()) <= pass_price:
                break
            growing, started = [builder for builder, gain in gains.items() if gain], time.perf_counter()
            for builder in growing:
                builder.feed(*builder.growth.feed())
            rows = self._expand(growing, self._logits_below(growing), lookahead)
            self._cost.record(rows, time.perf_counter() - started)
        for builder in builders:
            builder.tree = DraftTree(*builder.growth.nodes())

    def _expand(self, builders: Sequence[TreeBuilder], logits: torch.Tensor, lookahead: DeviceDrafting | None) -> int:
        """Gives each row of the pass its children, and counts the rows."""
        confidences = self._confidences(builders)
        if lookahead:
            ranked = lookahead.rank(builders, self._widen(logits), confidences, SHARPNESS, noisy=self._shares_noise)
        else:
            ranked = self._rank(builders, logits)
            if confidences is not None:
                pairs = zip(ranked, confidences.tolist(), strict=True)
                ranked = [(tokens, weigh(probs, log_odds)) for (tokens, probs), log_odds in pairs]
        rows = 0
        for builder in builders:
            own = ranked[rows : (rows := rows + len(builder.level))]
            builder.growth.expand(own)
            if ([], []) in own and not builder.policy.fault:
                self._warn_of_logits()
        return rows

    def _rank(self, builders: Sequence[TreeBuilder], logits: torch.Tensor) -> list[Ranking]:
        """Only rows that get noise or other changes need their paths, and the target's whole vocabulary."""
        # With the target's noise, a guess is what the target will draw, not merely its favourite.
        noisy, ids = self._shares_noise, self.token_ids
        changed = {one.policy for one in builders if one.policy.adjusts or (noisy and one.policy.temperature)}
        policies = [builder.policy for builder in builders for _ in builder.level]
        draws = [Draw(row) for row, policy in enumerate(policies) if policy not in changed]
        plain = policies[0].sampler.rank(logits, draws, self.width, SHARPNESS) if draws else []
        if ids:
            plain = [([ids[token] for token in tokens], probs) for tokens, probs in plain]
        if not changed:
            return plain
        sites = [site for site in sites_of(builders) if site.policy in changed]
        rankings = iter(plain), iter(rank_guesses(self._widen(logits), sites, self.width, SHARPNESS, noisy=noisy))
        return [next(rankings[policy in changed]) for policy in policies]

    def _grow_sampled(self, builders: Sequence[TreeBuilder]) -> None:
        logits = self._root_logits(builders)
        levels: dict[TreeBuilder, list[tuple[int, tuple[int, ...]]]] = {builder: [(ROOT, ())] for builder in builders}
        """For each row, its node and its place in the shape."""
        while True:
            rows = iter(on_host(self._widen(logits)))
            for builder, level in levels.items():
                shape = fixed_shape(builder.context.max_nodes, builder.max_depth, builder.branches)
                below, parents = [], []
                for row, (node, place) in zip(builder.level, level, strict=True):
                    for order, child in enumerate(self._draw(builder, node, next(rows), shape[place])):
                        if (*place, order) in shape:
                            below.append((child, (*place, order)))
                            parents.append(row)
                builder.feed([builder.tree.tokens[node] for node, _ in below], parents)
                levels[builder] = below
            if not (levels := {builder: level for builder, level in levels.items() if level}):
                return
            logits = self._logits_below(list(levels))

    def _draw(self, builder: TreeBuilder, node: int, logits: Row, count: int) -> list[int]:
        policy, _, path = site = Site(builder.policy, 0, builder.tree.tokens_to(node))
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
