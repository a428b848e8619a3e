"""The families of models that run natively. Each file in `families/` adds its own."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from sooner.layers.builder import Builder
from sooner.models.config import Config
from sooner.models.transformer import Transformer

Settings = Mapping[str, Any]
Build = Callable[[Config, Builder], Transformer]

_ROPE_KEYS = ("rope_parameters", "rope_theta")
_FAMILIES: dict[str, tuple["Family", Build]] = {}


@dataclass(frozen=True)
class Family:
    """Decorates the function that builds its models."""

    name: str
    model_type: str
    defaults: Settings
    """What transformers assumes where config.json is silent."""
    wrappers: tuple[str, ...] = ()
    """The types of multimodal models that hold it as their `text_config`, and run it unchanged on text."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Its own keys in config.json, and the usual ones that they stand for."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Parts of its tensors' names, and what the layers call them."""
    samples: Mapping[str, Settings] = field(default_factory=dict)
    """Settings for tiny models that have all its features between them, each of which the tests run."""

    def complete(self, stored: Settings) -> dict[str, Any]:
        """Its settings under their usual keys, with the defaults."""
        settings = {**self.defaults, **{key: one for key, one in stored.items() if one or key not in _ROPE_KEYS}}
        return settings | {usual: settings[own] for own, usual in self.aliases.items() if own in settings}

    def __call__(self, build: Build) -> Build:
        _FAMILIES[self.model_type] = (self, build)
        return build


@cache
def families() -> Mapping[str, tuple[Family, Build]]:
    """By model type."""
    package = importlib.import_module("sooner.models.families")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    return dict(sorted(_FAMILIES.items()))
