"""A step's guesses from all drafters, merged and calibrated in native arrays until the planner has cut them."""

from collections.abc import Sequence

from sooner import _planning
from sooner.drafters.base import DraftContext, Outcome
from sooner.drafters.fixed_text import with_fixed_text
from sooner.tree import DraftTree


class Candidates:
    """Drafters are numbered by their `names`. Nodes that the `claimant` proposed are credited to it, whoever agrees."""

    def __init__(self, names: list[str], vocab_size: int, claimant: int = -1) -> None:
        self.native = _planning.Candidates(len(names), vocab_size, claimant)
        self._names = names
        self._contexts: Sequence[DraftContext] = ()
        self._places: dict[DraftContext, int] = {}
        self._constrained: dict[int, DraftTree] = {}

    def __len__(self) -> int:
        """The nodes within their requests' limits."""
        return len(self.native)

    def begin(self, contexts: Sequence[DraftContext]) -> None:
        self._contexts, self._constrained = contexts, {}
        self._places = {context: place for place, context in enumerate(contexts)}
        self.native.begin([(one.max_nodes, one.max_depth, one.min_prob, one.may_branch) for one in contexts])

    def add(self, source: int, contexts: Sequence[DraftContext], trees: Sequence[DraftTree]) -> dict[int, Exception]:
        """Returns what is wrong with each tree that was left out, by its index."""
        return self.native.add(source, [self._places[context] for context in contexts], trees)

    def surpluses(self, contexts: Sequence[DraftContext], row_price: float) -> list[float]:
        """The tokens that each request's guesses so far promise, net of their rows."""
        return self.native.surpluses([self._places[context] for context in contexts], row_price)

    def constrain(self) -> None:
        """After the last drafter: grammars drop illegal guesses, and the tokens that are certain are added."""
        for place, context in enumerate(self._contexts):
            limits = (context.max_nodes, context.max_depth, context.min_prob)
            if context.policy and (grammar := context.policy.grammar):
                tree = grammar.constrain(self._merged(place), *limits)
            elif context.fixed_text and (run := context.fixed_text.after(context.tokens)):
                tree = with_fixed_text(self._merged(place), run).prune(*limits)
            else:
                continue
            self._constrained[place] = tree = tree if context.may_branch else tree.select(tree.first_chain())
            self.native.substitute(place, tree.probs)

    def cut(self, count: int) -> dict[DraftContext, DraftTree]:
        """The trees that the batch's `count` likeliest nodes make, each likeliest first. Empty ones are left out."""
        constrained = self._constrained
        return {
            self._contexts[place]: constrained[place].head(size) if place in constrained else DraftTree(*fields)
            for place, (size, fields) in self.native.cut(count, self._names).items()
        }

    def learn(self, outcomes: Sequence[Outcome], row_price: float) -> list[float]:
        """Calibrates by what came true. Returns the tokens that each drafter added to those before it, net of rows."""
        places = self._places
        return self.native.learn(
            [(places[o.context], o.new_tokens) for o in outcomes if o.context in places], row_price
        )

    def _merged(self, place: int) -> DraftTree:
        return DraftTree(*self.native.whole(place, self._names))
