"""Checks a prompt and its options against the model, and makes a request of them."""

import itertools
from collections.abc import Collection, Sequence, Set

from sooner.cache.pages import PAGE_TOKENS
from sooner.drafters.fixed_text import FixedText
from sooner.engine.request import Request
from sooner.errors import PromptTooLongError, RequestError
from sooner.models.base import Model
from sooner.sampling.grammar import Grammar
from sooner.sampling.grammar_hosts import GrammarHosts
from sooner.sampling.noise import Stream, noise_key
from sooner.sampling.params import SamplingParams
from sooner.sampling.policy import Policy
from sooner.sampling.rules import NO_RULES, ModelRules
from sooner.sampling.sampler import Sampler
from sooner.sampling.structure import StructuredOutputs
from sooner.text import sandbox
from sooner.text.formats.outline import Outline
from sooner.text.tokenizer import ChatPrompt, Tokenizer


class Intake:
    """Any thread may call it."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        eos_token_ids: Set[int],
        sampler: Sampler,
        max_model_len: int,
        seed: int,
        rules: ModelRules = NO_RULES,
    ) -> None:
        self.tokenizer = tokenizer
        self.max_model_len = max_model_len
        self._vocab_size, self._max_positions = model.vocab_size, model.max_positions
        self._short_length = model.short_length
        self._eos_token_ids = frozenset(eos_token_ids)
        self._sampler = sampler
        self._seed = seed
        self._rules = rules
        self._arrivals = itertools.count()
        self._grammars = GrammarHosts(lambda: tokenizer.to_json(), model.vocab_size, eos_token_ids)

    def prepare(self, prompt: Sequence[int], params: SamplingParams, *, stream: bool = False) -> Request:
        """A request for one reply, or RequestError. With `stream`, its pieces are kept for the caller to take."""
        self._check_length(len(prompt))
        may_be_text = isinstance(prompt, ChatPrompt) and prompt.outline.may_be_text
        params = self._rules.complete(params, len(prompt), may_be_text=may_be_text)
        self._check_ids("the prompt", prompt)
        self._check_ids("logit_bias", params.logit_bias or ())
        if (params.stop or params.structured_outputs) and not self.tokenizer.vocab_size:
            raise RequestError("stop and structured_outputs read the text, but there is no tokenizer; give tokenizer=")
        structure = StructuredOutputs.from_option(params.structured_outputs)
        outline = prompt.outline.under(params) if isinstance(prompt, ChatPrompt) else None
        tokens = ChatPrompt(prompt, outline) if outline else list(prompt)
        prediction = self._prediction(params)
        # A finished grammar allows nothing but the end.
        eos_token_ids = frozenset() if params.ignore_eos and not structure else self._turn_ends(outline)
        ending_ids = eos_token_ids.union(params.stop_token_ids or ())
        grammar = budget = fixed_text = None
        if structure:
            prelude = outline.prelude(self.tokenizer) if outline and not structure.starts_after else None
            stops = [token for token in params.stop_token_ids or () if may_be_text and token < self._vocab_size]
            host = self._grammars.compile(structure, params.cache_salt)
            grammar = Grammar(host, tokens, prelude, eos_token_ids, stops)
        if outline and params.thinking_token_budget is not None:
            budget = outline.budget(params.thinking_token_budget, self.tokenizer)
        if outline and outline.fixed_texts:
            fixed_text = FixedText(outline.fixed_texts, outline.marks.ids.values())

        arrival = next(self._arrivals)
        seed = noise_key(self._seed, Stream.SEED, arrival) >> 11 if params.seed is None else params.seed  # fits JSON
        policy = Policy(params, seed, tokens, self._sampler, self._vocab_size, ending_ids, grammar, self._rules, budget)
        request = Request(
            arrival,
            tokens,
            params,
            policy,
            self.tokenizer,
            prediction=prediction,
            fixed_text=fixed_text,
            ending_ids=ending_ids,
            max_model_len=self.max_model_len,
            short_length=self._short_length,
            stream=stream,
        )
        if turn_ends := self._eos_token_ids.intersection(tokens):  # Other chats will share the first turn.
            request.marks.add(min(map(tokens.index, turn_ends)) // PAGE_TOKENS)
        return request

    def close(self) -> None:
        self._grammars.close()
        sandbox.end_helpers()

    def _turn_ends(self, outline: Outline | None) -> frozenset[int]:
        """Some files leave the token with which the model awaits a tool's result out of their end-of-text tokens."""
        token = self.tokenizer.added_ids.get(outline.format.calls.turn_end) if outline else None
        return self._eos_token_ids if token is None else self._eos_token_ids | {token}

    def _check_length(self, length: int) -> None:
        limit = self.max_model_len
        if not length:
            raise RequestError("the prompt is empty; give at least one token")
        if length >= limit:
            remedy = "shorten it" + (", or raise max_model_len or kv_cache_gb" if limit < self._max_positions else "")
            raise PromptTooLongError.of(f"{length} tokens > {limit - 1}", limit, remedy)

    def _prediction(self, params: SamplingParams) -> Sequence[int]:
        if isinstance(params.prediction, str):
            return self.tokenizer.encode(params.prediction, add_special_tokens=False)
        self._check_ids("the prediction", params.prediction or ())
        return params.prediction or ()

    def _check_ids(self, what: str, tokens: Collection[int]) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self._vocab_size:
                raise RequestError(f"{what} holds token id {token}; use ids from 0 to {self._vocab_size - 1}")
