"""Passes for what the families' own do not reach: each layout of weights, and drafters' and n-grams' operations."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch

from gpu_report import sized
from gpu_report.random_models import BLOCK_FORMATS, random_blocks, random_tensor
from sooner.backends.base import (
    SILU,
    AttentionSpec,
    Backend,
    Convolution,
    ConvolutionShape,
    ForwardPass,
    Gate,
    KvSpec,
    Matrix,
    MatrixSpec,
    Norm,
    Ops,
    Reach,
    Rope,
    Routing,
)
from sooner.backends.block_formats import BlockFormat, MatrixFormat
from sooner.backends.blocks import Rows
from sooner.backends.gpu import tiles
from sooner.backends.quantise import INT4

WIDTH, PAGES = sized(2048, 256), 256
BLOCK_ROWS = sized(16, 2)
_UNITS, _EXPERTS = sized(512, 32), sized(16, 2)
_BESIDE_BFLOAT16 = ("MXFP4", "W4A16", "W8A8", "FP8")
_COMMON = ("Q4_K", "Q6_K", "Q8_0", "MXFP4", "AWQ", "FP8")


class Layout(NamedTuple):
    format: MatrixFormat
    activations: torch.dtype
    is_common: bool = True
    """The others differ only in how a tile is widened, and each shape of tile would take seconds to compile."""

    def tiles_in_use(self) -> AbstractContextManager[Any]:
        return with_sizes() if self.is_common else with_sizes(tiles=tiles.SIZES.tiles[:1])


LAYOUTS = {
    **{str(one).removeprefix("torch."): Layout(one, one) for one in (torch.bfloat16, torch.float16, torch.float32)},
    "int8": Layout(torch.int8, torch.bfloat16),
    "int4": Layout(INT4, torch.bfloat16),
    **{
        name: Layout(format, torch.bfloat16 if name in _BESIDE_BFLOAT16 else torch.float16, name in _COMMON)
        for name, format in BLOCK_FORMATS.items()
    },
}


def with_sizes(**changes: Any) -> AbstractContextManager[Any]:
    return mock.patch.object(tiles, "SIZES", replace(tiles.SIZES, **changes))


def random_matrix(backend: Backend, spec: MatrixSpec, *, has_bias: bool = False) -> Matrix:
    rows = spec.experts * spec.outputs * (1 + spec.gated)

    def parts() -> Iterator[Rows]:
        if isinstance(spec.dtype, BlockFormat):
            yield random_blocks(spec.dtype, rows, spec.inputs)
        else:
            yield random_tensor(str(spec), (rows, spec.inputs))

    return backend.load_matrix(spec, parts(), random_tensor("bias", (rows,), "cpu").float() if has_bias else None)


def compile_alone(backend: Backend, network: Any, activations: torch.dtype) -> ForwardPass:
    """For a pass without attention."""
    store = backend.kv_store([KvSpec(1, 1, 16, activations)])
    compiled = backend.compile(network, store)
    store.allocate(PAGES)
    return compiled


def products_pass(layout: Layout, backend: Backend) -> ForwardPass:
    def matrix(outputs: int, inputs: int, gate: Gate | None = None, experts: int = 1) -> Matrix:
        return random_matrix(backend, MatrixSpec(outputs, inputs, layout.format, gate, experts), has_bias=True)

    plain = matrix(_UNITS, WIDTH)
    gated = matrix(_UNITS, WIDTH, SILU) if layout.is_common else None
    mixture = (
        (matrix(_UNITS, WIDTH, SILU, _EXPERTS), matrix(WIDTH, _UNITS, None, _EXPERTS)) if sized(gated, None) else ()
    )

    def network(ops: Ops[Any]) -> list[Any]:
        x = ops.input(WIDTH)
        results = [ops.embed(plain), ops.linear(x, plain), *([ops.linear(x, gated)] if gated else [])]
        if mixture:
            results.append(ops.experts(x, None, ops.columns(x, 0, _EXPERTS), Routing(2), *mixture, None))
        return results

    with layout.tiles_in_use():
        return compile_alone(backend, network, layout.activations)


def others_pass(backend: Backend) -> ForwardPass:
    """DFlash2's attention and convolutions, and those beside a table of n-grams."""
    floats = partial(random_tensor, device="cpu")
    kv = KvSpec(*sized((32, 8, 128), (2, 1, 32)), torch.bfloat16)
    queries, keys, norm = kv.heads * kv.head_dim, kv.kv_heads * kv.head_dim, floats("norm", (kv.head_dim,)).float()
    how = AttentionSpec(0, (kv.head_dim**-0.5,), Reach(looks_ahead=True), "keys_and_values", *[Norm(norm, 1e-6)] * 2)
    rope = Rope(tuple(0.8**pair for pair in range(kv.head_dim // 2)))
    dilated = Convolution(0, floats("dilated", (WIDTH, 10)).float(), activates=True)

    def network(ops: Ops[Any]) -> list[Any]:
        x, rotations = ops.input(WIDTH), ops.rotations(rope)
        wide = ops.repeat(x, -(-(queries + 2 * keys) // WIDTH))
        ops.cache(ops.columns(wide, 0, 2 * keys), rotations, how)
        return [
            ops.attention(ops.columns(wide, 0, queries + 2 * keys), rotations, how),
            ops.convolve_blocks(x, ops.columns(x, 0, WIDTH // 8), floats("taps", (2, WIDTH)).float(), BLOCK_ROWS),
            ops.compare_streams(x, ops.cap(ops.join([(x, None)]), 2.0), 4),
            ops.convolve(x, dilated),
        ]

    store = backend.kv_store([kv], [ConvolutionShape(WIDTH, 10)])
    compiled = backend.compile(network, store)
    store.allocate(PAGES)
    store.states.allocate(1)
    store.states.restore(0, None)
    return compiled
