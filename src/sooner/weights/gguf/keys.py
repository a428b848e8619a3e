"""The metadata that describes a GGUF file's architecture. What is not read, and may matter, is refused."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from sooner.checks import check_integer, check_number
from sooner.errors import OptionError
from sooner.weights.gguf.header import Header, TensorInfo

_MOST = 2**31
_MOST_LAYERS, _MOST_FACTORS = 10_000, 4096
_IDLE = re.compile(
    r"(vision|audio|mm)\..*|.*_token_(id|index)|spatial_merge_size|(n_)?deepstack.*"  # For images and sounds
    r"|.*mrope.*|rope\.(dimension_sections|section_order)"  # On text, the axes of position are one.
    r"|vocab_size|.*feed_forward_length|expert_(used_)?count|ssm\..*|attention\.head_dim"  # Tensors show these.
    r"|attention\.layer_norm_epsilon|rope\.scaling\.finetuned|tensor_data_layout"
)
_NEUTRAL = {
    "attention.causal": (True,),
    "pooling_type": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_gating_func": (1,),
    "expert_weights_scale": (0, 1),
    "expert_weights_norm": (True,),
    "attention.sliding_window": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
}
_CHANGED_WEIGHTS = "prism."
"""Such weights are stored in a rotated basis."""


class UnsupportedError(Exception):
    """Names what may be sound, but cannot be run."""


class Keys:
    """Keys are given without the architecture's prefix. A wrong value raises OptionError."""

    def __init__(self, header: Header, architecture: str) -> None:
        self.tensors: Mapping[str, TensorInfo] = header.tensors
        self.metadata, self._prefix = header.metadata, f"{architecture}."
        self._read: set[str] = set()
        self.blocks = self.size("block_count", at_most=min(_MOST_LAYERS, len(header.tensors)))
        self.layers = self.blocks - self.count("nextn_predict_layers", at_most=self.blocks - 1)
        """Without those that predict further tokens."""

    def get(self, *spellings: str, default: Any = None) -> Any:
        keys = [self._prefix + spelling for spelling in spellings]
        self._read.update(keys)
        return next((self._value(key) for key in keys if key in self.metadata), default)

    def size(self, key: str, default: int | None = None, *, at_most: int = _MOST) -> int:
        """One that all layers share."""
        value = self.get(key, default=default)
        if isinstance(value, list) and len(distinct := {one for one in value if one}) == 1:
            [value] = distinct
        return check_integer(self._prefix + key, value, 1, at_most)

    def count(self, key: str, *, at_most: int = _MOST) -> int:
        return check_integer(self._prefix + key, self.get(key, default=0), 0, at_most)

    def number(self, *spellings: str, default: float | None = None) -> float:
        return check_number(self._prefix + spellings[0], self.get(*spellings, default=default), 0)

    def per_layer(self, key: str) -> list[int]:
        value = self.get(key)
        items = value if isinstance(value, list) else [value] * self.blocks
        if len(items) not in (self.layers, self.blocks) or not all(isinstance(item, int) for item in items):
            raise OptionError(f"{self._prefix}{key} must give a whole number for each of {self.blocks} layers")
        return [int(item) for item in items[: self.layers]]

    def integers(self, key: str) -> list[int]:
        if not isinstance(items := self.get(key, default=[]), list):
            raise OptionError(f"{self._prefix}{key} must be a list")
        return [check_integer(f"each of {self._prefix}{key}", item, 0, 2**63 - 1) for item in items]

    def expect(self, key: str, *allowed: Any) -> None:
        if (value := self.get(key)) is not None and value not in allowed:
            raise self.refusal(key)

    def refusal(self, key: str) -> UnsupportedError:
        return UnsupportedError(f"{self._prefix + key!r:.80} = {self.get(key)!r:.40}")

    def has_layer_tensor(self, name: str) -> bool:
        return any(f"blk.{layer}.{name}" in self.tensors for layer in range(self.layers))

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise OptionError(f"the tensor {name} is missing")
        return self.tensors[name].shape

    def factors(self, name: str) -> list[float] | None:
        """The numbers in a tensor that holds settings."""
        if (info := self.tensors.get(name)) is None:
            return None
        if info.type != "F32" or info.bytes > 4 * _MOST_FACTORS:
            raise OptionError(f"{name} must be a short list in F32")
        factors: list[float] = np.fromfile(info.file, "<f4", info.bytes // 4, offset=info.offset).tolist()
        return factors

    def refuse_unread(self) -> None:
        for key in self.metadata:
            if key.startswith(_CHANGED_WEIGHTS):
                raise UnsupportedError(f"weights in a rotated basis ({key!r:.80})")
            own = key.removeprefix(self._prefix)
            if own != key and key not in self._read and not _IDLE.fullmatch(own):
                self.expect(own, *_NEUTRAL.get(own, ()))

    def _value(self, key: str) -> Any:
        if (self.metadata.count(key) or 0) > _MOST_LAYERS:
            raise OptionError(f"{key!r:.80} is too long")
        return self.metadata[key]
