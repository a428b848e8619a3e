"""The learned drafters' layers and forward passes, written once for every back end and for training."""

from collections.abc import Container

from sooner.backends.base import SILU, Matrix, Norm, Ops, Value
from sooner.layers.attention import Attention
from sooner.layers.builder import Builder
from sooner.layers.forward import Forward
from sooner.layers.mlp import Mlp
from sooner.layers.residual import Branch, Residual
from sooner.models.config import Config
from sooner.models.learned.config import LearnedConfig, Refinements
from sooner.weights.wanted import Supplier


class Passes:
    """Stored training runs find their optimiser's state by the order in which tensors are declared here."""

    def __init__(self, config: LearnedConfig, target: Config, supplier: Supplier, stored: Container[str]) -> None:
        """`stored` has the names of the tensors in its files, which alone tell of biases and of its own tables."""
        self.builder = b = Builder(supplier, config.hidden_size, config.norm_eps)
        self._config, self._feature_width = config, target.hidden_size
        is_eagle, count, rank = config.kind == "EAGLE-3", len(config.feature_layers), config.markov_rank

        def matrix(name: str, outputs: int, inputs: int | None = None) -> Matrix:
            return b.matrix({name: outputs}, inputs, has_bias=f"{name}.bias" in stored)

        self._norm = b.norm("norm")
        self._context_norm = None if is_eagle else b.norm("hidden_norm")
        norms_each = is_eagle and config.flag("fc_norm")
        norms_all = is_eagle and config.flag("norm_before_fc") and not norms_each
        self._feature_norms = [
            b.norm(f"fc_norm.{at}", target.hidden_size) if norms_each else None for at in range(count)
        ]
        self._features_norm = b.norm("input_norm", count * target.hidden_size) if norms_all else None
        self._fc = matrix("fc", config.hidden_size, count * target.hidden_size)
        self._layers = [_Layer(config, b, index, stored) for index in range(len(config.prefixes))]

        self.matrices: dict[str, Matrix] = {}
        """Whoever runs the passes adds the target's "embedding" and "head" where the drafter has none."""
        if "embed_tokens.weight" in stored:
            self.matrices["embedding"] = matrix("embed_tokens", target.vocab_size)
        if "lm_head.weight" in stored or config.draft_vocab_size != target.vocab_size:
            self.matrices["head"] = matrix("lm_head", config.draft_vocab_size)
        if rank:
            self.matrices["markov"] = matrix("markov_head.markov_w2", config.draft_vocab_size, rank)
        if rank and config.settings.get("markov_head_type") == "gated":
            self.matrices["gate"] = b.matrix({"markov_head.gate_proj": rank}, config.hidden_size + rank, has_bias=True)
        if config.refinements:
            self.matrices["selector"] = matrix("candidate_selector.hidden_projection", config.refinements.rank)

    def eagle_from_features(self, ops: Ops[Value]) -> list[Value]:
        """Takes the features before each token. Gives logits, and the states to recycle."""
        return self._eagle(ops, self._fuse_features(ops))

    def eagle_from_states(self, ops: Ops[Value]) -> list[Value]:
        return self._eagle(ops, ops.input(self._config.hidden_size))

    def cache_context(self, ops: Ops[Value]) -> list[Value]:
        """Takes each token's own features, for the blocks to attend to."""
        fused, rotations = self._fuse_features(ops), ops.rotations(self._config.rope)
        for layer in self._layers:
            ops.cache(ops.linear(fused, layer.context_kv, self._context_norm), rotations, layer.attention.spec)
        return []

    def block(self, ops: Ops[Value]) -> list[Value]:
        """Gives logits, and the normed states."""
        forward, x = Forward(ops), ops.embed(self.matrices["embedding"])
        if "scale" in self.matrices:
            x = ops.linear(x, self.matrices["scale"])
        for layer in self._layers:
            x = layer(forward, x)
        states = ops.join([(ops.select_outputs(x), self._norm)])
        return [ops.linear(states, self.matrices["head"]), states]

    def _eagle(self, ops: Ops[Value], x: Value) -> list[Value]:
        forward, (first, *others) = Forward(ops), self._layers
        paired = ops.join([(ops.embed(self.matrices["embedding"]), first.before_attention), (x, first.state_norm)])
        if self._config.flag("norm_before_residual"):
            x = ops.join([(x, first.state_norm)])
        x = first.feed_forward(forward, first.attention(forward, paired, None, residual=x))
        for layer in others:
            x = layer(forward, x)
        x = ops.select_outputs(x)
        normed = ops.join([(x, self._norm)])
        return [ops.linear(normed, self.matrices["head"]), normed if self._config.flag("norm_output") else x]

    def _fuse_features(self, ops: Ops[Value]) -> Value:
        parts = [(ops.input(self._feature_width), norm) for norm in self._feature_norms]
        return ops.linear(ops.join(parts), self._fc, self._features_norm)


