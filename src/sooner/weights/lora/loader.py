"""The supplier of a model that is to run with an adapter."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from sooner import arithmetic
from sooner.backends.base import Backend, Matrix, MatrixSpec
from sooner.backends.quantise import BITS
from sooner.weights.compound import Apart
from sooner.weights.compound_reader import CompoundReader
from sooner.weights.lora.placing import Change, Placing
from sooner.weights.lora.products import AdaptedTable, Beside, Widened
from sooner.weights.wanted import WantedMatrix


@dataclass(frozen=True)
class AdaptedLoader:
    reader: CompoundReader
    backend: Backend
    placing: Placing
    on_loaded: Callable[[WantedMatrix], object]

    def matrix(self, wanted: WantedMatrix) -> Matrix:
        matrix = self._table(wanted) if wanted.role in ("head", "table") else self._linear(wanted)
        self.on_loaded(wanted)
        return matrix

    def tensor(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return self.reader.tensor(name, shape).float()

    def _linear(self, wanted: WantedMatrix) -> Matrix:
        if not (changes := self.placing.changes(wanted)):
            return self.reader.load(wanted, self.backend)
        spec, is_dora = self.reader.spec(wanted), _is_dora(changes)
        can_widen = isinstance(spec.dtype, torch.dtype) and spec.dtype not in BITS and not is_dora
        if wanted.experts:
            return self._load_once(wanted, spec, self._merged(wanted, changes))
        if not spec.gated:
            return self._beside(wanted, changes)
        if can_widen:
            down, up = _factors(changes, wanted.kept_inputs)
            widened = self._load_once(wanted, replace(spec, inputs=spec.inputs + len(down)), self._widened(wanted, up))
            return Widened(widened, self._small(wanted, down))
        halves = zip(self.reader.apart(wanted), changes, strict=True)
        return Apart([self._beside(half, [change]) for half, change in halves], wanted.gate)

    def _table(self, wanted: WantedMatrix) -> Matrix:
        base, (lookups, products) = self.reader.load(wanted, self.backend), self.placing.table_changes(wanted)
        head, lookup = self._beside(wanted, products, base), None
        if lookups:
            down, up = _factors(lookups, wanted.kept_inputs)
            lookup = self._small(wanted, up, wanted.zero_rows), self._small(wanted, down.T)
        return AdaptedTable(base, head, lookup) if lookups or products else base

    def _beside(self, wanted: WantedMatrix, changes: Sequence[Change], base: Matrix | None = None) -> Matrix:
        is_dora = _is_dora(changes)
        if base is None:
            base = self.reader.load(replace(wanted, has_bias=False) if is_dora else wanted, self.backend)
        if not any(change.delta for change in changes):
            return base
        down, up = _factors(changes, wanted.kept_inputs)
        if not is_dora:
            return Beside(base, self._small(wanted, down), self._small(wanted, up, wanted.zero_rows))
        scales = torch.cat([scales for _, scales in self._changed(wanted, changes)])
        scaled_up = self._small(wanted, up * scales[:, None], bias=self.reader.bias(wanted))
        return Beside(base, self._small(wanted, down), scaled_up, self._small(wanted, up * 0, bias=scales))

    def _changed(self, wanted: WantedMatrix, changes: Sequence[Change]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Runs of whole rows with the changes added, and the factor by which DoRA then scales each."""
        runs = self.reader.runs(replace(wanted, kept_inputs=range(wanted.inputs)))
        for change in changes:
            delta, done = change.delta, 0
            factors = (change.up(), delta.down(change.expert)) if delta else None
            magnitudes = delta.magnitudes() if delta else None
            while done < len(change.rows):
                run = next(runs).float()
                own, done = slice(done, done + len(run)), done + len(run)
                run = run + arithmetic.product(factors[0][own], factors[1].T) if factors else run
                lengths = None if magnitudes is None else change.of_rows(magnitudes)[own]
                yield run, torch.ones(len(run)) if lengths is None else lengths / arithmetic.lengths(run)

    def _merged(self, wanted: WantedMatrix, changes: Sequence[Change]) -> Iterator[torch.Tensor]:
        kept = wanted.kept_inputs
        return (run[:, kept.start : kept.stop] * scales[:, None] for run, scales in self._changed(wanted, changes))

    def _widened(self, wanted: WantedMatrix, up: torch.Tensor) -> Iterator[torch.Tensor]:
        for run in self.reader.runs(wanted):
            yield torch.cat([run, up[: len(run)]], dim=1)
            up = up[len(run) :]

    def _load_once(self, wanted: WantedMatrix, spec: MatrixSpec, runs: Iterator[torch.Tensor]) -> Matrix:
        loaded = {} if self.backend.loaded is None else self.backend.loaded
        if (key := (spec, self.backend.description, self.reader.checkpoint.folder, wanted, "adapted")) not in loaded:
            loaded[key] = self.backend.load_matrix(spec, runs, self.reader.bias(wanted))
        return loaded[key]

    def _small(
        self, wanted: WantedMatrix, weights: torch.Tensor, zero_rows: int = 0, bias: torch.Tensor | None = None
    ) -> Matrix:
        dtype, is_exact = self.reader.kv_type(wanted), self.reader.is_quantised
        spec = MatrixSpec(len(weights) + zero_rows, weights.shape[1], dtype, is_exact=is_exact)
        return self.backend.load_matrix(spec, [functional.pad(weights, (0, 0, 0, zero_rows))], bias)


def _is_dora(changes: Sequence[Change]) -> bool:
    return any(change.delta and change.delta.is_dora for change in changes)


def _factors(changes: Sequence[Change], inputs: range) -> tuple[torch.Tensor, torch.Tensor]:
    """One `down` and one `up` for all the parts."""
    deltas = list(dict.fromkeys(change.delta for change in changes if change.delta))
    ups = [
        torch.cat([one.up() if one.delta is delta else torch.zeros(len(one.rows), delta.rank) for one in changes])
        for delta in deltas
    ]
    return torch.cat([delta.down(0) for delta in deltas])[:, inputs.start : inputs.stop], torch.cat(ups, dim=1)
