"""A model whose distribution is known exactly, and an engine around it."""

from collections.abc import Sequence

import torch

from sooner.backends.base import Segment
from sooner.cache.pages import PagePool, pages_for
from sooner.cache.paging import Paging
from sooner.drafters.base import DraftContext, Drafter, DraftHost
from sooner.engine.engine import Engine
from sooner.engine.intake import Intake
from sooner.models.base import KeptPath, Model
from sooner.replies import Reply
from sooner.sampling.params import SamplingParams
from sooner.sampling.sampler import Sampler
from sooner.speculation.setup import make_speculator
from sooner.text.tokenizer import Tokenizer
from sooner.tree import ROOT, DraftTree
from sooner.verifiers import Verifier

BATCH = 16
CONTEXT = 512


class ChainModel(Model):
    """A Markov chain: the logits after a token are its row of `table`."""

    max_positions = CONTEXT
    page_bytes = 1

    def __init__(self, vocab_size: int, seed: int) -> None:
        self.vocab_size = vocab_size
        self.table = torch.randn(vocab_size, vocab_size, generator=torch.Generator().manual_seed(seed))

    def misled(self) -> "ChainModel":
        """A draft model that brings out biases: nearly all its weight is on the likeliest and unlikeliest tokens."""
        draft = ChainModel(self.vocab_size, seed=0)
        probs = self.table.softmax(-1)
        top = probs.amax(-1, keepdim=True)
        weights = torch.where(probs == top, 0.7 * top, 0.1 * probs)
        draft.table = weights.scatter(-1, probs.argmin(-1, keepdim=True), 1 - 0.7 * top).log()
        return draft

    def allocate(self, pages: int, window_pages: int = 0) -> None:
        """It has no cache."""

    def forward(self, segments: Sequence[Segment]) -> torch.Tensor:
        return self.table[[token for one in segments for token in one.tokens[len(one.tokens) - one.outputs :]]]

    def keep(self, paths: Sequence[KeptPath]) -> None:
        """It has no cache."""


class RankedGuesser(Drafter):
    """Guesses the followers of the given ranks, 0 being the likeliest, and goes on from the first."""

    def __init__(self, model: ChainModel, ranks: Sequence[int]) -> None:
        self._followers = model.table.argsort(descending=True)[:, list(ranks)].tolist()

    def draft(self, contexts: Sequence[DraftContext]) -> list[DraftTree]:
        return [self._grow(context.tokens[-1], context.max_nodes) for context in contexts]

    def _grow(self, token: int, nodes: int) -> DraftTree:
        tree, parent = DraftTree(), ROOT
        while len(tree) < nodes:
            parent, *_ = [tree.add(follower, parent, 0.5) for follower in self._followers[token]]
            token = tree.tokens[parent]
        return tree


def run_toy(
    model: ChainModel,
    drafters: Sequence[Drafter],
    verifier: Verifier,
    draft_tokens: int,
    jobs: Sequence[SamplingParams],
) -> tuple[list[Reply], int]:
    """A reply to the prompt [0] for each of `jobs`, and how often a drafter failed."""
    pool = PagePool(BATCH * pages_for(CONTEXT + draft_tokens))
    for drafter in drafters:
        drafter.attach(DraftHost(model.vocab_size, pool, shares_noise=verifier.keeps_text))
    speculator = make_speculator(model, drafters, verifier, draft_tokens)
    intake = Intake(model, Tokenizer.blank(), set(), Sampler(), CONTEXT, seed=0)
    engine = Engine(model, intake, Paging(pool), speculator, verifier, max_batch=BATCH, chunk_size=CONTEXT)
    requests = [engine.prepare([0], params) for params in jobs]
    for request in requests:
        engine.add(request)
    while not engine.is_idle:
        engine.step()
    speculator.close()
    return [request.reply for request in requests if request.reply], speculator.ensemble.faults
