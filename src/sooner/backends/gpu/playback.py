"""Runs a program: as a CUDA graph for each bucket of rows, and launch by launch beyond the largest."""

import gc
import threading
from array import array
from collections.abc import Callable, Sequence

import numpy as np
import torch

from sooner.backends.base import Segment
from sooner.backends.gpu.batch import SPARE_PARTIALS, describe_batch
from sooner.backends.gpu.launch import Call, Launch, running_on
from sooner.backends.gpu.program import Program
from sooner.backends.gpu.recording import Activations, Extent
from sooner.backends.memory import send
from sooner.options import GPU_CHUNK_SIZE, GPU_GRAPH_ROWS

BUCKETS = (8, 16, 32, *range(64, GPU_GRAPH_ROWS + 1, 64))
_FIRST_ROOM: dict[Extent, int] = {
    "table": 1 << 18,
    "rows": GPU_CHUNK_SIZE + BUCKETS[-1],
    "outputs": BUCKETS[-1],
    "partials": 2 * (GPU_CHUNK_SIZE + BUCKETS[-1]) + SPARE_PARTIALS // 4,
    "runs": 32 * (GPU_CHUNK_SIZE + BUCKETS[-1]),
}
_CAPTURING = threading.Lock()


class Replay:
    def __init__(self, program: Program, results: Sequence[Activations]) -> None:
        self._program, self._results = program, results
        self._device = program.store.device
        self._graphs: dict[int, Callable[[], None]] = {}
        self._make_room(_FIRST_ROOM, spare=0)
        program.store.on_allocation(self._warm_up)

    def __call__(self, segments: Sequence[Segment], /, *inputs: torch.Tensor) -> list[torch.Tensor]:
        """Returns as soon as the work is queued."""
        program = self._program
        batch = describe_batch(segments, program.block_rows, program.vocab_size, program.store.page_counts)
        table = batch.table
        if states := program.store.states:
            table = np.concatenate((table, array("i", states.describe(segments))))
        counts: dict[Extent, int] = {"rows": batch.rows, "outputs": batch.outputs, "partials": batch.partials}
        with running_on(self._device):
            self._make_room(counts | {"table": len(table), "runs": batch.runs}, spare=0.5)
            send(torch.from_numpy(table), program.table.tensor[: len(table), 0])
            for value, rows in zip(program.inputs, inputs, strict=True):
                send(rows, value.buffer.tensor[: batch.rows, : value.width])
            bucket = next((size for size in BUCKETS if size >= batch.rows), None)
            if bucket is None:
                _run(program.launches(batch.rows))
            elif bucket in self._graphs:
                self._graphs[bucket]()
            else:
                self._run_and_capture(bucket)
        return [value.buffer.tensor[: counts[value.buffer.extent], : value.width] for value in self._results]

    def drop_graphs(self) -> None:
        self._graphs.clear()

    def _make_room(self, counts: dict[Extent, int], spare: float) -> None:
        for buffer in self._program.buffers:
            if counts[buffer.extent] > len(buffer.tensor):
                self._graphs.clear()  # They hold the old addresses.
                # Rows of logits are wide: they get little to spare, and the old ones go first.
                count, width = counts[buffer.extent], buffer.tensor.shape[1]
                extra = min(count * spare, BUCKETS[-1] // 4) if buffer.extent == "outputs" else count * spare
                buffer.tensor = buffer.tensor.new_zeros((0, width))
                buffer.tensor = buffer.tensor.new_zeros((count + int(extra), width))

    def _warm_up(self) -> None:
        """Compiles and captures on an empty batch, so that no request waits for it, and the planner never sees it."""
        self._graphs.clear()
        self._program.table.tensor.zero_()
        for bucket in BUCKETS[:1] if self._device.type == "cpu" else BUCKETS:
            self._run_and_capture(bucket)

    def _run_and_capture(self, bucket: int) -> None:
        """Running comes first, since nothing may be compiled or loaded during a capture."""
        launches = self._program.launches(bucket)
        _run(launches)
        self._graphs[bucket] = _capture(launches) if self._device.type == "cuda" else lambda: _run(launches)


def _run(launches: Sequence[Launch | Call]) -> None:
    for launch in launches:
        launch.run()


def _capture(launches: Sequence[Launch | Call]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with _CAPTURING:
        was_collecting = gc.isenabled()
        gc.disable()  # Destroying another graph would invalidate this capture.
        try:
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                _run(launches)
        finally:
            if was_collecting:
                gc.enable()
    return graph.replay
