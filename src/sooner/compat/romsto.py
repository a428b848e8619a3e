"""The generation functions of romsto/Speculative-Decoding, with their signatures and results.

`pad_token_id`, `use_cache` and `first_target` are accepted and change nothing: the engine needs no padding, always
caches, and always takes the first token from the target.
"""

from collections.abc import Sequence
from typing import Any

import torch

from sooner.compat.embedding import embed_engine, seed_from_torch
from sooner.compat.ngram_storage import INgramStorage, StorageDrafter
from sooner.errors import OptionError
from sooner.replies import Reply
from sooner.sampling.params import SamplingParams
from sooner.sampling.processors import GreedyProcessor, LogitsProcessor
from sooner.sampling.sampler import Row
from sooner.speculation.draft_choices import ModelChoice
from sooner.verifiers import Claim, MatchVerifier, RejectionVerifier, Verdict, Verifier

_GREEDY = GreedyProcessor()
_GREEN, _RED, _BLUE = 32, 31, 34


def autoregressive_generate(
    inputs: Sequence[int],
    model: Any,
    max_gen_len: int = 40,
    logits_processor: LogitsProcessor = _GREEDY,
    eos_tokens_id: int | Sequence[int] = 1,
    pad_token_id: int = 0,
    use_cache: bool = False,
    debug: bool = False,
) -> list[int]:
    """The new tokens, with the one that stopped them."""
    return _generate(inputs, model, max_gen_len, logits_processor, eos_tokens_id, debug, draft="none").token_ids


def speculative_generate(
    inputs: Sequence[int],
    drafter: Any,
    target: Any,
    tokenizer: Any = None,
    gamma: int = 5,
    logits_processor: LogitsProcessor = _GREEDY,
    max_gen_len: int = 40,
    eos_tokens_id: int | Sequence[int] = 1,
    pad_token_id: int = 0,
    use_cache: bool = False,
    skip_sample_adjustment: bool = False,
    first_target: bool = True,
    debug: bool = False,
) -> tuple[list[int], float]:
    """The new tokens, and the share of guesses that passed. `skip_sample_adjustment` biases the text, by design."""
    verifier = _Unadjusted() if skip_sample_adjustment else RejectionVerifier()
    options = {"draft": ModelChoice(drafter, tree=False), "draft_tokens": gamma}
    options["verifier"] = _Narrator(verifier, tokenizer) if debug else verifier
    return _result(_generate(inputs, target, max_gen_len, logits_processor, eos_tokens_id, debug, **options))


def ngram_assisted_speculative_generate(
    inputs: Sequence[int],
    ngramstorage: INgramStorage,
    target: Any,
    tokenizer: Any = None,
    gamma: int = 5,
    filler_top_k: int = 3,
    logits_processor: LogitsProcessor = _GREEDY,
    max_gen_len: int = 40,
    eos_tokens_id: int | Sequence[int] = 1,
    pad_token_id: int = 0,
    use_cache: bool = False,
    first_target: bool = True,
    stop_if_unknown: bool = False,
    debug: bool = False,
) -> tuple[list[int], float]:
    """The new tokens, and the share of guesses that passed. The storage learns the prompt and the output."""
    ngramstorage.initialize(torch.as_tensor(inputs)[None])
    options = {"draft": StorageDrafter(ngramstorage, filler_top_k, stop_if_unknown), "draft_tokens": gamma}
    options["verifier"] = _Narrator(MatchVerifier(), tokenizer) if debug else "match"
    return _result(_generate(inputs, target, max_gen_len, logits_processor, eos_tokens_id, debug, **options))


def _generate(
    inputs: Sequence[int],
    model: Any,
    max_gen_len: int,
    processor: LogitsProcessor,
    eos_tokens_id: int | Sequence[int],
    debug: bool,
    **options: Any,
) -> Reply:
    if max_gen_len == 0:
        return Reply(finish_reason="length")
    stops = [] if eos_tokens_id is None else torch.as_tensor(eos_tokens_id).flatten().tolist()
    params = SamplingParams(
        logits_processor=processor,
        max_tokens=max_gen_len,
        ignore_eos=True,
        stop_token_ids=[token for token in stops if token >= 0],
        seed=0 if processor.is_greedy else seed_from_torch(),
    )
    with embed_engine(model, **options) as llm:
        if not len(inputs):
            raise OptionError("inputs is empty; give at least one token")
        [reply] = llm.generate(inputs, params)
    if debug and reply.finish_reason == "stop":
        print(_paint(f"[end token at position {len(reply.token_ids)}]", _RED))
    return reply


def _result(reply: Reply) -> tuple[list[int], float]:
    return reply.token_ids, reply.stats.accepted_tokens / max(reply.stats.drafted_tokens, 1)


class _Unadjusted(RejectionVerifier):
    def _residual(self, p: Row, q: Row) -> Row:
        return p


class _Narrator(Verifier):
    """Prints each step: accepted guesses in green, rejected ones in red, and the target's token in blue."""

    def __init__(self, verifier: Verifier, tokenizer: Any) -> None:
        self.keeps_text, self.takes_samples = verifier.keeps_text, verifier.takes_samples
        self._verifier = verifier
        self._decode = tokenizer.decode if tokenizer else lambda tokens: "".join(f" {token}" for token in tokens)

    def verify(self, claims: Sequence[Claim], logits: torch.Tensor) -> list[Verdict]:
        verdicts = self._verifier.verify(claims, logits)
        for claim, verdict in zip(claims, verdicts, strict=True):
            *accepted, last = verdict.tokens
            parts = ((accepted, _GREEN), (claim.tree.tokens[len(accepted) :], _RED), ([last] * (last >= 0), _BLUE))
            print("".join(_paint(self._decode(tokens), colour) for tokens, colour in parts if tokens))
        return verdicts


def _paint(text: str, colour: int) -> str:
    printable = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    return f"\x1b[{colour}m{printable}\x1b[0m"
