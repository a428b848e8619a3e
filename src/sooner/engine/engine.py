"""The loop. Plain decoding is this loop with empty trees."""

import time
from collections import deque
from functools import partial

import torch

from sooner.backends.base import Segment
from sooner.cache.disk.store import DiskStore
from sooner.cache.paging import Paging
from sooner.drafters.base import DraftContext, Outcome
from sooner.engine.commit import append_tokens, score_prompt
from sooner.engine.intake import Intake
from sooner.engine.openings import grant_openings, measure
from sooner.engine.request import Request
from sooner.engine.scheduler import Chunk, Scheduler
from sooner.errors import one_line
from sooner.models.base import KeptPath, Model
from sooner.sampling.grammar import await_masks
from sooner.sampling.sampler import UNDRAWABLE
from sooner.speculation.speculator import Speculator
from sooner.tree import DraftTree
from sooner.verifiers.base import Claim, Verdict, Verifier

_NO_GUESSES = DraftTree()


class Engine:
    """One thread at a time may call `step` and `settle`; any may call `prepare`, `add` and `abort`."""

    def __init__(
        self,
        model: Model,
        intake: Intake,
        paging: Paging,
        speculator: Speculator,
        verifier: Verifier,
        *,
        max_batch: int,
        chunk_size: int,
        disk: DiskStore | None = None,
    ) -> None:
        self.model = model
        self.tokenizer = intake.tokenizer
        self.prepare = intake.prepare
        self.max_model_len = intake.max_model_len
        self.max_batch = max_batch
        self.speculator = speculator
        self.verifier = verifier
        preempt = partial(_preempt, model, speculator)
        self.scheduler = Scheduler(paging, max_batch, chunk_size, preempt, model.shares_prefixes, speculator.cost, disk)
        self._intake = intake
        self._step_seconds = 0.0
        self._added: deque[Request] = deque()
        self._aborted: deque[Request] = deque()

    def add(self, request: Request) -> None:
        self._added.append(request)

    def abort(self, request: Request) -> None:
        """End the request before the next step, unless it has ended. It need not have been added yet."""
        self._aborted.append(request)

    @property
    def is_idle(self) -> bool:
        return not (self._added or self.scheduler.waiting or self.scheduler.running)

    def step(self) -> list[Outcome]:
        """Advance every request that can run. If that is interrupted, they all end, and the engine stays usable."""
        try:
            self.settle()
            if not (chunks := self._with_masks(self.scheduler.schedule(self._step_seconds))):
                return []
            started = time.perf_counter()
            outcomes = self._run(chunks)
            self._step_seconds = time.perf_counter() - started
            self.scheduler.save()
            return outcomes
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

    def close(self) -> None:
        if self.scheduler.disk:
            self.scheduler.disk.close()
        self._intake.close()
        self.model.close()
        self.speculator.close()

    def _with_masks(self, chunks: list[Chunk]) -> list[Chunk]:
        """A request whose grammar has not yet said what may come next sits the step out."""
        grammars = [grammar for chunk in chunks if (grammar := chunk.request.policy.grammar) and chunk.needs_logits]
        if not grammars:
            return chunks
        for grammar in grammars:  # To cut another verifier's walk short could bias it.
            grammar.waits = not self.verifier.keeps_text
        late = set(await_masks(grammars, self._step_seconds, has_other_work=len(grammars) < len(chunks)))
        return [chunk for chunk in chunks if chunk.request.policy.grammar not in late]

    def _run(self, chunks: list[Chunk]) -> list[Outcome]:
        bring_guesses = any(request.brings_guesses for request, _ in chunks)
        is_skipped = not bring_guesses and all(count == 1 for _, count in chunks) and self.speculator.skips()
        guesses = {} if is_skipped else self._guess(chunks, bring_guesses)
        trees = [guesses.get(request.context, _NO_GUESSES) for request, _ in chunks]
        logits = self.model.forward([self._segment(chunk, tree) for chunk, tree in zip(chunks, trees, strict=True)])

        requests, claims, row = [], [], 0
        for chunk, tree in zip(chunks, trees, strict=True):
            request, outputs = chunk.request, chunk.outputs
            if request.scores_prompt:
                score_prompt(request, chunk.length, row, logits)
            if chunk.needs_logits:
                requests.append(request)
                claims.append(Claim(tree, row + outputs - 1, len(request.tokens), request.policy))
            else:
                self.scheduler.advance(request, request.computed + chunk.length)
            row += outputs + len(tree)
        verdicts = self.verifier.verify(claims, logits)

        outcomes = self._commit(requests, claims, verdicts, logits)
        self.model.wait()
        if not is_skipped:
            self.speculator.observe(outcomes, logits)
        for request in requests:
            if request.reply is not None:
                self._release(request)
        return outcomes

    def _guess(self, chunks: list[Chunk], bring_guesses: bool) -> dict[DraftContext, DraftTree]:
        step, speculator = measure(chunks), self.speculator
        if speculator.ensemble.is_resting and not bring_guesses:
            return speculator.rest(step)
        return speculator.propose(step, partial(grant_openings, chunks, self.scheduler), self.scheduler.coming_batch)

    def _segment(self, chunk: Chunk, tree: DraftTree) -> Segment:
        (request, count), outputs = chunk, chunk.outputs + len(tree)
        start, end = request.computed, request.computed + count
        tokens = request.tokens[start:end] + tree.tokens
        parents = [*range(-1, count - 1), *[parent + count for parent in tree.parents]]
        state = self.scheduler.paging.use_state(request, start, end)
        return Segment(request.pages, start, tokens, parents, outputs, request.window_pages, request.is_long, state)

    def _commit(
        self, requests: list[Request], claims: list[Claim], verdicts: list[Verdict], logits: torch.Tensor
    ) -> list[Outcome]:
        outcomes, paths = [], []
        for request, claim, verdict in zip(requests, claims, verdicts, strict=True):
            if claim.policy.grammar and verdict.path and verdict.tokens[-1:] == [UNDRAWABLE]:
                # The mask after the last guess may only be late. If not, the next step fails, as plain decoding would.
                verdict.path, verdict.tokens = verdict.path[:-1], verdict.tokens[:-1]
            append_tokens(request, claim, verdict, logits)
            if new_tokens := request.tokens[claim.position :]:
                outcomes.append(Outcome(request.context, new_tokens, claim.tree, claim.first_row))
                kept = verdict.path[: len(new_tokens) - 1]
                state = self.scheduler.paging.use_state(request, claim.position, claim.position + len(kept))
                paths.append(KeptPath(request.pages, claim.position, kept, request.window_pages, state))
                self.scheduler.advance(request, len(request.tokens) - 1)
        self.model.keep(paths)
        return outcomes

    def _release(self, request: Request) -> None:
        """The one way out, for every ending."""
        self.scheduler.remove(request)
        self._free(request)

    def _free(self, request: Request) -> None:
        self.model.free(request.pages)
        self.speculator.release(request.context)
        if grammar := request.policy.grammar:
            grammar.release()

    def _abandon_step(self, error: BaseException) -> None:
        """Pages may be half written and books half kept, so nothing of them is trusted."""
        requests = [*self.scheduler.running, *self.scheduler.waiting]
        self.scheduler.reset()
        message = self.model.fault or f"the engine was interrupted ({one_line(error)}); send the request again"
        for request in requests:
            if request.reply is None:
                request.finish("error", error=message)
            self._free(request)


def _preempt(model: Model, speculator: Speculator, request: Request) -> None:
    """No method, since a cycle through the scheduler would keep a closed engine's memory until a collection."""
    model.free(request.pages)
    speculator.preempt(request.context)
