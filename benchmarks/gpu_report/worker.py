"""Runs some of a part's cases: `python -m gpu_report.worker MODULE ONLY LANE LANES DONE`. It answers in JSON lines."""

import faulthandler
import gc
import importlib
import json
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable

from gpu_report.results import Result, check, measure
from gpu_report.supervisor import POISONED

_CHARACTERS_OF_EACH_END = 200


def main() -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print too.

    def send(**message: object) -> None:
        print(json.dumps(message), file=answers)

    module, only, (lane, lanes, done) = sys.argv[1], sys.argv[2], map(int, sys.argv[3:])
    if lanes > 1:
        os.environ["OMP_NUM_THREADS"] = str(max(len(os.sched_getaffinity(0)) // lanes, 1))
    cases = [case for case in importlib.import_module(module).cases() if re.search(only, case.name)]
    subjects = list(dict.fromkeys(case.subject for case in cases))[lane::lanes]
    cases = [case for case in cases if case.subject in subjects][done:]
    gc.freeze()  # Engines collect garbage often, and the imported modules would make that slow.
    logging.getLogger("sooner").addHandler(_Warnings(lambda result: send(result=result)))
    send(cases=[case.name for case in cases])
    for case in cases:
        try:
            for result in case.run():
                send(result=result)
        except Exception as error:
            print(f"\n{case.name}:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
            send(result=check(False, describe(error)))
        is_usable = _is_device_usable()
        send(finished=True)
        if not is_usable:
            os._exit(POISONED)


class _Warnings(logging.Handler):
    """Sooner warns where it falls back on something slower, which explains the times that follow."""

    def __init__(self, report: Callable[[Result], None]) -> None:
        super().__init__(logging.WARNING)
        self._report = report

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)
        self._report(measure(f"warning: {record.getMessage()}"))


def describe(error: BaseException) -> str:
    """Triton's errors end with their cause, and CUDA's begin with it."""
    text, most = " ".join(str(error).split()), _CHARACTERS_OF_EACH_END
    return f"{type(error).__name__}: {text if len(text) <= 2 * most else f'{text[:most]} ... {text[-most:]}'}"


def _is_device_usable() -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return True
    try:
        torch.cuda.synchronize()
        return bool(torch.rand(1, device="cuda") < 2)  # A capture that failed leaves the generator unusable.
    except Exception:
        return False


if __name__ == "__main__":
    main()
