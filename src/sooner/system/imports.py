"""Packages that only some requests need, and large ones."""

import gc
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager

from sooner.errors import SoonerError


def require(packages: str, user: str, error: type[SoonerError]) -> None:
    """Machines without a network often have only some of Sooner's requirements, and it runs with those."""
    if missing := [name for name in packages.split() if importlib.util.find_spec(name) is None]:
        them = "them" if missing[1:] else "it"
        raise error(f"{user} needs {', '.join(missing)}; install {them} with: pip install {' '.join(missing)}")


@contextmanager
def without_collecting() -> Iterator[None]:
    """An import makes a million objects that all stay, and searching them for garbage takes a sixth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
