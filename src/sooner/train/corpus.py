"""The prompts and recorded answers of a training file, as token ids."""

import hashlib
import heapq
import logging
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from sooner.data import Record, read_records
from sooner.data.framing import Framing, Prompt, as_messages, assistant_turns
from sooner.errors import FileError, OptionError, RequestError
from sooner.text.encoding import encode_prompt
from sooner.text.tokenizer import Tokenizer
from sooner.train.recipe import Recipe

logger = logging.getLogger("sooner")

HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 32
SHORTEST_ANSWER = 2
"""The first token comes from the target, and the drafter guesses the second."""


class Example(NamedTuple):
    prompt: list[int]
    answer: list[int] | None
    """None if the target is to write it."""
    group: bytes
    """Names the opening of its conversation, whose turns and repeats must not lie on both sides of the split."""


class Corpus:
    """Reads the file through once to check and measure it, and again for each pass. It keeps only `held_out`."""

    def __init__(self, recipe: Recipe, tokenizer: Tokenizer, max_length: int, vocab_size: int) -> None:
        self._recipe, self._tokenizer = recipe, tokenizer
        self._max_length, self._vocab_size = max_length, vocab_size
        self._framing = Framing(is_chat=tokenizer.has_chat_template and not recipe.raw)
        self.count = self.most_tokens = 0
        """Over all samples, with every answer at its full length."""
        self._too_long = entries = 0
        digest, firsts, sizes = hashlib.sha256(), dict[bytes, Example](), Counter[bytes]()
        for example in self._examples():
            digest.update(repr(example[:2]).encode())
            copies = 1 if example.answer else recipe.samples
            entries, self.count = entries + 1, self.count + copies
            self.most_tokens += copies * min(
                len(example.prompt) + len(example.answer or range(recipe.max_tokens)), max_length
            )
            firsts.setdefault(example.group, example)
            sizes[example.group] += copies
            if len(firsts) > MOST_HELD_OUT + 1:
                del firsts[last := max(firsts)], sizes[last]
        self.fingerprint = digest.hexdigest()

        if len(firsts) < 2:
            hint = f" ({self._too_long} are longer than --max-length)" if self._too_long else ""
            raise FileError(f"{recipe.data} has nothing to learn from{hint}; give at least two different prompts")
        if self._too_long:
            logger.warning(
                "%d prompts leave no room for an answer within --max-length, and are left out", self._too_long
            )
        size = min(max(round(HELD_OUT_SHARE * entries), 1), len(firsts) - 1)
        self.held_out = [firsts[group] for group in heapq.nsmallest(size, firsts)]
        self.training_count = self.count - sum(sizes[example.group] for example in self.held_out)

    def training(self) -> Iterator[Example]:
        """Every prompt once before any comes again, so that a run that is cut short has seen the most."""
        held_out = {example.group for example in self.held_out}
        for sample in range(self._recipe.samples):
            yield from (one for one in self._examples() if one.group not in held_out and not (sample and one.answer))

    def _examples(self) -> Iterator[Example]:
        for record in read_records(self._recipe.data):
            if record.error:
                raise FileError(record.error)
            try:
                exchanges = [
                    (encode_prompt(self._tokenizer, prompt), answer) for prompt, answer in self._exchanges(record)
                ]
                if any(not prompt or max(prompt) >= self._vocab_size for prompt, _ in exchanges):
                    raise RequestError("the prompt is empty or has ids beyond the model's vocabulary; correct it")
            except (OptionError, RequestError) as error:
                raise FileError(f"{self._recipe.data}, line {record.line}: {error}") from None
            for prompt, answer in exchanges:
                room = self._max_length - len(prompt)
                tokens = (
                    self._encode_answer(answer)[:room] if self._recipe.keep_answers and answer is not None else None
                )
                self._too_long += room < SHORTEST_ANSWER
                if room >= SHORTEST_ANSWER and (tokens is None or len(tokens) >= SHORTEST_ANSWER):
                    yield Example(prompt, tokens, hashlib.sha256(repr(exchanges[0][0]).encode()).digest())

    def _exchanges(self, record: Record) -> list[tuple[Prompt, str | None]]:
        """Each of the assistant's turns, after the history as it was recorded."""
        prompt = self._framing.frame_record(record)
        messages = as_messages(prompt) or []
        is_open = not messages or messages[-1]["role"] != "assistant"
        return [*assistant_turns(messages), *[(prompt, record.response)] * is_open]

    def _encode_answer(self, answer: str) -> list[int]:
        end = self._tokenizer.eos_token_id
        return self._tokenizer.encode_answer(answer) + ([] if end is None else [end])
