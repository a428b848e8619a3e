"""The decoder of Llama, Mistral, Qwen2 and Qwen3, on any back end."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch

from sooner.backends.base import Backend, Matrix, Norm, Ops, Reach, Segment, Value
from sooner.cache.pages import physical_slots
from sooner.models.base import KeptPath, Model
from sooner.models.checkpoint import Checkpoint
from sooner.models.config import DecoderConfig
from sooner.models.features import FeatureStore
from sooner.models.layout import DecoderLayout, Stack


class Decoder(Model):
    def __init__(
        self,
        layout: DecoderLayout,
        backend: Backend,
        on_loaded: Callable[[int], object] = lambda size: None,
        wrap_ops: Callable[[Ops[Any]], Any] = lambda ops: ops,
    ) -> None:
        """Reads the weights, telling `on_loaded` the size of each matrix."""
        config = layout.config
        self.vocab_size = config.vocab_size
        self.max_positions = config.max_positions
        norms = {
            name: Norm(layout.checkpoint.read(f"{name}.weight", (width,)).float(), config.norm_eps)
            for name, width in layout.norms.items()
        }
        matrices: dict[str, Matrix] = {}
        for name, stack in layout.stacks.items():
            matrices[name] = load_stack(stack, layout.checkpoint, backend)
            on_loaded(stack.spec.bytes)
        self._kv = backend.kv_store(layout.kv)
        self.page_bytes = self._kv.page_bytes
        self.embedding: Matrix | None = matrices["embedding"]
        """None if it has only a part of the table."""
        self._backend = backend
        self._run = lambda shared, ops: _run(config, matrices, norms, shared, wrap_ops(ops))
        self._forward = backend.compile(partial(self._run, ()), self._kv)
        self._features = FeatureStore(config.hidden_size, layout.kv.dtype, backend.device)
        self.row_buckets, self.reads_stand_ins = backend.row_buckets, backend.guesses is not None

    def share_features(self, layers: Collection[int]) -> FeatureStore:
        """From now on, keep these hidden states beside the KV. Call it before `allocate`."""
        self._features.layers = sorted({*self._features.layers, *layers})
        self._forward = self._backend.compile(partial(self._run, self._features.layers), self._kv)
        self.page_bytes = self._kv.page_bytes + self._features.page_bytes
        return self._features

    def allocate(self, pages: int) -> None:
        self._kv.allocate(pages)
        self._features.allocate(pages)

    def forward(self, segments: Sequence[Segment]) -> torch.Tensor:
        logits, *features = self._forward(segments)
        if features:
            self._features.write(segments, features)
        return logits

    def keep(self, paths: Sequence[KeptPath]) -> None:
        sources: list[int] = []
        targets: list[int] = []
        for pages, start, nodes in paths:
            if nodes and nodes[-1] != len(nodes) - 1:
                moved = [depth for depth, node in enumerate(nodes) if node != depth]
                sources += physical_slots(pages, [start + nodes[depth] for depth in moved])
                targets += physical_slots(pages, [start + depth for depth in moved])
        if sources:
            self._move(sources, targets)

    def wait(self) -> None:
        self._kv.wait()

    def _move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._kv.move(sources, targets)
        self._features.move(sources, targets)


def _run(
    config: DecoderConfig, matrices: dict[str, Matrix], norms: dict[str, Norm], shared: Collection[int], ops: Ops[Value]
) -> list[Value]:
    """The logits, then the `shared` hidden states."""
    x = ops.embed(matrices["embedding"])
    rotations = ops.rotations(config.rope.inverse_frequencies, config.rope.scale)
    features = []
    for layer, window in enumerate(config.windows):
        if layer in shared:
            features.append(ops.join([(x, None)]))
        x = run_layer(ops, matrices, norms, f"model.layers.{layer}", layer, x, rotations, Reach(window or 0))
    if config.num_layers in shared:
        features.append(ops.join([(x, norms["model.norm"])]))
    head = matrices.get("head", matrices["embedding"])
    return [ops.linear(ops.select_outputs(x), head, norms["model.norm"]), *features]


def run_layer(
    ops: Ops[Value],
    matrices: dict[str, Matrix],
    norms: dict[str, Norm],
    prefix: str,
    layer: int,
    x: Value,
    rotations: Value,
    reach: Reach,
    qkv: Value | None = None,
) -> Value:
    """One pre-norm layer, which may overwrite `x`. `qkv` stands in for its own projection of `x`."""
    if qkv is None:
        qkv = ops.linear(x, matrices[f"{layer}.qkv"], norms[f"{prefix}.input_layernorm"])
    query_norm, key_norm = norms.get(f"{prefix}.self_attn.q_norm"), norms.get(f"{prefix}.self_attn.k_norm")
    attended = ops.attention(qkv, rotations, layer, reach, (query_norm, key_norm) if query_norm and key_norm else None)
    x = ops.add_linear(x, attended, matrices[f"{layer}.output"])
    inner = ops.linear(x, matrices[f"{layer}.gate_up"], norms[f"{prefix}.post_attention_layernorm"])
    return ops.add_linear(x, inner, matrices[f"{layer}.down"])


def load_stack(stack: Stack, checkpoint: Checkpoint, backend: Backend) -> Matrix:
    loaded = {} if backend.loaded is None else backend.loaded
    key = (stack.spec, backend.description, checkpoint.folder, *stack.rows)
    if key not in loaded:
        read, layers = checkpoint.read, stack.rows.items()
        bias = torch.cat([read(f"{name}.bias", (rows,)).float() for name, rows in layers]) if stack.has_bias else None
        parts = (
            run for name, rows in layers for run in checkpoint.read_runs(f"{name}.weight", (rows, stack.spec.inputs))
        )
        loaded[key] = backend.load_matrix(stack.spec, parts, bias)
    return loaded[key]
