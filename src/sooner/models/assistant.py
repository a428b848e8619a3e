"""Gemma 4's assistant: a few layers that have queries alone, and attend to the target's own keys and values."""

from pathlib import Path

import torch

from sooner.backends.base import Matrix, Value
from sooner.errors import ModelError, OptionError
from sooner.finding.folder import read_json
from sooner.finding.lookup import model_name
from sooner.layers.builder import WHOLE, Builder, Shard
from sooner.layers.forward import Forward
from sooner.layers.mlp import Mlp
from sooner.layers.residual import Scale, Step, sandwich_norm
from sooner.layers.rope import UnsupportedSettingError
from sooner.models.architecture import Architecture
from sooner.models.config import Config, refuse_quantised
from sooner.models.families import gemma4
from sooner.models.footprint import extra_bytes
from sooner.models.registry import families
from sooner.models.transformer import EMBEDDING, HEAD
from sooner.weights.checkpoint import Checkpoint
from sooner.weights.reader import WeightReader
from sooner.weights.unused import require_exactly
from sooner.weights.wanted import Inventory, Supplier

KIND = "Gemma 4 assistant"
_ORDERING, _CENTROIDS = "masked_embedding.token_ordering", "masked_embedding.centroids"
_MAY_BE_UNUSED = tuple(f"{name}.weight" for name in (EMBEDDING, HEAD, _CENTROIDS))
"""The first rank alone has the head."""
_LAYERS_OF = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}
_DEFAULTS = {"backbone_hidden_size": 1536, "num_centroids": 2048, "centroid_intermediate_top_k": 32}


def is_assistant(folder: Path) -> bool:
    return str(read_json(folder / "config.json").get("model_type")) in _LAYERS_OF


class AssistantLayout:
    """Checks an assistant against its target, without reading its weights."""

    def __init__(self, checkpoint: Checkpoint, target: Architecture, weights: str, shard: Shard = WHOLE) -> None:
        self.checkpoint, self.target, self.weights, self.shard = checkpoint, target, weights, shard
        self.name, self.reader = model_name(checkpoint.folder), WeightReader(checkpoint, weights)
        stored = read_json(checkpoint.folder / "config.json")
        refuse_quantised(checkpoint.folder, stored)
        self.head_name = HEAD if f"{HEAD}.weight" in checkpoint else EMBEDDING
        try:
            if not isinstance(text := stored.get("text_config"), dict):
                raise OptionError("its config.json has no text_config")
            self.outer = Config(_DEFAULTS | stored)
            self.config = Config(families()[_LAYERS_OF[stored["model_type"]]][0].complete(text))
            self.clusters = self.outer.size("num_centroids") if self.outer.flag("use_ordered_embeddings") else 0
            self.chosen_clusters = self.clusters and self.outer.size(
                "centroid_intermediate_top_k", at_most=self.clusters
            )
            self._check_fit()
            self.build(inventory := Inventory())
        except (OptionError, UnsupportedSettingError) as error:
            cause = error if isinstance(error, OptionError) else f"it has {error}, which is not supported"
            raise ModelError(f"drafter {self.name}: {cause}; use the assistant that was made for this model") from None
        require_exactly(checkpoint, self.reader.shapes(inventory), KIND, (_ORDERING, *_MAY_BE_UNUSED))
        self._specs = [*map(self.reader.spec, inventory.matrices)]
        self.bytes = sum(spec.bytes for spec in self._specs)

    def bytes_on(self, device: torch.device) -> int:
        return self.bytes + extra_bytes(device, self._specs, self.config.vocab_size)

    def for_rank(self, shard: Shard) -> "AssistantLayout":
        return AssistantLayout(self.checkpoint, self.target, self.weights, shard)

    def build(self, supplier: Supplier) -> "AssistantPass":
        return AssistantPass(self, Builder(supplier, self.config.hidden_size, self.config.norm_eps, self.shard))

    def read_clusters(self) -> torch.Tensor:
        """The tokens of each."""
        tokens = self.checkpoint.read(_ORDERING, (self.config.vocab_size,)).long()
        if not torch.equal(tokens.sort().values, torch.arange(len(tokens))):
            raise ModelError(f"drafter {self.name} has a {_ORDERING} that misses tokens; download it again")
        return tokens.view(self.clusters, -1)

    def _check_fit(self) -> None:
        own, target = self.config, self.target.config
        if self.target.family.model_type not in _LAYERS_OF.values():
            raise OptionError(f"it drafts for Gemma 4, not {self.target.family.name}")
        for name in ("hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp"):
            own.refuse(name)
        sizes: list[tuple[str, object, object]] = [
            ("hidden size", self.outer.size("backbone_hidden_size"), target.hidden_size),
            ("vocabulary", own.vocab_size, target.vocab_size),
        ]
        for index in range(own.num_layers):
            if (cache := gemma4.shared_caches(target).get(kind := gemma4.layer_kind(own, index))) is None:
                raise OptionError(f"it reads a layer of {kind}, and the model has none")
            ours, theirs = (gemma4.of_kind(c.of_layer(at), kind).heads for c, at in ((own, index), (target, cache)))
            sizes.append(("count and size of KV heads", ours[1:], theirs[1:]))
            if ours.queries % self.shard.size:
                raise OptionError(f"{self.shard.size} ranks cannot share its {ours.queries} heads evenly")
        for what, expected, actual in sizes:
            if expected != actual:
                raise OptionError(f"it was made for a model with a {what} of {expected}, not {actual}")
        if self.clusters and own.vocab_size % self.clusters:
            raise OptionError("num_centroids must divide its vocabulary")


class AssistantPass:
    """Every guess is made at the newest token's position, from the cache before it.

    A row stands in the last cached slot, so it turns one position further, and its window is one shorter.
    """

    def __init__(self, layout: AssistantLayout, b: Builder) -> None:
        c, target = layout.config, layout.target.config
        self._width, caches = target.hidden_size, gemma4.shared_caches(target)
        self._into = b.matrix({"pre_projection": c.hidden_size}, 2 * target.hidden_size)
        self._steps: list[Step] = []
        for index in range(c.num_layers):
            own, within, kind = c.of_layer(index), b / f"model.layers.{index}", gemma4.layer_kind(c, index)
            window = target.window(kind) and max(target.window(kind) - 1, 1)
            attention = gemma4.attention_of(own, within, kind, window, caches[kind], shift=1)
            mlp = Mlp(within / "mlp", own.intermediate_size, own.gate("hidden_activation"))
            self._steps += [*sandwich_norm(within, attention, mlp), Scale(float(within.tensor("layer_scalar", 1)))]
        self._norm, self._back = b.norm("model.norm"), b.matrix({"post_projection": target.hidden_size})
        self._heads: list[Matrix] = []
        if b.shard.rank == 0:
            self._heads.append(b.matrix({layout.head_name: c.vocab_size}))
            self._heads += [b.matrix({_CENTROIDS: layout.clusters}, role="router")] if layout.clusters else []

    def __call__(self, forward: Forward[Value], embedded: Value) -> list[Value]:
        """Takes the state before each token, which the other ranks give as zeros.

        The first rank gets the states to go on from, the logits, and the scores of any clusters.
        """
        ops = forward.ops
        x = ops.linear(ops.join([(embedded, None), (forward.total(ops.input(self._width)), None)]), self._into)
        for step in self._steps:
            x = step(forward, x)
        if not self._heads:
            return []
        # Every row is an output, but a GPU keeps far less room for those than for a prompt's rows.
        x = ops.select_outputs(x)
        return [ops.linear(x, matrix, self._norm) for matrix in (self._back, *self._heads)]
