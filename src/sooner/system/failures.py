"""Logs a fault of Sooner's own."""

import logging
import traceback

logger = logging.getLogger("sooner")


def log_failure(what: str, error: BaseException) -> None:
    """Without the error's message, which could quote a prompt."""
    frames = " < ".join(f"{frame.name}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)[:-7:-1])
    logger.error("%s failed with %s in %s", what, type(error).__name__, frames)
