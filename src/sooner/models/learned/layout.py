"""Which tensors make up a learned drafter. All are accounted for, since a misread one would go unnoticed."""

import torch

from sooner.backends.base import KvSpec, MatrixSpec
from sooner.backends.quantise import BITS
from sooner.errors import ModelError
from sooner.models.checkpoint import Checkpoint
from sooner.models.config import DecoderConfig
from sooner.models.folder import model_name
from sooner.models.layout import WEIGHT_FORMATS, Stack, tensor_shapes
from sooner.models.learned.config import LearnedConfig

_TRAINING_ONLY = ("verifier_lm_head.weight", "verifier_norm.weight", "rotary_emb.inv_freq")


class LearnedLayout:
    def __init__(self, config: LearnedConfig, checkpoint: Checkpoint, target: DecoderConfig, weights: str) -> None:
        self.config, self.checkpoint, self.target = config, checkpoint, target
        self.name = model_name(checkpoint.folder)
        stored = checkpoint.dtype("fc.weight")
        self.dtype = WEIGHT_FORMATS[weights] or stored
        kv_dtype = stored if self.dtype in BITS else self.dtype
        self.kv = KvSpec(len(config.prefixes), config.num_heads, config.num_kv_heads, config.head_dim, kv_dtype)
        self.stacks: dict[str, Stack] = {}
        self.norms: dict[str, int] = {"norm": config.hidden_size}
        self.tensors: dict[str, tuple[int, ...]] = {}
        """Those that are read as they are."""

        self._add_features()
        for layer, prefix in enumerate(config.prefixes):
            self._add_layer(layer, prefix)
        self._add_vocabulary()
        if config.kind != "EAGLE-3":
            self._add_heads()
        self._account()

    @property
    def bytes(self) -> int:
        return sum(stack.spec.bytes for stack in self.stacks.values()) + (
            0 if "head" in self.stacks else self.head.bytes
        )

    def _add_features(self) -> None:
        config, count, width = self.config, len(self.config.feature_layers), self.target.hidden_size
        if (inputs := self.checkpoint.shape("fc.weight")[-1]) != count * width:
            raise self._misfit(
                f"takes {inputs} features, but {count} layers of hidden size {width} give {count * width}"
            )
        self._add("fc", {"fc": config.hidden_size}, count * width)
        if config.kind != "EAGLE-3":
            self.norms["hidden_norm"] = config.hidden_size
        elif config.flag("fc_norm"):
            self.norms |= {f"fc_norm.{part}": width for part in range(count)}
        elif config.flag("norm_before_fc"):
            self.norms["input_norm"] = count * width

    def _add_layer(self, layer: int, prefix: str) -> None:
        config, attention, mlp = self.config, f"{prefix}.self_attn", f"{prefix}.mlp"
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        is_paired = config.kind == "EAGLE-3" and layer == 0
        kv = {f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        self._add(f"{layer}.qkv", {f"{attention}.q_proj": queries} | kv, hidden * (1 + is_paired))
        self._add(f"{layer}.output", {f"{attention}.o_proj": hidden}, queries)
        self._add(f"{layer}.gate_up", {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, hidden, gated=True)
        self._add(f"{layer}.down", {f"{mlp}.down_proj": hidden}, inner)
        if config.kind != "EAGLE-3":
            self._add(f"{layer}.kv", kv, hidden)
        names = ("input_layernorm", "post_attention_layernorm", *["hidden_norm"] * is_paired)
        self.norms |= {f"{prefix}.{name}": hidden for name in names}
        if config.kind != "EAGLE-3" or any(f"{attention}.{name}_norm.weight" in self.checkpoint for name in "qk"):
            self.norms |= {f"{attention}.q_norm": config.head_dim, f"{attention}.k_norm": config.head_dim}

    def _add_vocabulary(self) -> None:
        config, full = self.config, self.target.vocab_size
        self.vocab_size = config.draft_vocab_size
        self.head = MatrixSpec(self.vocab_size, config.hidden_size, self.dtype)
        if "embed_tokens.weight" in self.checkpoint:
            if (rows := self.checkpoint.shape("embed_tokens.weight")[0]) != full:
                raise self._misfit(f"has a vocabulary of {rows}, and the model of {full}")
            self._add("embedding", {"embed_tokens": full}, config.hidden_size)
        if "lm_head.weight" in self.checkpoint or self.vocab_size != full:
            self._add("head", {"lm_head": self.vocab_size}, config.hidden_size)
        if not self.stacks.keys() >= {"embedding", "head"} and config.hidden_size != self.target.hidden_size:
            raise self._misfit(f"has a hidden size of {config.hidden_size}, and the model of {self.target.hidden_size}")

    def _add_heads(self) -> None:
        config = self.config
        rank = config.markov_rank
        if rank:
            self.tensors["markov_head.markov_w1.weight"] = (self.target.vocab_size, rank)
            self._add("markov", {"markov_head.markov_w2": self.vocab_size}, rank)
        if rank and config.settings.get("markov_head_type") == "gated":
            self._add("gate", {"markov_head.gate_proj": rank}, config.hidden_size + rank, bias=True)
        if config.settings.get("enable_confidence_head", config.flag("confidence_head_alpha")):
            width = config.hidden_size + rank * config.flag("confidence_head_with_markov")
            self.tensors |= {"confidence_head.proj.weight": (1, width), "confidence_head.proj.bias": (1,)}

    def _add(self, name: str, rows: dict[str, int], inputs: int, *, gated: bool = False, bias: bool = False) -> None:
        bias = bias or any(f"{layer}.bias" in self.checkpoint for layer in rows)
        self.stacks[name] = Stack(MatrixSpec(sum(rows.values()) // (1 + gated), inputs, self.dtype, gated), rows, bias)

    def _account(self) -> None:
        shapes = tensor_shapes(self.stacks, self.norms) | self.tensors
        self.checkpoint.require(shapes)
        for name in self.checkpoint.names:
            if name not in shapes and name not in ("d2t", "t2d") and not name.endswith(_TRAINING_ONLY):
                raise ModelError(
                    f"drafter {self.name} has the tensor {name}, which plain {self.config.kind} does not use; "
                    "that variant is not supported, so use another drafter"
                )

    def target_ids(self) -> torch.Tensor | None:
        """The target's id for each of the drafter's, or None if they are the same."""
        full = self.target.vocab_size
        if self.vocab_size == full:
            return None
        ids = self.checkpoint.read("d2t", (self.vocab_size,)).long() + torch.arange(self.vocab_size)
        if ids.min() < 0 or ids.max() >= full or not (ids.diff() > 0).all():
            raise self._misfit(f"has a d2t that does not map into a vocabulary of {full}")
        if "t2d" in self.checkpoint and not torch.equal(self.checkpoint.read("t2d", (full,)).nonzero().flatten(), ids):
            raise ModelError(f"drafter {self.name} has a d2t and a t2d that disagree; export it again")
        return ids

    def _misfit(self, fault: str) -> ModelError:
        return ModelError(f"drafter {self.name} {fault}; use a drafter made for this model")
