"""One request's state, from its arrival to its reply."""

import time
from collections.abc import Sequence, Set

from sooner.cache.paging import PagedText
from sooner.drafters.base import DraftContext
from sooner.drafters.fixed_text import FixedText
from sooner.engine.call import UNNAMED_CALL, Call
from sooner.engine.pieces import Pieces
from sooner.replies import FinishReason, Piece, Reply, Stats
from sooner.sampling.logprobs import Scores, ScoreTable
from sooner.sampling.params import SamplingParams
from sooner.sampling.policy import Policy
from sooner.text.detokenizer import Detokenizer
from sooner.text.tokenizer import Tokenizer


class Request(PagedText):
    """Always `computed < len(tokens)`: the last token's logits are still to come."""

    def __init__(
        self,
        number: int,
        tokens: list[int],
        params: SamplingParams,
        policy: Policy,
        tokenizer: Tokenizer,
        *,
        prediction: Sequence[int],
        fixed_text: FixedText | None,
        ending_ids: Set[int],
        max_model_len: int,
        short_length: int,
        stream: bool,
    ) -> None:
        super().__init__(tokens, params.cache_salt, short_length)
        self.params, self.policy, self.prompt_length = params, policy, len(tokens)
        self.context = DraftContext(
            number,
            tokens,
            len(tokens),
            params,
            policy.seed,
            prediction,
            self.pages,
            policy=policy,
            marks=self.marks,
            window_pages=self.window_pages,
            fixed_text=fixed_text,
        )
        """The drafters' view of it."""
        self.max_length = min(max_model_len, len(self.tokens) + (params.max_tokens or max_model_len))
        self.stats = Stats(prompt_tokens=len(self.tokens))
        self.call = UNNAMED_CALL
        self.last_step = 0
        """The number of the latest step that it was in."""
        self.may_displace = True
        """Whether others may still have to make room for it. Only once, or two could take turns for ever."""
        self.reply: Reply | None = None
        bytes_of, count = tokenizer.token_bytes, params.prompt_logprobs
        self.logprobs = None if params.logprobs is None else ScoreTable(params.logprobs, bytes_of)
        self.prompt_logprobs = None if count is None else ScoreTable.for_prompt(count, bytes_of)
        self.pieces = Pieces(self.logprobs, is_kept=stream)
        self._ending_ids = ending_ids
        self._text = Detokenizer.of_reply(tokenizer, tokens, params)
        self.arrival = time.perf_counter()

    def join(self, call: Call) -> None:
        """Before it is added. A call's requests in a row that have one prompt score it once."""
        self.call = call
        if self.prompt_logprobs is not None:
            self.prompt_logprobs = call.scores_of(self.tokens[:], self.prompt_logprobs)

    @property
    def brings_guesses(self) -> bool:
        """Whether it has some even while the drafters rest: a prediction, forced tokens, or a call's fixed text."""
        fixed_text = self.context.fixed_text
        return bool(self.context.prediction or self.policy.grammar or (fixed_text and fixed_text.after(self.tokens)))

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_decoding(self) -> bool:
        return self.stats.output_tokens > 0 and self.computed == len(self.tokens) - 1

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length

    def append(self, token: int, drafter: str | None, scores: Scores | None = None) -> None:
        """Commit one token. Only this checks for stops, so a run of accepted guesses ends where plain decoding does."""
        stats = self.stats
        self.tokens.append(token)
        stats.output_tokens += 1
        if stats.output_tokens == 1:
            stats.first_token_seconds = time.perf_counter() - self.arrival
        if drafter is not None:
            stats.accepted_by[drafter] = stats.accepted_by.get(drafter, 0) + 1
        if self.logprobs is not None and scores is not None:
            self.logprobs.add(scores)

        is_stop = token in self._ending_ids
        is_shown = not is_stop or self.params.include_stop_str_in_output
        text = self._text.push(token, may_stop=stats.output_tokens > self.params.min_tokens) if is_shown else ""
        if is_stop or self._text.stopped is not None:
            self.finish("stop", last=Piece(text, token, drafter))
        elif len(self.tokens) >= self.max_length:
            self.finish("length", last=Piece(text, token, drafter))
        else:
            self.pieces.append(text, token, drafter)

    def finish(self, reason: FinishReason, *, error: str | None = None, last: Piece = Piece("")) -> None:  # noqa: B008
        held_back = self._text.finish()
        if reason == "length" and self._text.stopped is not None:  # It was held back in case reasoning followed.
            reason = "stop"
        if self.stats.steps:
            self.stats.decode_seconds = time.perf_counter() - self.arrival - self.stats.first_token_seconds
        text = self._text.text
        reply = Reply(
            text=text,
            content=text,
            token_ids=self.tokens[self.prompt_length :],
            finish_reason=reason,
            stop_reason=last.token_id if last.token_id in (self.params.stop_token_ids or ()) else self._text.stopped,
            error=error,
            logprobs=self.logprobs,
            prompt_logprobs=self.prompt_logprobs,
            prompt_token_ids=self.tokens[: self.prompt_length],
            seed=self.policy.seed,
            stats=self.stats,
        )
        self.pieces.append(last + held_back, last.token_id, last.drafter, reply)
        self.reply = reply
