"""What the operator chooses, and the limits on a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_BODY_BYTES = 16 * 2**20
MAX_REQUEST_LOGPROBS = 2**22
"""Entries in a response. lm-eval's 128 prompts of 8,192 tokens, with two each, are half of it."""
MAX_KEY_LOGPROBS = 2**24
"""In all of a key's responses that are not yet sent."""
ANY_MODEL = "*"
SERVING_CHUNK_SIZE = 64
"""A CPU gains nothing from longer chunks, and every stream waits for each."""


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model_names: Sequence[str]
    api_keys: Sequence[str] = field(default=(), repr=False)
    allowed_origins: Sequence[str] = ()
    max_queue: int = 1024
    """Replies that may wait beyond those in the batch, for each key."""
    response_store_mb: int | None = 256
    """None in a replica, whose front has the store."""
    tool_parser: str = "auto"
    reasoning_parser: str = "auto"
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
