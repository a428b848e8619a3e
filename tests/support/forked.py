"""Processes forked from one that has imported Sooner already, which saves each of them two seconds.

They are for tests of what ranks and servers compute. Tests of how they start and end use real commands.
"""

import gc
import multiprocessing
import os
import runpy
import sys
import threading

_CONTEXT = multiprocessing.get_context("forkserver")
# Each child also imports this process's main script, which is pytest's.
_CONTEXT.set_forkserver_preload(
    ["sooner.cli.main", "sooner.llm", "sooner.parallel.ranks", "sooner.server.app", "pytest"]
)


class Forked:
    """`python -m MODULE ARGUMENTS`, with a few of Popen's methods. `log` takes its output and its errors."""

    def __init__(self, module, arguments, env=None, log=None):
        reader, self.stdin = _CONTEXT.Pipe(duplex=False)
        job = (module, list(map(str, arguments)), dict(env or os.environ), reader, log)
        self._process, self._waiting = _CONTEXT.Process(target=_run, args=job, daemon=True), threading.Lock()
        with reader:
            self._process.start()

    def poll(self):
        return self._process.exitcode

    def kill(self):
        self._process.kill()

    def wait(self):
        with self._waiting:  # The status can be read only once.
            self._process.join()
        return self.poll()


def _run(module, arguments, env, stdin, log):
    gc.freeze()
    os.environ.clear()
    os.environ.update(env)
    os.dup2(stdin.fileno(), 0)
    if log:
        with open(log, "a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)
