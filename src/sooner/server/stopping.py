"""Stops a service whose engine may be stuck."""

import logging
import threading
from collections.abc import Callable

logger = logging.getLogger("sooner")

STEP_SECONDS = 5
"""For the step under way. Nobody waits for its tokens any more."""


def closes_in_time(close: Callable[[], None]) -> bool:
    """If not, the engine's thread is still within its step, as it is for minutes when a rank is frozen.

    The process must then end by `os._exit`: a thread that left native code during Python's own exit would abort it.
    """
    closing = threading.Thread(target=close, name="sooner-closing", daemon=True)
    closing.start()
    closing.join(STEP_SECONDS)
    if is_stuck := closing.is_alive():
        logger.warning("the engine has not ended its step in %d s, so it is stopped within it", STEP_SECONDS)
    return not is_stuck
