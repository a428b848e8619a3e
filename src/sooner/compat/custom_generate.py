"""Sooner as the decoding method of transformers' `generate`."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import torch
from transformers.generation.utils import GenerateDecoderOnlyOutput

from sooner.compat.embedding import embed_engine, seed_from_torch
from sooner.errors import OptionError
from sooner.llm import LLM
from sooner.sampling.params import SamplingParams
from sooner.sampling.processors import MultinomialProcessor

_UNSUPPORTED_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
_BOOKKEEPING = ("attention_mask", "position_ids", "cache", "past_key_values", "cache_params", "cache_position")


class Speculative:
    """`model.generate(..., custom_generate=Speculative())`. Reuse it, and its drafters keep what they learn.

    `options` are those of `LLM`. Give a streamer here: transformers does not pass its own on.
    """

    def __init__(self, *, streamer: Any = None, **options: Any) -> None:
        self._streamer = streamer
        self._options = options
        self._model: Any = None
        self._llm: LLM | None = None

    def __call__(
        self,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        _refuse_unsupported(generation_config, model_kwargs)
        if self._streamer is not None and len(input_ids) > 1:
            raise OptionError("a streamer follows one text; give one prompt")
        if generation_config.guidance_scale not in (None, 1) and len(input_ids) > 1:
            raise OptionError("guidance_scale keeps a cache, which follows one text; give one prompt")
        if self._llm is None or model is not self._model:
            self._model, self._llm = model, embed_engine(model, **self._options)
        mask = model_kwargs.get("attention_mask")
        prompts = [(ids if mask is None else ids[mask[row].bool()]).tolist() for row, ids in enumerate(input_ids)]
        if self._streamer is not None:
            self._streamer.put(input_ids.cpu())
        try:
            rows = [
                list(
                    self._continue(
                        _Row(input_ids, row, len(prompt), logits_processor, generation_config.do_sample),
                        prompt,
                        stopping_criteria,
                    )
                )
                for row, prompt in enumerate(prompts)
            ]
        finally:
            if self._streamer is not None:
                self._streamer.end()
        padding = 0 if generation_config._pad_token_tensor is None else int(generation_config._pad_token_tensor)
        padded = [row + [padding] * (max(map(len, rows)) - len(row)) for row in rows]
        sequences: Any = torch.cat([input_ids, input_ids.new_tensor(padded)], dim=1)
        return GenerateDecoderOnlyOutput(sequences) if generation_config.return_dict_in_generate else sequences

    def _continue(self, row: "_Row", prompt: list[int], stopping_criteria: Any) -> Iterator[int]:
        assert self._llm is not None
        longest = stopping_criteria.max_length
        params = SamplingParams(
            logits_processor=row if row.processors else None,
            temperature=0 if row.is_greedy else 1,
            seed=0 if row.is_greedy else seed_from_torch(),
            max_tokens=None if longest is None else max(longest - row.input_ids.shape[1], 1),
            ignore_eos=True,
        )
        output: list[int] = []
        with closing(self._llm.stream(prompt, params)) as pieces:
            for piece in pieces:
                assert piece.token_id is not None
                output.append(piece.token_id)
                if self._streamer is not None:
                    self._streamer.put(torch.tensor([piece.token_id]))
                yield piece.token_id
                if stopping_criteria(row.batch_with(output), None)[row.index]:
                    return


class _Row(MultinomialProcessor):
    """transformers' processors, which include temperature and filters, for one row of a batch."""

    _reads_text = True

    def __init__(self, input_ids: torch.Tensor, index: int, prompt_length: int, processors: Any, samples: bool) -> None:
        super().__init__(1.0)
        self.input_ids, self.index, self.processors = input_ids, index, processors
        self._prompt_length = prompt_length
        self._samples = samples

    @property
    def is_greedy(self) -> bool:
        return not self._samples

    def batch_with(self, output: Sequence[int]) -> torch.Tensor:
        """Processors and criteria may be bound to the batch's shape, so each row is given this one's output."""
        return torch.cat([self.input_ids, self.input_ids.new_tensor(output).expand(len(self.input_ids), -1)], dim=1)

    def _process_after(self, logits: torch.Tensor, tokens: Sequence[int], path: Sequence[int]) -> torch.Tensor:
        ids = self.batch_with([*tokens[self._prompt_length :], *path])
        scores: torch.Tensor = self.processors(ids, logits.to(ids.device).repeat(len(ids), 1))
        return scores[self.index]


def _refuse_unsupported(config: Any, model_kwargs: dict[str, Any]) -> None:
    names = [name for name in _UNSUPPORTED_OUTPUTS if config.return_dict_in_generate and getattr(config, name)]
    names += ["num_beams"] if (config.num_beams or 1) > 1 else []
    names += [name for name, value in model_kwargs.items() if torch.is_tensor(value) and name not in _BOOKKEEPING]
    if names:
        raise OptionError(f"Sooner's decoding does not support {names[0]}; drop it, or drop custom_generate")