class _Layer:
    def __init__(self, config: LearnedConfig, b: Builder, index: int, stored: Container[str]) -> None:
        b, is_eagle = b / config.prefixes[index], config.kind == "EAGLE-3"
        is_paired = is_eagle and index == 0

        def has_any(module: str, *names: str) -> bool:
            return any(f"{b.prefix}{module}.{name}" in stored for name in names)

        self.before_attention, self._before_mlp = b.norm("input_layernorm"), b.norm("post_attention_layernorm")
        self.state_norm: Norm | None = b.norm("hidden_norm") if is_paired else None
        bias = has_any("self_attn", "q_proj.bias", "k_proj.bias", "v_proj.bias")
        self.attention = Attention(
            b / "self_attn",
            config.heads,
            config.rope,
            config.reaches[index],
            bias=bias,
            output_bias=has_any("self_attn", "o_proj.bias"),
            qk_norm=not is_eagle or has_any("self_attn", "q_norm.weight", "k_norm.weight"),
            inputs=config.hidden_size * (1 + is_paired),
        )
        has_mlp_bias = has_any("mlp", "gate_proj.bias", "up_proj.bias", "down_proj.bias")
        self._mlp = Mlp(b / "mlp", config.intermediate_size, SILU, bias=has_mlp_bias)
        self.context_kv = None if is_eagle else (b / "self_attn").matrix(self.attention.kv_parts, has_bias=bias)
        self._convolved: list[Residual] = []
        if shape := config.refinements:
            branches = {"attention": (self.before_attention, self.attention), "mlp": (self._before_mlp, self._mlp)}
            for name, (norm, branch) in branches.items():
                self._convolved.append(Residual(norm, _Convolved(b / f"{name}_conv", shape, config.block_size, branch)))

    def __call__(self, forward: Forward[Value], x: Value) -> Value:
        if self._convolved:
            attention, mlp = self._convolved
            return mlp(forward, attention(forward, x))
        return self.feed_forward(forward, self.attention(forward, x, self.before_attention, residual=x))

    def feed_forward(self, forward: Forward[Value], x: Value) -> Value:
        return self._mlp(forward, x, self._before_mlp, residual=x)


class _Convolved:
    """A branch between two convolutions within the block. Its input gives each row weights of its own for both."""

    def __init__(self, b: Builder, shape: Refinements, block_size: int, branch: Branch) -> None:
        self._branch, self.writes_cache, self._block_size = branch, branch.writes_cache, block_size
        self._weights = b.tensor("base_kernel", 2, shape.taps, b.hidden_size)
        self._own_width = shape.taps * b.hidden_size // shape.group_channels
        self._own = b.matrix({"kernel_projection": 2 * self._own_width})

    def __call__(self, forward: Forward[Value], x: Value, norm: Norm | None) -> Value:
        ops, width = forward.ops, self._own_width
        own = ops.linear(x := ops.join([(x, norm)]), self._own)
        x = ops.convolve_blocks(x, ops.columns(own, 0, width), self._weights[0], self._block_size)
        x = self._branch(forward, x, None)
        return ops.convolve_blocks(x, ops.columns(own, width, width), self._weights[1], self._block_size)
