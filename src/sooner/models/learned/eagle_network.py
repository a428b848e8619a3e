"""EAGLE-3's network."""

from sooner.backends.base import Backend
from sooner.models.learned.layout import LearnedLayout
from sooner.models.learned.network import Network


class EagleNetwork(Network):
    """A row pairs a token with the state before it, and predicts the token after it.

    It lies in its token's slot, one later than in the paper. RoPE does not mind the shift, and a page then depends on
    its own tokens alone, so requests can share it. Both passes give logits and the states to recycle.
    """

    def _compile(self, layout: LearnedLayout, backend: Backend) -> None:
        self.from_features = backend.compile(self._passes.eagle_from_features, self.kv)
        self.from_states = backend.compile(self._passes.eagle_from_states, self.kv)
