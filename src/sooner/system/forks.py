"""A forked child gets its parent's objects without their threads, and shares their pipes and sockets."""

import ctypes
import os
from collections.abc import Callable
from typing import IO, Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_actions: WeakKeyDictionary[Any, Callable[[Any], object]] = WeakKeyDictionary()


def in_child(owner: T, action: Callable[[T], object]) -> None:
    """Call `action(owner)` in every child that is forked while `owner` lives. An owner has one action."""
    _actions[owner] = action


def never_free(native: object) -> None:
    """An action for an object whose destructor would wait for the parent's threads, or shut its sockets."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(native))


def let_go(pipe: IO[bytes]) -> None:
    """An action for a pipe whose other end must see it close. Its own `close` would flush the parent's data."""
    if not pipe.closed:
        with open(os.devnull, "r+b") as nothing:
            os.dup2(nothing.fileno(), pipe.fileno(), inheritable=False)


def _act() -> None:
    for owner, action in list(_actions.items()):
        action(owner)


os.register_at_fork(after_in_child=_act)
