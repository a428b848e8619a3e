"""Helper processes, for work that may take any time or memory: in a thread, nothing could stop it, not even Ctrl-C."""

import os
import select
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Any, Self

import psutil

from sooner.errors import RequestError, SoonerError
from sooner.system import limits

HOG_SECONDS = 0.1
"""A helper that takes this much CPU time for one question gives way to other processes from then on."""
_NICENESS = 10
_LOOK_SECONDS = 0.01
# The package is entered without running its __init__, which would import NumPy and start its threads.
_PROGRAM = """\
import sys, types
package = sys.modules["sooner"] = types.ModuleType("sooner")
lifeline, folder, *sys.path[:] = sys.argv[1:]
package.__path__ = [folder]
from sooner.system.limits import Connection, serve
serve(Connection(0), int(lifeline))
"""

_helpers: "weakref.WeakSet[Helper]" = weakref.WeakSet()
_starting = threading.RLock()
"""Held over a fork too, so that the child knows of every pipe that it has to close."""


class HelperEndedError(Exception):
    """The process passed a limit, or was killed or closed."""


class Helper:
    """A process with a worker object, whose methods one thread at a time may call. The worker sets the `limits`.

    It ends when it is closed or dropped, and with this process. In a fork of this process, it is closed.
    """

    def __init__(self, connection: Connection, end: ExitStack, lifeline: Connection | None) -> None:
        self.seconds = 0.0
        """The CPU time of the latest answer."""
        self.gives_way = False
        self.may_give_way = True
        self._connection, self._lifeline = connection, lifeline
        self._pid: int | None = None
        """Known once it has started, and sent its greeting."""
        self._clock = 0.0
        self._asked_at: float | None = None
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        self._end = weakref.finalize(self, end.close)
        _helpers.add(self)

    @classmethod
    def spawn(cls, worker: Callable[[], object]) -> Self:
        """A new interpreter, which imports the class `worker` and makes one. This does not wait for it."""

        def start(connection: Connection, lifeline: Connection) -> tuple[int, Callable[[], object]]:
            folder = os.path.dirname(os.path.dirname(__file__))
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(lifeline.fileno()), folder, *map(str, sys.path)],
                stdin=connection.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[lifeline.fileno()],
                process_group=0,  # A Ctrl-C is for the parent to act on.
            )
            return process.pid, process.wait

        helper = cls._lead_group(start)
        with helper._talking():
            helper._connection.send(worker)
        return helper

    @classmethod
    def fork(cls, worker: object) -> Self:
        """A copy of this process, for a worker that holds objects which cannot be sent."""

        def start(connection: Connection, lifeline: Connection) -> tuple[int, Callable[[], object]]:
            if not (pid := os.fork()):
                os.setpgid(0, 0)
                limits.serve(connection, lifeline.fileno(), worker)
            with suppress(OSError):  # Whichever of the two comes first does it.
                os.setpgid(pid, pid)
            return pid, lambda: os.waitpid(pid, 0)

        return cls._lead_group(start)

    @classmethod
    def _lead_group(cls, start: Callable[[Connection, Connection], tuple[int, Callable[[], object]]]) -> Self:
        with _explaining_start(), _starting, ExitStack() as theirs:
            end = ExitStack()
            (connection, their_connection), (their_lifeline, lifeline) = Pipe(), Pipe(duplex=False)
            helper = cls(end.enter_context(connection), end, end.enter_context(lifeline))
            pid, wait = start(theirs.enter_context(their_connection), theirs.enter_context(their_lifeline))
            end.callback(_end_group, pid, wait)
        return helper

    def branch(self) -> Self:
        """A copy of this idle helper, which ends with it. That takes a millisecond, whatever its worker has built."""
        with _explaining_start(), _starting:
            end = ExitStack()
            connection, theirs = Pipe()
            branch = type(self)(end.enter_context(connection), end, None)
            with theirs, self._talking():
                self._connection.send((limits.BRANCH, ()))
                send_handle(self._connection, theirs.fileno(), self._pid)
        return branch

    @property
    def is_idle(self) -> bool:
        """Whether it is alive, and has no question."""
        return self._asked_at is None and not self.wait(0)

    def call(self, method: str, *arguments: Any) -> Any:
        self.ask(method, *arguments)
        return self.answer()

    def ask(self, method: str, *arguments: Any) -> None:
        self._asked_at = time.monotonic()
        with self._talking():
            self._connection.send((method, arguments))

    def wait(self, seconds: float) -> bool:
        """Whether `answer` will return or raise at once."""
        deadline = time.monotonic() + seconds
        while not self._connection.closed:
            left = deadline - time.monotonic()
            if not self._poller.poll(1000 * min(max(left, 0), _LOOK_SECONDS)):
                is_overdue = self._asked_at is not None and time.monotonic() - self._asked_at > HOG_SECONDS
                if is_overdue and not self.gives_way and self.seconds_so_far() > HOG_SECONDS:
                    self.give_way()
                if left <= _LOOK_SECONDS:
                    return False
            elif self._pid is not None:
                break
            else:
                with suppress(HelperEndedError), self._talking():
                    self._pid, self._clock = self._connection.recv()
        return True

    def answer(self) -> Any:
        """What the method returned. Raises the SoonerError that it raised, or HelperEndedError."""
        with self._talking():
            self.wait(float("inf"))
            answer, clock = self._connection.recv()
        self.seconds, self._clock, self._asked_at = clock - self._clock, clock, None
        if isinstance(answer, SoonerError):
            raise answer
        return answer

    def seconds_so_far(self) -> float:
        """The CPU time that the open question has taken, to a tick of the system's clock."""
        with suppress(psutil.Error):
            if self._pid is not None:
                return sum(psutil.Process(self._pid).cpu_times()[:2]) - self._clock
        return 0.0

    def give_way(self) -> None:
        if self.may_give_way and not self.gives_way and self._pid is not None:
            self.gives_way = True
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)

    def close(self) -> None:
        # A busy branch would not see its connection close. While nothing has come on that, the id is still its own.
        if self._asked_at is not None and self._pid and not self._connection.closed and not self._poller.poll(0):
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        self._end()

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """After half a message, or an answer that nobody waits for, the helper is of no more use."""
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, EOFError | OSError):
                raise HelperEndedError from None
            raise


@contextmanager
def _explaining_start() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestError(
            f"cannot start a helper process ({error.strerror}); raise the limits on processes, open files or memory"
        ) from None


def _end_group(pid: int, wait: Callable[[], object]) -> None:
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    with suppress(ChildProcessError):
        wait()


def _disown() -> None:
    """In a forked child. The helpers are the parent's to talk to and to end."""
    for helper in _helpers:
        helper._end.detach()
        helper._connection.close()
        if helper._lifeline:
            helper._lifeline.close()
    _starting.release()


os.register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_disown)
