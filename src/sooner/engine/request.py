"""One request's state, from its arrival to its reply."""

import time
from collections import deque
from collections.abc import Set

from sooner.cache.pages import PrefixDigests
from sooner.drafters.base import DraftContext
from sooner.replies import FinishReason, Logprobs, Piece, Reply, Stats
from sooner.text.detokenizer import Detokenizer
from sooner.text.tokenizer import Tokenizer


class Request:
    """Always `computed < len(tokens)`: the last token's logits are still to come."""

    def __init__(
        self, context: DraftContext, tokenizer: Tokenizer, ending_ids: Set[int], max_model_len: int, *, stream: bool
    ) -> None:
        assert context.policy is not None
        self.policy = context.policy
        self.context = context
        self.params = params = context.params
        self.tokens = context.tokens
        self.pages = context.pages
        self.computed = 0
        """Tokens whose keys and values are in the pages."""
        self.digests = PrefixDigests(self.tokens, params.cache_salt)
        self.max_length = min(max_model_len, len(self.tokens) + (params.max_tokens or max_model_len))
        self.stats = Stats(prompt_tokens=len(self.tokens))
        self.pieces: deque[Piece] = deque(maxlen=None if stream else 0)
        """Output that the caller has yet to take."""
        self.reply: Reply | None = None
        self.logprobs: list[Logprobs] | None = None if params.logprobs is None else []
        self.prompt_logprobs: list[Logprobs | None] | None = None if params.prompt_logprobs is None else [None]
        self._ending_ids = ending_ids
        self._text = Detokenizer(
            tokenizer,
            self.tokens,
            stop=params.stop or (),
            include_stop=params.include_stop_str_in_output,
            skip_special_tokens=params.skip_special_tokens,
        )
        self.arrival = time.perf_counter()

    @property
    def is_decoding(self) -> bool:
        return self.stats.output_tokens > 0 and self.computed == len(self.tokens) - 1

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.context.prompt_length

    def append(self, token: int, drafter: str | None, logprobs: Logprobs | None = None) -> None:
        """Commit one token. Only this checks for stops, so a run of accepted guesses ends where plain decoding does."""
        stats = self.stats
        self.tokens.append(token)
        stats.output_tokens += 1
        if stats.output_tokens == 1:
            stats.first_token_seconds = time.perf_counter() - self.arrival
        if drafter is not None:
            stats.accepted_by[drafter] = stats.accepted_by.get(drafter, 0) + 1
        if self.logprobs is not None and logprobs is not None:
            self.logprobs.append(logprobs)

        is_stop = token in self._ending_ids
        is_shown = not is_stop or self.params.include_stop_str_in_output
        text = self._text.push(token, may_stop=stats.output_tokens > self.params.min_tokens) if is_shown else ""
        piece = Piece(text, token, drafter, logprobs)
        if is_stop or self._text.stopped is not None:
            self.finish("stop", last=piece)
        elif len(self.tokens) >= self.max_length:
            self.finish("length", last=piece)
        else:
            self.pieces.append(piece)

    def finish(self, reason: FinishReason, *, error: str | None = None, last: Piece = Piece("")) -> None:  # noqa: B008
        held_back = self._text.finish()
        if self.stats.steps:
            self.stats.decode_seconds = time.perf_counter() - self.arrival - self.stats.first_token_seconds
        prompt_length = self.context.prompt_length
        reply = Reply(
            text=self._text.text,
            token_ids=self.tokens[prompt_length:],
            finish_reason=reason,
            stop_reason=last.token_id if last.token_id in (self.params.stop_token_ids or ()) else self._text.stopped,
            error=error,
            logprobs=self.logprobs,
            prompt_logprobs=self.prompt_logprobs,
            prompt_token_ids=self.tokens[:prompt_length],
            seed=self.context.seed,
            stats=self.stats,
        )
        self.pieces.append(Piece(last + held_back, last.token_id, last.drafter, last.logprobs, reply))
        self.reply = reply
