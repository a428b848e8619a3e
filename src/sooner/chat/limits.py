"""The limits on a request."""

from sooner.chat.errors import BodyError
from sooner.text.json_shape import shape_fault

MAX_SCHEMA_CHARACTERS = 256 * 2**10
MAX_CHOICES = 128
"""`n` times the number of prompts."""
MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_OTHER_FILES = 1024
"""Beside the one whose middle is filled in."""
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_CHARACTERS_PER_TOKEN = 32
"""Text longer than this times the context is refused without being tokenised."""


def check_json_shape(text: bytes) -> None:
    if fault := shape_fault(text):
        raise BodyError(fault)


def check_schema_size(text: str, param: str) -> None:
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise BodyError(f"{param} has more than {MAX_SCHEMA_CHARACTERS:,} characters; simplify it", param=param)
