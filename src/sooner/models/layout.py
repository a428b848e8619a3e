"""Which tensors of a checkpoint make up each of the decoder's matrices and norms."""

from dataclasses import dataclass

import torch

from sooner.backends.base import KvSpec, MatrixSpec
from sooner.backends.quantise import BITS, INT4
from sooner.models.checkpoint import Checkpoint
from sooner.models.config import DecoderConfig
from sooner.models.unused import refuse_unused

WEIGHT_FORMATS = {"auto": None, "float32": torch.float32, "int8": torch.int8, "int4": INT4}


@dataclass(frozen=True)
class Stack:
    """Linear layers that share an input, run as one matrix."""

    spec: MatrixSpec
    rows: dict[str, int]
    """Each layer's name in the checkpoint, and its outputs."""
    has_bias: bool


class DecoderLayout:
    """Checks that a checkpoint holds everything that its configuration implies, before any is loaded."""

    def __init__(self, config: DecoderConfig, checkpoint: Checkpoint, weights: str) -> None:
        self.config = config
        self.checkpoint = checkpoint
        stored = checkpoint.dtype("model.layers.0.self_attn.q_proj.weight")
        self.dtype = WEIGHT_FORMATS[weights] or stored
        # Quantising keys and values would cost accuracy and save little, so they take the checkpoint's type.
        kv_dtype = stored if self.dtype in BITS else self.dtype
        self.kv = KvSpec(config.num_layers, config.num_heads, config.num_kv_heads, config.head_dim, kv_dtype)

        self.stacks: dict[str, Stack] = {}
        """In the order of use, which packing turns into their order in memory."""
        self.norms: dict[str, int] = {"model.norm": config.hidden_size}
        embedding, head = self._vocabulary_tables()
        self.head_name = head
        self._add("embedding", {embedding: config.vocab_size}, config.hidden_size)
        for layer in range(config.num_layers):
            self._add_layer(layer)
        if head != embedding:
            self._add("head", {head: config.vocab_size}, config.hidden_size)
        checkpoint.require(tensor_shapes(self.stacks, self.norms))

    @property
    def bytes(self) -> int:
        return sum(stack.spec.bytes for stack in self.stacks.values())

    def refuse_unused(self) -> None:
        used = {*tensor_shapes(self.stacks, self.norms), "lm_head.weight"}  # A tied head may be stored too.
        refuse_unused(self.checkpoint.folder, self.checkpoint.names, used)

    def _vocabulary_tables(self) -> tuple[str, str]:
        """The names of the embedding and of the head. As in transformers, stored weights overrule the tying flag."""
        embedding, head = "model.embed_tokens", "lm_head"
        if not self.config.tied_embeddings:
            return embedding, head
        if f"{head}.weight" not in self.checkpoint:
            return embedding, embedding
        if f"{embedding}.weight" not in self.checkpoint:
            return head, head
        shape = (self.config.vocab_size, self.config.hidden_size)
        is_copy = torch.equal(*(self.checkpoint.read(f"{name}.weight", shape) for name in (embedding, head)))
        return embedding, embedding if is_copy else head

    def _add_layer(self, layer: int) -> None:
        config, prefix = self.config, f"model.layers.{layer}"
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        projections = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        self._add(f"{layer}.qkv", projections, hidden, config.qkv_bias)
        self._add(f"{layer}.output", {f"{attention}.o_proj": hidden}, queries, config.output_bias)
        gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        self._add(f"{layer}.gate_up", gate_up, hidden, config.mlp_bias, gated=True)
        self._add(f"{layer}.down", {f"{mlp}.down_proj": hidden}, inner, config.mlp_bias)
        self.norms |= {f"{prefix}.input_layernorm": hidden, f"{prefix}.post_attention_layernorm": hidden}
        if config.qk_norm:
            self.norms |= {f"{attention}.q_norm": config.head_dim, f"{attention}.k_norm": config.head_dim}

    def _add(self, name: str, rows: dict[str, int], inputs: int, bias: bool = False, *, gated: bool = False) -> None:
        outputs = sum(rows.values()) // (1 + gated)
        # No later layer evens out the head's errors, and it is a small part of the whole.
        dtype = torch.int8 if self.head_name in rows and self.dtype == INT4 else self.dtype
        self.stacks[name] = Stack(MatrixSpec(outputs, inputs, dtype, gated), rows, bias)


def tensor_shapes(stacks: dict[str, Stack], norms: dict[str, int]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": (width,) for name, width in norms.items()}
    for stack in stacks.values():
        for name, rows in stack.rows.items():
            shapes[f"{name}.weight"] = (rows, stack.spec.inputs)
            if stack.has_bias:
                shapes[f"{name}.bias"] = (rows,)
    return shapes
