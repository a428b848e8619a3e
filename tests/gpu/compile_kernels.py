"""Compiles, for one architecture and without a GPU, every kernel specialisation that real shapes launch.

Prints the shared memory and the matrix instructions of each.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from sooner.backends.base import SILU, AttentionSpec, KvSpec, MatrixSpec, Norm, Rope, Segment
from sooner.backends.gpu.backend import TritonBackend
from sooner.backends.gpu.launch import Launch
from sooner.backends.quantise import INT4
from sooner.sampling.device import DeviceSampler
from sooner.sampling.sampler import Draw
from sooner.tree import DraftTree

TARGET = GPUTarget("cuda", int(sys.argv[1]), 32)
WIDTH = 256
compiler, compiled = make_backend(TARGET), {}


def compile_instead(launch):
    """Specialises the arguments as a launch does."""
    kernel = launch.kernel
    bind = create_function_from_signature(kernel.signature, kernel.params, compiler)
    bound, specialisation, options = bind(*launch.arguments, **launch.constants)
    if (key := f"{kernel.__name__} {specialisation} {options}") not in compiled:
        options, *source = kernel._pack_args(compiler, launch.constants, bound, specialisation, options)
        binary = triton.compile(ASTSource(kernel, *source), target=TARGET, options=options.__dict__)
        assert binary.asm["cubin"]
        instructions = [name for name in ("wgmma", "mma.sync") if name in binary.asm["ptx"]]
        compiled[key] = {"kernel": kernel.__name__, "shared": binary.metadata.shared, "instructions": instructions}


def run_passes(backend, kv, weights, has_norms):
    def matrix(outputs, inputs, gate=None):
        return backend.load_matrix(MatrixSpec(outputs, inputs, weights, gate), [], None)

    def forward(ops):
        norm, head_norm = Norm(torch.ones(WIDTH), 1e-6), Norm(torch.ones(kv.head_dim), 1e-6) if has_norms else None
        x, rotations = ops.embed(matrix(WIDTH, WIDTH)), ops.rotations(Rope((1.0,) * (kv.head_dim // 2)))
        how = AttentionSpec(0, (0.1,), query_norm=head_norm, key_norm=head_norm)
        paired = ops.join([(x, norm), (ops.input(WIDTH), None)])
        ops.cache(ops.linear(paired, matrix(2 * kv.kv_heads * kv.head_dim, 2 * WIDTH)), rotations, how)
        qkv = ops.linear(x, matrix((kv.heads + 2 * kv.kv_heads) * kv.head_dim, WIDTH), norm)
        attended = ops.attention(qkv, rotations, how)
        x = ops.add_linear(x, attended, matrix(WIDTH, kv.heads * kv.head_dim))
        return [ops.select_outputs(ops.linear(x, matrix(WIDTH, WIDTH, SILU), norm))]

    store = backend.kv_store([kv])
    run = backend.compile(forward, store)
    store.allocate(40)
    known = len(compiled)
    for rows in (1, 17, 600):
        run([Segment.chain(range(40), 0, [0] * rows, 1)], torch.zeros(rows, WIDTH))
        store.move([0] * rows, [1] * rows)
    assert len(compiled) == known, "a batch compiled a kernel of its own"


def run_sampler(sampler):
    sampler._download = lambda *vectors: [[0] * len(vector) for vector in vectors]
    sampler._draw = lambda logits, table, draw=sampler._draw: draw(logits, table).zero_()
    for width in (151_936, 259):
        logits, draws, chain = torch.zeros(2, width), [Draw(0, 1.0, 5), Draw(1, 1.0)], DraftTree.chain([1])
        sampler.rank(logits, draws, 10, 1.25)
        sampler.rank_ahead(logits, draws, 3, 1.25)
        chain.proposals[-1] = sampler.sample_ahead(logits, draws, width)[1][0]
        sampler.walk(logits, [chain], draws)
        sampler.reject(logits, [chain], draws, [0.0, 0.5])


Launch.run = compile_instead
backend = TritonBackend(torch.device("cpu"))
for dtype in (torch.bfloat16, torch.float16, torch.float32):
    for weights in (dtype, torch.int8, INT4):
        run_passes(backend, KvSpec(32, 8, 128, dtype), weights, has_norms=True)
    run_passes(backend, KvSpec(9, 3, 64, dtype), dtype, has_norms=False)
run_sampler(DeviceSampler(backend.guesses))
print(json.dumps(compiled))
