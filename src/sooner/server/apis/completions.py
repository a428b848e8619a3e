"""OpenAI's completions."""

import itertools
from collections.abc import Iterator, Sequence

from sooner.chat.errors import BodyError
from sooner.chat.prompter import Prepared
from sooner.chat.protocol import CompletionRequest
from sooner.chat.sampling import read_params
from sooner.engine.call import Call
from sooner.replies import Piece
from sooner.sampling.params import SamplingParams
from sooner.server.apis.choices import Choice, ChoicesExchange
from sooner.server.outputs import Output
from sooner.server.preparer import Preparer
from sooner.server.scores import Json, begins_in, echo_offsets
from sooner.text.detokenizer import Detokenizer
from sooner.text.infill import Gap
from sooner.text.tokenizer import Tokenizer

DEFAULT_TOKENS = 16
"""As OpenAI's."""


class CompletionBody(CompletionRequest):
    suffix: str = ""

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.max_tokens == 0


class Completions(ChoicesExchange[CompletionBody]):
    path, body_type, id_prefix = "/v1/completions", CompletionBody, "cmpl-"

    def __init__(self, body: CompletionBody, model_name: str) -> None:
        super().__init__(body, model_name, "text_completion", {"text": ""})

    @property
    def reply_count(self) -> int:
        return self.body.n * len(self.body.prompts)

    def prepare(self, preparer: Preparer, tenant: str | None) -> None:
        body, tokenizer, call = self.body, preparer.tokenizer, Call(tenant)
        asked = body.model_copy(update={"max_tokens": 1}) if body.only_echoes else body
        if all(length is None for length in (body.max_tokens, preparer.defaults.max_tokens)):
            asked = body.model_copy(update={"max_tokens": DEFAULT_TOKENS})
        params = read_params(asked, preparer.defaults, tenant)
        for prompt in body.prompts:
            prepared = self._prompt(preparer, prompt, params)
            params = prepared.params  # The prediction is encoded once.
            self.outputs += (outputs := preparer.plain(prepared, call))
            echo = "" if not body.echo else prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
            self._choices += [_CompletionChoice(output, body, tokenizer, echo) for output in outputs]

    def _prompt(self, preparer: Preparer, prompt: str | Sequence[int], params: SamplingParams) -> Prepared:
        if not self.body.suffix:
            return preparer.prompter.completion(prompt, params, self.body.add_special_tokens)
        if self.body.echo or not isinstance(prompt, str):
            raise BodyError("suffix goes with neither echo nor token ids; send the prompt as text", param="suffix")
        return preparer.infill(Gap(prompt, self.body.suffix), params)[0]


class _CompletionChoice(Choice):
    def __init__(self, output: Output, body: CompletionBody, tokenizer: Tokenizer, echo: str) -> None:
        super().__init__(output, body, tokenizer)
        self._echo = echo
        self._is_echoing, self._only_echoes = body.echo, body.only_echoes
        # Pieces cannot give the offsets, since they hold back what may become a stop string.
        skips = self.request.params.skip_special_tokens
        self._text = Detokenizer(tokenizer, self.request.tokens, skip_special_tokens=skips)
        self._written = 0

    def _fill(self, choice: Json, pieces: list[Piece], positions: range) -> bool:
        if self._only_echoes:
            pieces, positions, self.output.tokens_sent, choice["finish_reason"] = [], range(0), 0, "length"
        choice["text"] = ("" if self.has_begun else self._echo) + "".join(pieces)
        request = self.request
        if request.logprobs is not None:
            spans, offsets = [(request.logprobs, positions)], self._offsets(positions)
            if self._is_echoing and not self.has_begun and (prompt := request.prompt_logprobs):
                spans.insert(0, (prompt, range(len(prompt))))
                tokens = itertools.islice(request.tokens, len(prompt))
                offsets = itertools.chain(echo_offsets(self._tokenizer, tokens, self._echo), offsets)
            choice["logprobs"] = self._scores.of_completion(spans, request.tokens[0], offsets)
        return bool(choice["text"])

    def _offsets(self, positions: range) -> Iterator[int]:
        """Where each token begins in the text. Those of a stop string that was cut off stand at its end."""
        for position in positions:
            token = self.request.tokens[self.request.context.prompt_length + position]
            piece = self._text.push(token)
            offset = self._written + begins_in(piece, self._tokenizer.token_bytes(token))
            self._written += len(piece)
            reply = self.output.reply
            yield len(self._echo) + (min(offset, len(reply.text)) if reply else offset)
