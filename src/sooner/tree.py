"""The tree of guesses that drafters propose and the model verifies."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

ROOT = -1
"""The parent of a node that directly follows the request's last token."""


class DeviceProposals(dict[int, Any]):
    """Those of a chain that was sampled on a GPU, where they stay."""


@dataclass(slots=True)
class DraftTree:
    """Guessed tokens as parallel lists, parents first. A chain is a tree without branches."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    probs: list[float] = field(default_factory=list)
    """The estimated chance that the whole path to each node is accepted."""
    sources: list[str] = field(default_factory=list)
    """The drafter credited with each node. The engine fills this in."""
    proposals: dict[int, Any] = field(default_factory=dict, compare=False)
    """For each node whose children were sampled, the array of probabilities that they were drawn from.

    They are drawn in order, without replacement. Selecting nodes drops these, since it would bias them.
    """

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    def chain(cls, tokens: Sequence[int], prob: float = 0.5) -> Self:
        """One run of tokens, each right with chance `prob` if those before it are."""
        count = len(tokens)
        return cls(list(tokens), list(range(ROOT, count - 1)), [prob ** (depth + 1) for depth in range(count)])

    @classmethod
    def copied(cls, tokens: Iterable[int], matched: float, min_prob: float = 0.0) -> Self:
        """A chain that copies on from a match of `matched` tokens. Each token that holds makes the next likelier."""
        tree, prob = cls(), 1.0
        for depth, token in enumerate(tokens):
            prob *= (matched + depth) / (matched + depth + 1)
            if prob < min_prob:
                break
            tree.add(token, depth - 1, prob)
        return tree

    def add(self, token: int, parent: int, prob: float) -> int:
        """Append a node and return its index."""
        self.tokens.append(token)
        self.parents.append(parent)
        self.probs.append(prob)
        return len(self.tokens) - 1

    def depths(self) -> list[int]:
        """Each node's distance from the root; the root's children have depth 1."""
        depths: list[int] = []
        for parent in self.parents:
            depths.append(1 if parent == ROOT else depths[parent] + 1)
        return depths

    def follow(self, tokens: Iterable[int]) -> list[int]:
        """The nodes of the longest path that spells a prefix of `tokens`."""
        children = self.children()
        path: list[int] = []
        node = ROOT
        for token in tokens:
            if (node, token) not in children:
                break
            node = children[node, token]
            path.append(node)
        return path

    def path(self, node: int) -> list[int]:
        """The nodes from the root down to `node`."""
        nodes = []
        while node != ROOT:
            nodes.append(node)
            node = self.parents[node]
        return nodes[::-1]

    def tokens_to(self, node: int) -> list[int]:
        """The tokens from the root down to `node`."""
        return [self.tokens[step] for step in self.path(node)]

    def first_chain(self) -> list[int]:
        """The nodes met by always taking the first child."""
        chain = [ROOT]
        for node, parent in enumerate(self.parents):
            if parent == chain[-1]:
                chain.append(node)
        return chain[1:]

    def children(self) -> dict[tuple[int, int], int]:
        """The node under each (parent, token)."""
        return {edge: node for node, edge in enumerate(zip(self.parents, self.tokens, strict=True))}

    def select(self, nodes: Sequence[int]) -> Self:
        """The tree of `nodes`, in that order. Each one's parent must come before it."""
        renumbered = {node: index for index, node in enumerate(nodes)} | {ROOT: ROOT}
        return type(self)(
            [self.tokens[node] for node in nodes],
            [renumbered[self.parents[node]] for node in nodes],
            [self.probs[node] for node in nodes],
            [self.sources[node] for node in nodes] if self.sources else [],
        )

    def head(self, count: int) -> Self:
        """The tree of the first `count` nodes."""
        return type(self)(self.tokens[:count], self.parents[:count], self.probs[:count], self.sources[:count])

    def prune(self, max_nodes: int, max_depth: int | None = None, min_prob: float = 0.0) -> Self:
        """The likeliest nodes within the limits, likeliest first. No child may be surer than its parent."""
        nodes = [node for node, prob in enumerate(self.probs) if prob >= min_prob]
        if max_depth is not None and max_depth < len(nodes):
            depths = self.depths()
            nodes = [node for node in nodes if depths[node] <= max_depth]
        # The sort is stable, so a parent stays ahead of an equally likely child.
        return self.select(sorted(nodes, key=self.probs.__getitem__, reverse=True)[:max_nodes])
