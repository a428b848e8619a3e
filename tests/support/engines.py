"""An engine that records its logits, and drafters that know the answer."""

import hashlib
import itertools
import random

from sooner.cache.pages import PAGE_TOKENS
from sooner.drafters.base import Drafter, DraftHost
from sooner.engine.engine import Engine
from sooner.engine.intake import Intake
from sooner.loading.assembly import allocate
from sooner.loading.budget import Pools
from sooner.sampling.sampler import Sampler
from sooner.speculation.speculator import Speculator
from sooner.tree import ROOT, DraftTree
from sooner.verifiers.match import MatchVerifier


class RecordingVerifier(MatchVerifier):
    """Keeps a digest of each row that it draws from, and a clock that only work advances."""

    def __init__(self):
        self.rows = {}
        self._seconds = 0.0

    def clock(self):
        self._seconds += 1e-4
        return self._seconds

    def verify(self, claims, logits):
        verdicts = super().verify(claims, logits)
        self._seconds += 10 + 0.2 * len(logits)
        for claim, verdict in zip(claims, verdicts, strict=True):
            for depth, node in enumerate([ROOT, *verdict.path]):
                row = logits[claim.first_row + 1 + node].numpy().tobytes()
                self.rows[claim.policy.seed, claim.position + depth] = hashlib.sha1(row).hexdigest()
        return verdicts


class Rig:
    """An engine around a loaded model. Requests that differ need seeds that differ, since those name their rows."""

    def __init__(
        self,
        model,
        tokenizer,
        drafters=(),
        *,
        draft_tokens=None,
        pages=128,
        window_pages=0,
        state_slots=24,
        chunk_size=224,
        max_batch=8,
        max_model_len=512,
        eos=(),
        threads=1,
    ):
        self.verifier = RecordingVerifier()
        speculator = Speculator(drafters, model.vocab_size, draft_tokens=draft_tokens, clock=self.verifier.clock)
        pools = Pools(pages, window_pages, max_model_len, 0, state_slots)
        self.paging = allocate(model, pools, max(chunk_size, speculator.slots + 1), most_guesses=1000)
        self.pool = self.paging.pool
        for drafter in drafters:
            drafter.attach(DraftHost(model.vocab_size, self.pool, state_slots=state_slots))
        intake = Intake(model, tokenizer, set(eos), Sampler(threads), min(max_model_len, pages * PAGE_TOKENS), seed=0)
        self.engine = Engine(
            model, intake, self.paging, speculator, self.verifier, max_batch=max_batch, chunk_size=chunk_size
        )

    def add(self, prompt, params):
        request = self.engine.prepare(prompt, params, stream=True)
        self.engine.add(request)
        return request

    def step(self):
        self.engine.step()
        self.paging.audit(self.engine.scheduler.running)

    def drain(self):
        for _ in range(5000):
            if self.engine.is_idle:
                assert self.paging.usage == 0
                return
            self.step()
        raise AssertionError("the engine makes no progress")

    def run(self, jobs):
        """Replies to (prompt, params) pairs that arrive together."""
        requests = [self.add(*job) for job in jobs]
        self.drain()
        return [request.reply for request in requests]

    def run_alone(self, jobs):
        return [self.run([job])[0] for job in jobs]

    def check_staggered(self, jobs, rng, traces):
        """The jobs arrive at random steps, and some are aborted. Each must follow its trace, as far as it got."""
        requests = []
        for job in jobs:
            requests.append(self.add(*job))
            for _ in range(rng.randrange(12)):
                self.step()
            if rng.random() < 0.15:
                self.engine.abort(rng.choice(requests))
        self.drain()
        for request, trace in zip(requests, traces, strict=True):
            length = len(request.reply.token_ids) if request.reply.finish_reason == "abort" else None
            assert self.trace(request.reply) == trace[:length]
        return requests

    def trace(self, reply):
        """Each token of a reply, with the logits that it was drawn from."""
        positions = itertools.count(len(reply.prompt_token_ids))
        return [(token, self.verifier.rows[reply.seed, next(positions)]) for token in reply.token_ids]

    @property
    def faults(self):
        return self.engine.speculator.ensemble.faults


class Oracle(Drafter):
    """Guesses the known replies as chains. With `shift`, every guess is wrong."""

    def __init__(self, replies, shift=0):
        self._texts = {reply.seed: reply.prompt_token_ids + reply.token_ids for reply in replies}
        self._shift = shift

    def future(self, context):
        return self._texts[context.seed][len(context.tokens) :]

    def draft(self, contexts):
        return [
            DraftTree.chain(
                [
                    token % 256 ^ self._shift if self._shift else token
                    for token in self.future(context)[: context.max_depth]
                ],
                0.99,
            )
            for context in contexts
        ]


class Adversary(Oracle):
    """Hides some of the true continuation among random branches, which reuse its tokens in the wrong places."""

    def __init__(self, replies, nodes=20):
        super().__init__(replies)
        self._nodes = nodes
        self._rng = random.Random(0)

    def draft(self, contexts):
        return [self._tree(self.future(context)[: self._rng.randrange(7)]) for context in contexts]

    def _tree(self, truth):
        rng, tree, tip, hidden = self._rng, DraftTree(), ROOT, 0
        for _ in range(self._nodes):
            if hidden < len(truth) and rng.random() < 0.3:
                tip, hidden = self._attach(tree, truth[hidden], tip), hidden + 1
            else:
                token = rng.choice(truth) if truth and rng.random() < 0.5 else rng.randrange(256)
                self._attach(tree, token, rng.randrange(ROOT, len(tree)))
        return tree

    def _attach(self, tree, token, parent):
        return tree.add(token, parent, (1 if parent == ROOT else tree.probs[parent]) * self._rng.uniform(0.5, 1))
