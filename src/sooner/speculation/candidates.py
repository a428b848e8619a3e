"""One request's guesses from all drafters, merged into one tree."""

from collections.abc import Sequence

from sooner.speculation.calibration import Calibration, Cell, odds_of
from sooner.tree import ROOT, DraftTree


class Candidates:
    """Drafters are numbered; a mask has a bit for each."""

    def __init__(self, calibration: Calibration, names: Sequence[str]) -> None:
        self._calibration = calibration
        self._names = names
        # Callers are told how much of their prediction was used, so it is credited whoever else agrees.
        self._claimant = names.index("prediction") if "prediction" in names else len(names)
        self._nodes: dict[tuple[int, int], int] = {}  # by (parent, token), in the order of their numbers
        self._votes: list[tuple[int, float]] = []  # the most trusted proposer of each node, and its odds
        self._agreeing: list[int] = []
        self._speaking: dict[int, int] = {}  # who proposed any child of a node
        # Of each tree that was asked for, each node's cell and odds. A costly drafter is judged against the tree
        # before it, so that one must keep learning too: were it left too low, the drafter would never rest.
        self._estimates: list[list[tuple[Cell, float]]] = []
        self._tree: DraftTree | None = None

    def add(self, source: int, tree: DraftTree) -> None:
        nodes, votes, trust, bit = self._nodes, self._votes, self._calibration.trust, 1 << source
        placed: list[int] = []
        for token, parent, prob in zip(tree.tokens, tree.parents, tree.probs, strict=True):
            above, odds = (
                (ROOT, odds_of(prob, 1.0)) if parent == ROOT else (placed[parent], odds_of(prob, tree.probs[parent]))
            )
            node = nodes.setdefault((above, token), len(votes))
            if node == len(votes):
                votes.append((source, odds))
                self._agreeing.append(bit)
            else:
                self._agreeing[node] |= bit
                if odds * trust(source) > votes[node][1] * trust(votes[node][0]):
                    votes[node] = (source, odds)
            self._speaking[above] = self._speaking.get(above, 0) | bit
            placed.append(node)
        self._tree = None

    def tree(self) -> DraftTree:
        """Every path once, with calibrated probabilities."""
        if self._tree is None:
            self._tree = tree = DraftTree()
            estimates: list[tuple[Cell, float]] = []
            self._estimates.append(estimates)
            for (parent, token), (source, odds), agreeing in zip(self._nodes, self._votes, self._agreeing, strict=True):
                chance, cell = self._calibration.estimate(source, agreeing, self._speaking[parent] & ~agreeing, odds)
                estimates.append((cell, odds))
                tree.add(token, parent, chance if parent == ROOT else chance * tree.probs[parent])
                tree.sources.append(self._names[self._claimant if agreeing >> self._claimant & 1 else source])
        return self._tree

    def learn(self, new_tokens: Sequence[int]) -> None:
        """Score the children of every node on the true path. That needs no row, so unverified guesses count too."""
        followers: dict[int, int] = {}
        node: int | None = ROOT
        for token in new_tokens:
            if node is None:
                break
            followers[node] = token
            node = self._nodes.get((node, token))
        for node, (parent, token) in enumerate(self._nodes):
            if parent in followers:
                odds_by_cell = dict(estimates[node] for estimates in self._estimates if node < len(estimates))
                for cell, odds in odds_by_cell.items():  # A cell that several trees used learns once.
                    self._calibration.learn(cell, odds, followers[parent] == token)
