"""Lets several engines live side by side on one copy of the weights."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sooner.weights.lora.adapter import Adapter
from sooner.weights.room import Allotment


@dataclass
class Sharing:
    """Engines that are compared should share: where weights land in memory changes their speed by a few percent."""

    engines: int = 1
    """How many divide the free memory among their KV pools."""
    allotment: Allotment | None = None
    """Where replicas in other processes load beside this engine."""
    matrices: dict[Any, Any] = field(default_factory=dict)
    adapted: dict[Path, dict[Any, Any]] = field(default_factory=dict)
    """The matrices of models with an adapter, by its folder."""
    modules: dict[Any, Any] = field(default_factory=dict)
    """Models that transformers runs."""

    @property
    def bytes(self) -> int:
        return sum(spec.bytes for matrices in (self.matrices, *self.adapted.values()) for spec, *_ in matrices)

    def matrices_with(self, adapter: Adapter | None) -> dict[Any, Any]:
        return self.adapted.setdefault(adapter.folder, {}) if adapter else self.matrices
