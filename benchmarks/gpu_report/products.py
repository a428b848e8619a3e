"""The product by itself: against cuBLAS, in each layout, and with other entries in `backends/gpu/tiles.py`."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any
from unittest import mock

import torch

from gpu_report import shapes, sized, trials
from gpu_report.loading import DEVICE, gpu, lay_out, text_segment, unload
from gpu_report.results import Case, Result, measure
from gpu_report.timing import bandwidth, seconds_in_graph
from gpu_report.trials import LAYOUTS, random_matrix, with_sizes
from sooner.backends.base import Backend, ForwardPass, Matrix, MatrixSpec, Ops
from sooner.backends.gpu import playback, tiles
from sooner.backends.gpu.tiles import Tile

_ROWS = sized((1, 16, 64, 512, 2048), (1,))
_STREAMED_BYTES, _LEAST_COPIES = sized((5e8, 4), (0, 1))
"""Of each matrix there are so many copies that none is found in the cache."""
_SWEPT_LAYOUTS, _SWEPT_ROWS = sized((("bfloat16", "int4"), (1, 16, 64, 2048)), (("bfloat16",), (1,)))
_GAIN = 1.02
"""Less may be noise."""


def cases() -> list[Case]:
    names = [name for name, layout in LAYOUTS.items() if layout.is_common and name != "float32"][: sized(None, 1)]
    return [
        Case("Products", "against cuBLAS", _race_cublas, partial(_load, "bfloat16", [{}])),
        *(
            Case("Products", f"other tiles for {name}", partial(_sweep, name), partial(_load, name, _changes()))
            for name in _SWEPT_LAYOUTS
        ),
        *(Case("Products", name, partial(_stream, name), partial(_load, name, [{}])) for name in names),
    ]


def cublas(x: torch.Tensor, matrices: Sequence[torch.Tensor]) -> None:
    for weights in matrices:
        torch.matmul(x, weights.mT)


def _changes() -> list[dict[str, Any]]:
    """Each alters one thing."""
    sizes = tiles.SIZES

    def with_tile(at: int, **fields: int) -> dict[str, tuple[Tile, ...]]:
        changed = list(sizes.tiles)
        changed[at] = changed[at]._replace(**fields)
        return {"tiles": tuple(changed)}

    return [
        *({"programs": round(sizes.programs * factor)} for factor in (1 / 3, 2 / 3, 4 / 3, 2)),
        *({"least_run": round(sizes.least_run * factor)} for factor in (1 / 2, 2)),
        *({"busy_warps": round(sizes.busy_warps * factor)} for factor in (1 / 2, 2)),
        *(with_tile(0, stages=sizes.tiles[0].stages + more) for more in (-2, 2)),
        with_tile(0, columns=128, warps=8),
        with_tile(2, columns=64, warps=4),
        with_tile(-1, stages=sizes.tiles[-1].stages - 1),
        {"tiles": sizes.tiles[:-1]},
    ][: sized(None, 1)]


def _describe(change: dict[str, Any]) -> str:
    [(name, value)] = change.items()
    if name != "tiles":
        return f"{name}={value}"
    new = set(value) - set(tiles.SIZES.tiles)
    return str(new.pop()) if new else f"without {tiles.SIZES.tiles[-1]}"


@cache
def _specs(layout: str) -> list[MatrixSpec]:
    """Of a layer of the dense model."""
    wanted = lay_out(shapes.DENSE).architecture.outline().inventory.matrices
    specs = dict.fromkeys(one.spec(LAYOUTS[layout].format) for one in wanted if one.role == "body")
    return list(specs)[: sized(None, 1)]


def _copies(backend: Backend, spec: MatrixSpec) -> list[Matrix]:
    return [random_matrix(backend, spec) for _ in range(max(round(_STREAMED_BYTES / spec.bytes), _LEAST_COPIES))]


@mock.patch.object(playback, "BUCKETS", playback.BUCKETS[:1])  # Its own graphs are not needed.
def _compile(backend: Backend, layout: str, matrices: Sequence[Matrix]) -> ForwardPass:
    def network(ops: Ops[Any]) -> list[Any]:
        x = ops.join([(ops.input(matrices[0].spec.inputs), None)], LAYOUTS[layout].activations)
        for matrix in matrices:
            ops.linear(x, matrix)
        return []

    return trials.compile_alone(backend, network, LAYOUTS[layout].activations)


def _load(layout: str, changes: list[dict[str, Any]], backend: Backend) -> None:
    for change in changes:
        with with_sizes(**change):
            for spec in _specs(layout):
                _compile(backend, layout, [random_matrix(backend, spec)])


@mock.patch.object(playback, "BUCKETS", playback.BUCKETS[:1])
def _times(layout: str, matrices: Sequence[Matrix], row_counts: Sequence[int]) -> list[float]:
    """For one matrix. The batch's table is written once, since the host would be slower than so short a pass."""
    replay, times = _compile(gpu(), layout, matrices), []
    for rows in row_counts:
        x = torch.randn(rows, matrices[0].spec.inputs, device=DEVICE)
        replay([text_segment(range(trials.PAGES), 0, [0] * rows)], x)
        launches = replay._program.launches(rows)[-len(matrices) :]
        times.append(seconds_in_graph(partial(playback._run, launches)) / len(matrices))
    return times


