"""A model's tensors, with those that an adapter replaces whole."""

from collections.abc import Collection, Iterator

import torch

from sooner.backends.block_formats import BlockFormat
from sooner.backends.blocks import Rows
from sooner.weights.checkpoint import Checkpoint
from sooner.weights.disk_table import StoredRows
from sooner.weights.lora.contents import Contents
from sooner.weights.reader import WeightReader

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


class AdaptedCheckpoint(Checkpoint):
    """Its names are those that layers ask for."""

    def __init__(self, base: WeightReader, contents: Contents, *, is_tied: bool) -> None:
        super().__init__(base.checkpoint.folder)
        self._base, self._contents, self.kv_type = base.checkpoint, contents, base.checkpoint.kv_type
        self.stamps, self.is_quantised = self._base.stamps + contents.files.stamps, self._base.is_quantised
        replaced: dict[str, tuple[Checkpoint, str]] = {
            name: (contents.files, key) for name, key in contents.replaced.items()
        }
        self._sources = {contents.rename(name): (self._base, name) for name in self._base.names} | replaced
        if is_tied:  # A change to one is a change to both, unless it was trained as a copy.
            tables, config = (f"{EMBEDDING}.weight", f"{HEAD}.weight"), contents.adapter.config
            changes = (name for name in tables if not config.has_own_copy(name.removesuffix(".weight")))
            shared = next(filter(None, map(replaced.get, changes)), (self._base, base.stored_name(tables[0])))
            self._sources |= {name: replaced.get(name, shared) for name in tables}
            if self._sources[tables[0]] == self._sources[tables[1]]:
                del self._sources[tables[1]]

    @property
    def names(self) -> Collection[str]:
        return self._sources.keys()

    def fingerprint(self) -> str:
        return f"{self._base.fingerprint()}+{self._contents.adapter.fingerprint()}"

    def stored_type(self, name: str) -> str:
        source, stored = self._source(name)
        return source.stored_type(stored)

    def shape(self, name: str) -> tuple[int, ...]:
        source, stored = self._source(name)
        return source.shape(stored)

    def dtype(self, name: str) -> torch.dtype | BlockFormat:
        source, stored = self._source(name)
        return source.dtype(stored)

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        self._check_shape(name, shape)
        source, stored = self._source(name)
        return source.read(stored, shape)

    def read_runs(self, name: str, shape: tuple[int, ...], rows: range) -> Iterator[Rows]:
        self._check_shape(name, shape)
        source, stored = self._source(name)
        return source.read_runs(stored, shape, rows)

    def locate_rows(self, name: str) -> StoredRows:
        source, stored = self._source(name)
        return source.locate_rows(stored)

    def _source(self, name: str) -> tuple[Checkpoint, str]:
        return self._sources[self._present(name)]

    def _check_type(self, name: str) -> None:
        source, stored = self._source(name)
        source.require({stored: source.shape(stored)})

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if (stored := self.shape(name)) != tuple(shape):
            raise self._contents.adapter.misfit(f"leaves {name} in shape {stored}, where the model needs {shape}")
