"""What a model's name tells: which others are of its kind, and which published drafter suits it."""

import re
from typing import NamedTuple

from sooner.finding import gguf_names

_PACKAGING = re.compile(r"\b(?:gguf|awq|gptq|qat|int[48]|fp8|dynamic|w\d+a\d+|latest|meta)\b")


class Partner(NamedTuple):
    targets: str
    """A pattern for the start of their plain names."""
    vocab_sizes: tuple[int, ...]
    name: str
    weights: float = 0
    """Those that a token reads. 0 for a head."""


_PARTNERS = (
    Partner(r"smollm2\b", (49_152,), "HuggingFaceTB/SmolLM2-135M-Instruct", 0.135e9),
    # Llama 3.0 numbers its reserved tokens otherwise.
    Partner(r"llama-?3\.[123]\b", (128_256,), "meta-llama/Llama-3.2-1B-Instruct", 1.24e9),
    Partner(r"qwen2\.5\b", (151_936, 152_064), "Qwen/Qwen2.5-0.5B-Instruct", 0.49e9),
    Partner(r"qwen3(?!\.)\b", (151_936,), "Qwen/Qwen3-0.6B", 0.6e9),
    Partner(r"qwen3\.5\b", (248_320,), "Qwen/Qwen3.5-0.8B", 0.75e9),
    Partner(r"gemma-?3\b", (262_144, 262_208), "google/gemma-3-1b-it", 1e9),
    *(
        Partner(rf"gemma-?4-{size.partition('-')[0].lower()}\b", (262_144,), f"google/gemma-4-{size}-it-assistant")
        for size in ("E2B", "E4B", "12B", "26B-A4B", "31B")
    ),
)


def find_partner(name: str, vocab_size: int) -> Partner | None:
    plain = _plain(name)
    return next((one for one in _PARTNERS if vocab_size in one.vocab_sizes and re.match(one.targets, plain)), None)


def words_of(name: str) -> frozenset[str]:
    """Publishers order and join them as they like, as in `Llama-3.1-8B-Instruct` and `LLaMA3.1-Instruct-8B`."""
    return frozenset(re.findall(r"[a-z]+|\d+(?:\.\d+)?", _plain(name)))


def _plain(name: str) -> str:
    """Without its owner or folder, its revision, and how it is stored."""
    own = name.partition("@")[0].rstrip("/").rpartition("/")[2].lower()
    own = own.replace(gguf_names.quantisation(own).lower(), "")
    return re.sub(r"[-_: ]+", "-", _PACKAGING.sub("", own)).strip("-.")