def _race_cublas() -> Iterator[Result]:
    unload()
    for spec in _specs("bfloat16"):
        matrices, shape = _copies(gpu(), spec), (spec.outputs * (1 + spec.gated), spec.inputs)
        plain, ratios = [torch.randn(shape, device=DEVICE).bfloat16() for _ in matrices], {}
        for rows, ours in zip(_ROWS, _times("bfloat16", matrices, _ROWS), strict=True):
            x = torch.randn(rows, spec.inputs, device=DEVICE).bfloat16()
            ratios[str(rows)] = seconds_in_graph(partial(cublas, x, plain)) / len(plain) / ours
        listed = ", ".join(f"{ratio:.2f} at {rows}" for rows, ratio in ratios.items())
        yield measure(f"{shape[0]} x {shape[1]}, speed against cuBLAS's by rows: {listed}", **ratios)


def _stream(layout: str) -> Iterator[Result]:
    spec = _specs(layout)[-1]
    times = dict(zip(_ROWS, _times(layout, _copies(gpu(), spec), _ROWS), strict=True))
    shares = {str(rows): spec.bytes / seconds / bandwidth() for rows, seconds in times.items() if rows <= 64}
    rate = 2e-12 * _ROWS[-1] * spec.outputs * spec.inputs / times[_ROWS[-1]]
    listed = ", ".join(f"{share:.2f} at {rows}" for rows, share in shares.items())
    yield measure(f"share of the bandwidth by rows: {listed}; {rate:.0f} TFLOP/s at {_ROWS[-1]}", tflops=rate, **shares)


def _sweep(layout: str) -> Iterator[Result]:
    unload()
    groups = [_copies(gpu(), spec) for spec in _specs(layout)]

    def layer_times(change: dict[str, Any]) -> list[float]:
        with with_sizes(**change):
            return [sum(times) for times in zip(*(_times(layout, one, _SWEPT_ROWS) for one in groups), strict=True)]

    before, speeds = layer_times({}), {}
    for change in _changes():
        pairs, name = zip(_SWEPT_ROWS, before, layer_times(change), strict=True), _describe(change)
        speeds[name] = {str(rows): old / new for rows, old, new in pairs}
        listed = ", ".join(f"{speed:.2f} at {rows}" for rows, speed in speeds[name].items())
        yield measure(f"{name}, speed against today's by rows: {listed}", **speeds[name])
    best = {rows: max(speeds, key=lambda name: speeds[name][rows]) for rows in map(str, _SWEPT_ROWS)}
    advice = [f"{name} at {rows} rows" for rows, name in best.items() if speeds[name][rows] > _GAIN]
    yield measure(f"worth trying: {'; '.join(advice) or 'none of these'}")
