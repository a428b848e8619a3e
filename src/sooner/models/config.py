"""A model's config.json, as its family reads it. Every value is checked when it is read."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from sooner.backends.base import GELU, SILU, DeltaShape, Gate, Rope
from sooner.checks import check_integer, check_number
from sooner.errors import ModelError, OptionError
from sooner.finding.lookup import model_name
from sooner.layers.attention import Heads
from sooner.layers.experts import MAX_CHOSEN, MAX_EXPERTS, Mixture
from sooner.layers.rope import UnsupportedSettingError, context_length, read_rope, stored_rope
from sooner.weights.quantised.config import read_quantisation

SLIDING, FULL = "sliding_attention", "full_attention"
_MAX_LAYERS = 10_000
_MAX_HEADS = _MAX_HEAD_DIM = 4096
_MAX_SIZE, _MAX_DELTA_SIZE, _MAX_TAPS = 2**24, 1024, 64
_GATES = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU, "gelu_new": GELU}


class Config:
    """Raises OptionError for a wrong value, and UnsupportedSettingError for a sound one that cannot be run."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings

    def replace(self, **changes: Any) -> "Config":
        return Config({**self.settings, **changes})

    def get(self, name: str) -> Any:
        return self.settings.get(name)

    def size(self, name: str, default: int | None = None, *, at_most: int = _MAX_SIZE) -> int:
        return check_integer(name, default if self.get(name) is None else self.get(name), 1, at_most)

    def count(self, name: str) -> int:
        """0 if it is missing."""
        return check_integer(name, 0 if self.get(name) is None else self.get(name), 0, _MAX_SIZE)

    def number(self, name: str, default: float | None = None) -> float:
        return check_number(name, default if self.get(name) is None else self.get(name), 0, above=True)

    def flag(self, name: str) -> bool:
        if self.get(name) not in (None, True, False):
            raise OptionError(f"{name} must be true or false, not {self.get(name)!r}")
        return bool(self.get(name))

    def refuse(self, name: str, *, unless: tuple[Any, ...] = (None, False)) -> None:
        if self.get(name) not in unless:
            raise UnsupportedSettingError(f"{name}={self.get(name)!r}")

    def for_layer(self, name: str, index: int) -> Any:
        """An item of a list that has one for each layer. None if there is no list."""
        if (items := self.get(name)) is not None and (not isinstance(items, list) or len(items) != self.num_layers):
            raise OptionError(f"{name} must list {self.num_layers} layers")
        return items and items[index]

    def of_layer(self, index: int) -> "Config":
        """With what `per_layer_config` changes for that layer."""
        return self.replace(**self._layer_changes[index]) if index in self._layer_changes else self

    def layer_type(self, index: int, *, is_other: bool, other: str = SLIDING) -> str:
        """Full attention or the `other` type. `is_other` decides where there are no `layer_types`."""
        kind: str = self.for_layer("layer_types", index) or (other if is_other else FULL)
        if kind not in (other, FULL):
            raise UnsupportedSettingError(f"layer type {kind!r}")
        return kind

    def window(self, layer_type: str = SLIDING) -> int:
        """How many positions a token sees, its own included; 0 for all."""
        if layer_type == FULL or self.get("sliding_window") is None:
            return 0
        window = check_integer("sliding_window", self.get("sliding_window"), 1)
        return window if window < self.max_positions else 0

    def gate(self, name: str = "hidden_act") -> Gate:
        if str(self.get(name)) not in _GATES:
            raise UnsupportedSettingError(f"activation {self.get(name)!r}")
        return _GATES[self.get(name)]

    def rope(self, layer_type: str | None = None, *, may_be_partial: bool = False) -> Rope:
        """With `layer_type`, the parameters are listed by it."""
        settings = self.settings
        if layer_type:
            if (own := stored_rope(settings).get(layer_type)) is None:
                raise OptionError(f"the RoPE parameters lack those of {layer_type}")
            settings = {**settings, "rope_scaling": None, "rope_parameters": own}
        return read_rope(settings, self.heads.size, self.size("max_position_embeddings"), may_be_partial=may_be_partial)

    def delta_shape(self) -> DeltaShape:
        names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        shape = DeltaShape(*(self.size(f"linear_{name}", at_most=_MAX_DELTA_SIZE) for name in names))
        if shape.value_heads % shape.key_heads or shape.key_dim % 2:
            raise OptionError("linear_num_key_heads must divide the value heads, and linear_key_head_dim be even")
        return shape

    def taps(self, name: str) -> int:
        return check_integer(name, self.get(name), 2, _MAX_TAPS)

    def mixture(self, experts: str, chosen: str, units: str) -> Mixture:
        count = self.size(experts, at_most=MAX_EXPERTS)
        return Mixture(count, self.size(chosen, at_most=min(count, MAX_CHOSEN)), self.size(units))

    @cached_property
    def heads(self) -> Heads:
        queries = self.size("num_attention_heads", at_most=_MAX_HEADS)
        keys = self.size("num_key_value_heads", queries)
        if queries % keys:
            raise OptionError(f"num_key_value_heads ({keys}) must divide num_attention_heads ({queries})")
        if (size := self.size("head_dim", self.hidden_size // queries, at_most=_MAX_HEAD_DIM)) % 2:
            raise OptionError(f"head_dim must be even, not {size}")
        return Heads(queries, keys, size)

    @property
    def vocab_size(self) -> int:
        return self.size("vocab_size")

    @property
    def hidden_size(self) -> int:
        return self.size("hidden_size")

    @property
    def intermediate_size(self) -> int:
        return self.size("intermediate_size")

    @property
    def num_layers(self) -> int:
        return self.size("num_hidden_layers", at_most=_MAX_LAYERS)

    @property
    def norm_eps(self) -> float:
        return self.number("rms_norm_eps")

    @property
    def max_positions(self) -> int:
        return context_length(self.settings, self.size("max_position_embeddings"))

    @cached_property
    def _layer_changes(self) -> dict[int, dict[str, Any]]:
        listed = self.get("per_layer_config") or {}
        if not isinstance(listed, dict) or not all(
            key.isdecimal() and type(one) is dict for key, one in listed.items()
        ):
            raise OptionError("per_layer_config must give an object for each layer's number")
        return {int(key): changes for key, changes in listed.items()}


def refuse_quantised(folder: Path, stored: Mapping[str, Any]) -> None:
    """For learned drafters, and models that transformers runs."""
    if quantisation := read_quantisation(folder, stored):
        raise ModelError(
            f"{model_name(folder)} is quantised with {quantisation.method}, which is supported only for language "
            "models on the native decoder; use a copy in bfloat16 or float16"
        )
