"""Errors that a user can act on. Each message is one line: the cause, then the remedy."""

import difflib
from collections.abc import Iterable


class SoonerError(Exception):
    """Base of every error that the command line prints without a traceback."""


class OptionError(SoonerError, ValueError):
    """An option is unknown or out of range."""


class ModelError(SoonerError):
    """A model cannot be found, read or run."""


class DeviceError(ModelError):
    """A device cannot hold or run a model. Another may."""


class RequestError(SoonerError, ValueError):
    """One request cannot be served; others are unaffected."""


class PromptTooLongError(RequestError):
    """A prompt leaves no room in the context."""

    @classmethod
    def of(cls, excess: str, context: int, remedy: str) -> "PromptTooLongError":
        """Agents know to shorten their history by Anthropic's words or by OpenAI's, so it has both."""
        return cls(
            f"prompt is too long: {excess} maximum, since the maximum context length is {context} tokens "
            f"with the reply; {remedy}"
        )


class FileError(SoonerError):
    """A user's file cannot be read or written."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The remedy for a misspelled name: the nearest choice, or all of them."""
    known = list(choices)
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(known)}" if known else "it takes none"


def one_line(error: BaseException) -> str:
    """Another library's error, fit to be quoted in a one-line message."""
    return " ".join(str(error).split()) or type(error).__name__
