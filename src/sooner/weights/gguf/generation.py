"""A GGUF file's stop tokens and sampling defaults, as generation_config.json would give them."""

from pathlib import Path
from typing import Any

from sooner.weights.gguf.header import read_header
from sooner.weights.gguf.model import inconsistent
from sooner.weights.gguf.values import Metadata

_TOKENIZER, _SAMPLING = "tokenizer.ggml.", "general.sampling."
_RENAMED = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id", "eos_token_ids")
_END_TOKENS = {"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"}
_END_TOKENS |= {"<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"}
_END_TOKENS |= {"<｜end▁of▁sentence｜>", "<|EOT|>", "<|end_of_turn|>"}
"""The converter keeps one of a model's stop tokens, so the others have to be known by sight."""
_ORDINARY = 1


def read_generation(path: Path) -> dict[str, Any]:
    metadata = read_header(path).metadata
    own = {key.removeprefix(_SAMPLING): metadata[key] for key in metadata if key.startswith(_SAMPLING)}
    settings = {_RENAMED.get(name, name): value for name, value in own.items()}
    return settings | {
        "eos_token_id": _end_tokens(path, metadata),
        "suppress_tokens": metadata.get(f"{_TOKENIZER}suppress_tokens"),
    }


def unsupported_sampling(settings: dict[str, Any]) -> list[str]:
    """Those of llama.cpp's own settings that are in use."""
    is_penalised = settings.get("repetition_penalty", 1) != 1
    used = [name for name in ("mirostat", "xtc_probability", "sequence") if settings.get(name)]
    return used + ["penalty_last_n"] * (is_penalised and settings.get("penalty_last_n", -1) != -1)


def _end_tokens(path: Path, metadata: Metadata) -> list[int]:
    stated = [metadata[_TOKENIZER + key] for key in _END_KEYS if _TOKENIZER + key in metadata]
    ids = [token for one in stated for token in (one if isinstance(one, list) else [one])]
    tokens, kinds = metadata.get(f"{_TOKENIZER}tokens", []), metadata.get(f"{_TOKENIZER}token_type", [])
    if not (isinstance(tokens, list) and isinstance(kinds, list) and all(type(token) is int for token in ids)):
        raise inconsistent(path, "its tokens or stop tokens are of the wrong type")
    found = {text: at for at, text in enumerate(tokens) if text in _END_TOKENS and kinds[at : at + 1] != [_ORDINARY]}
    if "<|return|>" in found:  # In gpt-oss, an answer goes on after the end of a message.
        found.pop("<|end|>", None)
    return [*ids, *found.values()]
