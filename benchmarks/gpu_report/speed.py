"""Part 3: a step's time against its rows, and prefill against cuBLAS. products.py adds the product by itself."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile

from gpu_report import products, shapes, sized
from gpu_report.loading import (
    DEVICE,
    engine_of,
    fitted,
    lay_out,
    load_engine,
    random_tokens,
    text_segment,
    tree_segment,
    with_layers,
)
from gpu_report.results import Case, Result, measure
from gpu_report.shapes import Config
from gpu_report.timing import bandwidth, seconds_in_graph, seconds_of, wait
from sooner.backends.base import Segment
from sooner.cache.pages import pages_for
from sooner.engine.engine import Engine
from sooner.models.layout import DecoderLayout

BANDWIDTH_GOAL, TREE_GOAL = 0.8, 1.15
_CONTEXT, _LONG_CONTEXT = sized((512, 8192), (2, 20))
_GOAL_NODES, _OTHER_NODES = sized((16, (4, 8, 32, 64, 128)), (3, ()))
_BATCHES, _PROMPTS = sized(((8, 64), (512, 2048)), ((2,), (4,)))
_OPTIONS = {"max_model_len": _LONG_CONTEXT + 16, "max_batch": max(_BATCHES) + 1}
_PROFILED_LAYERS, _KERNELS_SHOWN = 4, 10


def cases() -> list[Case]:
    def case(
        name: str, title: str, run: Callable[..., Iterator[Result]], config: Config, weights: str = "auto"
    ) -> Case:
        config = fitted(config, weights)
        load = partial(load_engine, config, _OPTIONS | {"weights": weights})
        return Case(name, title, partial(run, config, weights), load)

    quantised = [("int4", shapes.DENSE, "int4"), ("GGUF", shapes.DENSE_GGUF, "auto"), ("int8", shapes.DENSE, "int8")]
    models = list(shapes.MODELS.items())
    return [
        Case("The card", "bandwidth", _measure_card),
        *(case(name, "bfloat16", _time_steps, config) for name, config in models[sized(slice(None), slice(1, None))]),
        *(case("Qwen3-8B", title, _time_steps, *how) for title, *how in quantised[: sized(None, 1)]),
        *products.cases(),
        # Last, since the profiler may slow down what comes after it.
        *(
            case(name, "where a step's time goes", _profile, with_layers(config, _PROFILED_LAYERS))
            for name, config in models[: sized(None, 1)]
        ),
    ]


def _measure_card() -> Iterator[Result]:
    yield measure(f"{bandwidth() / 1e9:.0f} GB/s, of which the shares below are", bytes_per_second=bandwidth())


def _step(engine: Engine, segments: Sequence[Segment]) -> None:
    engine.model.forward(segments)
    engine.model.keep([])


def _time_steps(config: Config, weights: str) -> Iterator[Result]:
    layout, tokens, most = lay_out(config, weights), partial(random_tokens, config), bandwidth()
    with engine_of(config, weights=weights, **_OPTIONS) as engine:
        pool = range(engine.scheduler.paging.pool.size)
        pages = pool[: pages_for(_LONG_CONTEXT + 1)]  # Each step sends a request's whole list.

        def time_of(*segments: Segment) -> float:
            return seconds_of(partial(_step, engine, segments))

        _step(engine, [text_segment(pages, 0, tokens(_CONTEXT))])
        one = time_of(text_segment(pages, _CONTEXT, tokens(1)))
        share, depth = layout.step_bytes / one / most, config["num_hidden_layers"]
        text = f"one row through {depth} layers takes {1000 * one:.2f} ms: {share:.2f} of the bandwidth"
        yield measure(f"{text} (goal: {BANDWIDTH_GOAL})", is_goal_met=share >= BANDWIDTH_GOAL, seconds=one, share=share)

        trees = {
            nodes: time_of(tree_segment(pages, _CONTEXT, tokens(nodes))) / one for nodes in (_GOAL_NODES, *_OTHER_NODES)
        }
        text, is_met = f"a tree of {_GOAL_NODES} costs {trees[_GOAL_NODES]:.2f} rows", trees[_GOAL_NODES] <= TREE_GOAL
        if layout.expert_share:
            yield measure(f"{text}, and reads more experts than one does", ratio=trees[_GOAL_NODES])
        else:
            yield measure(f"{text} (goal: {TREE_GOAL})", is_goal_met=is_met, ratio=trees[_GOAL_NODES])

        costs = {f"a tree of {nodes}": trees[nodes] for nodes in sorted(trees)}
        own = pages_for(_CONTEXT + 1)
        for count in (min(count, engine.max_batch, len(pool) // own) for count in _BATCHES):
            batch = [text_segment(pool[at * own :][:own], _CONTEXT, tokens(1, at), at) for at in range(count)]
            costs[f"{count} requests"] = time_of(*batch) / one
        costs[f"a row after {_LONG_CONTEXT}"] = time_of(text_segment(pages, _LONG_CONTEXT, tokens(1))) / one
        yield measure("in rows, " + "; ".join(f"{name}: {cost:.2f}" for name, cost in costs.items()), **costs)

        for length in _PROMPTS:
            ours, theirs = time_of(text_segment(pages, 0, tokens(length))), _cublas_seconds(layout, length)
            text = f"a prompt of {length}: {length / ours:.0f} tokens/s, {theirs / ours:.2f} of cuBLAS's products alone"
            yield measure(text, tokens=length, seconds=ours, cublas_seconds=theirs)


def _cublas_seconds(layout: DecoderLayout, rows: int) -> float:
    """For the layers' matrices in bfloat16, with the rows spread evenly over the experts."""
    matrices = [wanted for wanted in layout.architecture.outline().inventory.matrices if wanted.role == "body"]
    counts = Counter((one.experts, one.chosen, sum(part.outputs for part in one.parts), one.inputs) for one in matrices)
    total, noise = 0.0, partial(torch.randn, dtype=torch.bfloat16, device=DEVICE)
    for (experts, chosen, outputs, inputs), count in counts.items():
        batch, own_rows = ((experts,), -(-rows * chosen // experts)) if experts else ((), rows)
        x, weights = (noise(*batch, height, inputs) for height in (own_rows, outputs))
        total += seconds_in_graph(partial(products.cublas, x, [weights] * count))
    return total


def _profile(config: Config, weights: str) -> Iterator[Result]:
    activity, field = sized(
        (ProfilerActivity.CUDA, "self_device_time_total"), (ProfilerActivity.CPU, "self_cpu_time_total")
    )
    with engine_of(config, weights=weights, **_OPTIONS) as engine:
        pages = range(pages_for(_CONTEXT + _GOAL_NODES))
        for nodes in sized((1, _GOAL_NODES), (1,)):
            segments = [tree_segment(pages, _CONTEXT, random_tokens(config, nodes))]
            for _ in range(sized(20, 0)):
                _step(engine, segments)
            with profile(activities=[activity]) as profiled:
                _step(engine, segments)
                wait()
            kernels = {one.key[:40]: (getattr(one, field), one.count) for one in profiled.key_averages()}
            costliest = sorted(kernels.items(), key=lambda pair: -pair[1][0])[:_KERNELS_SHOWN]
            listed = ", ".join(
                f"{name} {count} x {micros / count:.1f}" for name, (micros, count) in costliest if micros
            )
            yield measure(f"{nodes} rows, {config['num_hidden_layers']} layers, in microseconds: {listed}", **kernels)
