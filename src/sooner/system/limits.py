"""The inside of a helper process: its loop and its limits. It imports little, so that a helper starts quickly."""

import fcntl
import os
import resource
import signal
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any, NoReturn

from sooner.errors import SoonerError

STACK_BYTES = 8 * 2**20
BRANCH = "branch"


def data_bytes() -> int:
    """What this process holds, as `limit` counts it."""
    try:
        return int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    except OSError:  # Only Linux counts it, and enforces a limit on it.
        return 0


def limit(seconds: float, memory_bytes: int) -> None:
    """End this process after that much more CPU time, and refuse it more memory than that in all."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    _set_limit(resource.RLIMIT_DATA, memory_bytes)


def serve(connection: Connection, lifeline: int, worker: Any = None) -> NoReturn:
    """Call the worker's methods as asked, until the connection closes. Without a worker, its class is sent first."""
    try:
        for number in (signal.SIGPROF, signal.SIGIO, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        _set_limit(resource.RLIMIT_CORE, 0)
        _set_limit(resource.RLIMIT_STACK, STACK_BYTES)
        # When the parent's end closes, however it died, SIGIO ends the whole group, even within native code.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        worker = worker or connection.recv()()
        _greet(connection)
        while True:
            method, arguments = connection.recv()
            if method == BRANCH:
                connection = _branch(connection)
                continue
            try:
                answer = getattr(worker, method)(*arguments)
            except SoonerError as error:
                answer = error
            connection.send((answer, time.process_time()))
    finally:
        os._exit(0)  # A fork must not run its parent's clean-up, and a traceback could quote users' text.


def _branch(connection: Connection) -> Connection:
    """Forks. Each of the two processes gets the connection that it is to serve."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Leaves no zombies.
    other = Connection(recv_handle(connection))
    if os.fork():
        other.close()
        return connection
    connection.close()
    _greet(other)
    return other


def _greet(connection: Connection) -> None:
    connection.send((os.getpid(), time.process_time()))


def _set_limit(kind: int, most: int) -> None:
    with suppress(ValueError, OSError):  # The hard limit is lower already, or the system has none.
        resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))
