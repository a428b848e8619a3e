"""A prompt in any of its forms, as token ids."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from sooner.errors import RequestError
from sooner.text.tokenizer import ChatPrompt, Tokenizer


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def encode_prompt(tokenizer: Tokenizer, prompt: Any) -> list[int]:
    """Text as it is, token ids, or messages through the chat template."""
    if is_conversation(prompt):
        return tokenizer.outlined_chat(prompt, {})
    return encode_plain(tokenizer, prompt)


def encode_plain(tokenizer: Tokenizer, prompt: Any) -> list[int]:
    if isinstance(prompt, str):
        return tokenizer.encode(prompt)
    if isinstance(prompt, ChatPrompt):
        return prompt
    if isinstance(prompt, bytes | bytearray):  # They would pass for token ids.
        raise RequestError("a prompt must be text or a list of token ids, not bytes; decode them")
    try:
        return [operator.index(token) for token in prompt]
    except TypeError:
        raise RequestError("a prompt must be text or a list of token ids; for messages, use chat") from None
