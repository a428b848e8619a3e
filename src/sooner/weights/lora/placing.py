"""Finds the place of each of an adapter's changes among the matrices that layers ask for."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

import torch

from sooner.backends.quantise import GROUP
from sooner.weights.compound_reader import fused_parts
from sooner.weights.lora.checkpoint import EMBEDDING, HEAD
from sooner.weights.lora.config import unsupported
from sooner.weights.lora.contents import Contents
from sooner.weights.lora.deltas import Delta, TokenDelta
from sooner.weights.reader import WeightReader
from sooner.weights.wanted import WantedMatrix


class Change(NamedTuple):
    """To one part of one expert."""

    delta: Delta | None
    rows: range
    """Among the delta's outputs."""
    expert: int = 0
    """Among the delta's."""

    def up(self) -> torch.Tensor:
        assert self.delta
        return self.of_rows(self.delta.up(self.expert))

    def of_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[self.rows.start : self.rows.stop : self.rows.step]


class Placing:
    def __init__(self, contents: Contents, reader: WeightReader, *, is_tied: bool) -> None:
        """`is_tied` tells of the base model."""
        self._adapter, self._reader, self._deltas = contents.adapter, reader, dict(contents.deltas)
        for name, delta in self._deltas.items():
            if isinstance(delta, TokenDelta):
                is_shared = name == HEAD and f"{HEAD}.weight" not in reader
                delta.table = (reader.checkpoint, f"{EMBEDDING if is_shared else name}.weight")
        if is_tied and isinstance(tokens := self._deltas.get(EMBEDDING), TokenDelta):
            config, own = self._adapter.config, self._deltas.get(HEAD)
            if config.has_own_copy(HEAD) or not isinstance(own, TokenDelta | None):
                raise unsupported(self._adapter.folder, f"has trainable_token_indices and changes the tied {HEAD} too")
            self._deltas[HEAD] = own if own and config.trained_tokens(HEAD) else tokens

    def changes(self, wanted: WantedMatrix) -> list[Change]:
        """In the order of its rows, or none if it stays as it is. Shapes are checked on the way."""
        changes, experts = [], max(wanted.experts, 1)
        if fused := self._deltas.get(str(wanted.fused)):
            parts = fused_parts(wanted)
            fused.check(parts[0].outputs, wanted.inputs, experts)
            return [Change(fused, part.kept, expert) for expert in range(experts) for part in parts]
        for expert in range(experts):
            for name, outputs, kept in wanted.parts:
                if delta := self._deltas.get(name.format(expert)):
                    delta.check(outputs, wanted.inputs, 1)
                changes.append(Change(delta, kept))
        return changes if any(change.delta for change in changes) else []

    def table_changes(self, wanted: WantedMatrix) -> tuple[list[Change], list[Change]]:
        """Those to its lookups, and those to its products."""
        [part] = wanted.parts
        head = replace(wanted, parts=(part._replace(name=HEAD),))
        return [] if part.name == HEAD else self.changes(wanted), self.changes(head) if wanted.role == "head" else []

    def place(self, matrices: Iterable[WantedMatrix], ignored: Collection[str]) -> dict[WantedMatrix, int]:
        """The bytes that each gains. Every change must find its place, unless its name begins as one of `ignored`."""
        placed, sizes = set(), {}
        for wanted in matrices:
            uses = self.table_changes(wanted) if wanted.role in ("head", "table") else (self.changes(wanted),)
            deltas = {change.delta for changes in uses for change in changes if change.delta}
            placed |= deltas
            spec = self._reader.spec(wanted)
            if deltas and wanted.experts and not isinstance(spec.dtype, torch.dtype):
                raise unsupported(self._adapter.folder, f"changes experts that are stored in {spec.dtype}")
            if deltas and not wanted.experts:
                rank = -(-sum(delta.rank for delta in deltas) // GROUP) * GROUP
                sides = spec.inputs + spec.outputs * (1 + spec.gated)
                sizes[wanted] = rank * sides * self._reader.kv_type(wanted).itemsize
        for name, delta in self._deltas.items():
            if delta not in placed and not f"{name}.".startswith(tuple(ignored)):
                raise self._adapter.misfit(f"changes {delta.target}, which is none of this model's matrices")
        return sizes
