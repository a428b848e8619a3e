"""The loop. Plain decoding is this loop with empty trees."""

import itertools
from collections import deque
from collections.abc import Sequence, Set
from dataclasses import dataclass

from sooner.backends.base import Segment
from sooner.cache.pages import PagePool
from sooner.drafters.base import DraftContext, Outcome
from sooner.engine.request import Request
from sooner.engine.scheduler import Chunk, Scheduler
from sooner.engine.speculator import Speculator
from sooner.errors import RequestError, one_line
from sooner.models.base import KeptPath, Model
from sooner.sampling.noise import Stream, noise_key
from sooner.sampling.params import SamplingParams
from sooner.sampling.sampler import UNDRAWABLE
from sooner.text.tokenizer import Tokenizer
from sooner.tree import DraftTree
from sooner.verifiers.base import Claim, Verdict, Verifier


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_batch: int
    chunk_size: int


class Engine:
    """One thread at a time may call `step` and `settle`; any may call `prepare`, `add` and `abort`."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        eos_token_ids: Set[int],
        pool: PagePool,
        speculator: Speculator,
        verifier: Verifier,
        limits: Limits,
        seed: int,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.speculator = speculator
        self.verifier = verifier
        self.limits = limits
        self.scheduler = Scheduler(
            pool, limits.max_batch, limits.chunk_size, lambda request: speculator.preempt(request.context)
        )
        self._eos_token_ids = eos_token_ids
        self._seed = seed
        self._arrivals = itertools.count()
        self._added: deque[Request] = deque()
        self._aborted: deque[Request] = deque()

    def prepare(self, prompt: Sequence[int], params: SamplingParams, *, stream: bool = False) -> Request:
        """A request to `add`, or RequestError. With `stream`, its pieces are kept for the caller to take."""
        self._check(prompt)
        arrival = next(self._arrivals)
        seed = noise_key(self._seed, Stream.SEED, arrival) >> 11 if params.seed is None else params.seed  # fits JSON
        context = DraftContext(arrival, list(prompt), len(prompt), params, seed, self._prediction(params))
        return Request(context, self.tokenizer, self._eos_token_ids, self.limits.max_model_len, stream=stream)

    def add(self, request: Request) -> None:
        self._added.append(request)

    def abort(self, request: Request) -> None:
        """End the request before the next step, unless it has ended. It need not have been added yet."""
        self._aborted.append(request)

    @property
    def is_idle(self) -> bool:
        return not (self._added or self.scheduler.waiting or self.scheduler.running)

    def step(self) -> None:
        """Advance every running request. If that is interrupted, they all end, and the engine stays usable."""
        try:
            self.settle()
            if chunks := self.scheduler.schedule():
                self._run(chunks)
        except BaseException as error:
            self._abandon_step(error)
            raise

    def settle(self) -> None:
        """Take in the requests that were added and aborted."""
        aborted = [self._aborted.popleft() for _ in range(len(self._aborted))]
        while self._added:
            if (request := self._added.popleft()).reply is None:
                self.scheduler.waiting.append(request)
        for request in aborted:
            if request.reply is None:
                request.finish("abort")
                self._release(request)

    def _run(self, chunks: list[Chunk]) -> None:
        trees = self.speculator.propose(chunks, self.scheduler)
        logits = self.model.forward([_segment(chunk, tree) for chunk, tree in zip(chunks, trees, strict=True)])

        requests, claims, row = [], [], 0
        for chunk, tree in zip(chunks, trees, strict=True):
            request = chunk.request
            if chunk.needs_logits:
                requests.append(request)
                claims.append(Claim(tree, row, len(request.tokens), request.params, request.context.seed))
                row += 1 + len(tree)
            else:
                self.scheduler.advance(request, request.computed + chunk.length)
        verdicts = self.verifier.verify(claims, logits)

        outcomes = self._commit(requests, claims, verdicts)
        self.speculator.observe(outcomes, logits)
        for request in requests:
            if request.reply is not None:
                self._release(request)

    def _commit(self, requests: list[Request], claims: list[Claim], verdicts: list[Verdict]) -> list[Outcome]:
        outcomes, paths = [], []
        for request, claim, verdict in zip(requests, claims, verdicts, strict=True):
            _append_tokens(request, claim.tree, verdict)
            if new_tokens := request.tokens[claim.position :]:
                outcomes.append(Outcome(request.context, new_tokens, claim.tree, claim.first_row))
                paths.append(KeptPath(request.pages, claim.position, verdict.path[: len(new_tokens) - 1]))
                self.scheduler.advance(request, len(request.tokens) - 1)
        self.model.keep(paths)
        return outcomes

    def _release(self, request: Request) -> None:
        """The one way out, for every ending."""
        self.scheduler.remove(request)
        self.speculator.release(request.context)

    def _abandon_step(self, error: BaseException) -> None:
        """Pages may be half written and books half kept, so nothing of them is trusted."""
        requests = [*self.scheduler.running, *self.scheduler.waiting]
        self.scheduler.running.clear()
        self.scheduler.waiting.clear()
        self.scheduler.pool.reset()
        for request in requests:
            if request.reply is None:
                request.finish("error", error=f"the engine was interrupted ({one_line(error)}); send the request again")
            self.speculator.release(request.context)

    def _check(self, prompt: Sequence[int]) -> None:
        limit = self.limits.max_model_len
        if not prompt:
            raise RequestError("the prompt is empty; give at least one token")
        if len(prompt) >= limit:
            remedy = "shorten it" + (
                ", or raise max_model_len or kv_cache_gb" if limit < self.model.max_positions else ""
            )
            raise RequestError(
                f"the prompt has {len(prompt):,} tokens, leaving none of the context's {limit:,}; {remedy}"
            )
        self._check_ids("prompt", prompt)

    def _prediction(self, params: SamplingParams) -> Sequence[int]:
        if isinstance(params.prediction, str):
            return self.tokenizer.encode(params.prediction, add_special_tokens=False)
        self._check_ids("prediction", params.prediction or ())
        return params.prediction or ()

    def _check_ids(self, what: str, tokens: Sequence[int]) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self.model.vocab_size:
                raise RequestError(f"the {what} holds token id {token}; use ids from 0 to {self.model.vocab_size - 1}")


def _segment(chunk: Chunk, tree: DraftTree) -> Segment:
    request, count = chunk
    tokens = request.tokens[request.computed : request.computed + count] + tree.tokens
    parents = [*range(-1, count - 1), *[parent + count for parent in tree.parents]]
    return Segment(request.pages, request.computed, tokens, parents, 1 + len(tree) if chunk.needs_logits else 0)


def _append_tokens(request: Request, tree: DraftTree, verdict: Verdict) -> None:
    request.stats.steps += request.stats.output_tokens > 0
    request.stats.drafted_tokens += len(tree)
    for token, node in itertools.zip_longest(verdict.tokens, verdict.path):
        if token == UNDRAWABLE:
            request.finish("error", error="the model's logits are not finite; try weights=float32, or other weights")
        else:
            request.append(token, None if node is None else tree.sources[node])
        if request.reply is not None:
            break
