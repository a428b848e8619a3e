"""Finds the kernels that the other parts will launch, and compiles them on all cores, into Triton's cache."""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch

from gpu_report import IS_REHEARSAL, decoding, kernels, same_text, sized, speed
from gpu_report.results import Case, Result, check, measure
from gpu_report.specialisations import CARDS, Card, Collector, inspect, prepare_launcher
from gpu_report.worker import describe
from sooner.backends.gpu.launch import Launch

_launches: list[Launch] = []
"""The forked processes find them here."""


def cases() -> list[Case]:
    return [Case("Triton", "every specialisation", _compile_all)]


def _compile_all() -> Iterator[Result]:
    card = CARDS[90] if IS_REHEARSAL else Card.of(torch.cuda.get_device_properties(0))
    collector = Collector(card)
    with collector.collecting() as backend:
        for case in [case for part in (kernels, same_text, speed, decoding) for case in part.cases()]:
            try:
                case.load(backend)
            except Exception as error:
                yield check(False, f"{case.name} does not load: {describe(error)}")
    _launches.extend(list(collector.launches.values())[: sized(None, 1)])
    yield measure(f"compiling {len(_launches)} of {len(collector.launches)} for sm_{card.architecture}")

    cores = min(len(os.sched_getaffinity(0)), len(_launches))
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as pool:
        faults = [fault for fault in pool.map(_compile, range(len(_launches)), [card] * len(_launches)) if fault]
    yield from faults
    yield check(not any(fault.status == "failed" for fault in faults), f"{len(_launches) - len(faults)} fit")


def _compile(number: int, card: Card) -> Result | None:
    launch = _launches[number]
    constants = [one for one in launch.arguments if isinstance(one, int)][-10:]
    name = f"{launch.kernel.__name__} {constants} {launch.constants}"
    try:
        usage = inspect(launch)
        if not IS_REHEARSAL:
            prepare_launcher(launch)
    except Exception as error:
        return check(False, f"{name}: {describe(error)}")
    if usage.shared > card.shared_bytes or usage.spilled:  # Tiles that are only being tried may well.
        return measure(f"{name} takes {usage.shared} bytes of shared memory, and spills {usage.spilled}")
    return None
