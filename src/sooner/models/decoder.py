"""The decoder of Llama, Mistral, Qwen2 and Qwen3, on any back end."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from sooner.backends.base import Backend, Matrix, Norm, Ops, Segment, Value
from sooner.cache.pages import physical_slots
from sooner.models.base import KeptPath, Model
from sooner.models.config import DecoderConfig
from sooner.models.layout import DecoderLayout, Stack


class Decoder(Model):
    def __init__(
        self, layout: DecoderLayout, backend: Backend, on_loaded: Callable[[int], object] = lambda size: None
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
            matrices[name] = _load(stack, layout, backend)
            on_loaded(stack.spec.bytes)
        self._kv = backend.kv_store(layout.kv)
        self.page_bytes = self._kv.page_bytes
        self._forward = backend.compile(partial(_logits, config, matrices, norms), self._kv)

    def allocate(self, pages: int) -> None:
        self._kv.allocate(pages)

    def forward(self, segments: Sequence[Segment]) -> torch.Tensor:
        return self._forward(segments)

    def keep(self, paths: Sequence[KeptPath]) -> None:
        sources: list[int] = []
        targets: list[int] = []
        for pages, start, nodes in paths:
            if nodes and nodes[-1] != len(nodes) - 1:
                moved = [depth for depth, node in enumerate(nodes) if node != depth]
                sources += physical_slots(pages, [start + nodes[depth] for depth in moved])
                targets += physical_slots(pages, [start + depth for depth in moved])
        if sources:
            self._kv.move(sources, targets)


def _logits(config: DecoderConfig, matrices: dict[str, Matrix], norms: dict[str, Norm], ops: Ops[Value]) -> Value:
    x = ops.embed(matrices["embedding"])
    rotations = ops.rotations(config.rope.inverse_frequencies, config.rope.scale)
    for layer, window in enumerate(config.windows):
        prefix = f"model.layers.{layer}"
        qk_norms = (
            (norms[f"{prefix}.self_attn.q_norm"], norms[f"{prefix}.self_attn.k_norm"]) if config.qk_norm else None
        )
        qkv = ops.linear(x, matrices[f"{layer}.qkv"], norms[f"{prefix}.input_layernorm"])
        x = ops.add_linear(x, ops.attention(qkv, rotations, layer, window, qk_norms), matrices[f"{layer}.output"])
        inner = ops.linear(x, matrices[f"{layer}.gate_up"], norms[f"{prefix}.post_attention_layernorm"])
        x = ops.add_linear(x, inner, matrices[f"{layer}.down"])
    head = matrices.get("head", matrices["embedding"])
    return ops.linear(ops.select_outputs(x), head, norms["model.norm"])


def _load(stack: Stack, layout: DecoderLayout, backend: Backend) -> Matrix:
    read, layers = layout.checkpoint.read, stack.rows.items()
    bias = torch.cat([read(f"{name}.bias", (rows,)).float() for name, rows in layers]) if stack.has_bias else None
    return backend.load_matrix(
        stack.spec, (read(f"{name}.weight", (rows, stack.spec.inputs)) for name, rows in layers), bias
    )
