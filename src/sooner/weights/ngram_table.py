"""The rows that a token's last few n-grams pick from a hashed table."""

import itertools

import numpy as np
import torch
from numpy.typing import NDArray

from sooner.errors import ModelError
from sooner.finding.lookup import model_name
from sooner.weights.checkpoint import Checkpoint
from sooner.weights.disk_table import DiskTable
from sooner.weights.reader import WeightReader
from sooner.weights.wanted import WantedNgrams


class NgramTable:
    """Checks the table against the checkpoint, and reads the numbers by which it is hashed."""

    def __init__(self, wanted: WantedNgrams, reader: WeightReader) -> None:
        self.wanted, heads, checkpoint = wanted, wanted.heads * (wanted.longest - 1), reader.checkpoint
        lengths = {"layer_multipliers": wanted.longest, "ngram_heads_vocab_sizes": heads, "ngram_heads_offsets": heads}
        lengths = {reader.stored_name(f"{wanted.name}.{name}"): length for name, length in lengths.items()}
        if any(checkpoint.dtype(name) != torch.int64 for name in lengths):
            raise _damaged(wanted, checkpoint, "is not hashed by 64-bit integers")
        self._multipliers, self._sizes, self._offsets = (
            checkpoint.read(one, (n,)).numpy() for one, n in lengths.items()
        )

        table = f"{wanted.name}.ngram_embedding"
        shards = itertools.takewhile(reader.__contains__, (f"{table}.shard_{at}.weight" for at in itertools.count()))
        names = [*map(reader.stored_name, [*shards] or [f"{table}.weight"])]
        checkpoint.require({name: (*checkpoint.shape(name)[:1], wanted.width // heads) for name in names})
        parts = [*map(checkpoint.locate_rows, names)]
        room = sum(part.rows for part in parts) - self._sizes
        if not ((self._sizes > 0) & (self._offsets >= 0) & (self._offsets <= room)).all():
            raise _damaged(wanted, checkpoint, "lacks rows")
        if len({*map(checkpoint.stored_type, names)}) > 1:
            raise _damaged(wanted, checkpoint, "has parts of several types")
        self._table, self.stored_names = DiskTable(parts), [*lengths, *names]

    def look_up(self, recent: NDArray[np.int64]) -> torch.Tensor:
        """A row of `recent` is a token, then those before it, the latest first, and -1 before the text."""
        tokens = recent[:, : self.wanted.longest].copy()
        earlier = tokens[:, 1:]
        earlier[np.logical_or.accumulate((earlier == self.wanted.boundary) | (earlier < 0), 1)] = self.wanted.boundary
        hashes = np.bitwise_xor.accumulate(tokens * self._multipliers, axis=1)[:, 1:]
        rows = hashes.repeat(self.wanted.heads, axis=1) % self._sizes + self._offsets
        return self._table.read(rows.ravel().tolist()).view(len(tokens), -1)


def _damaged(wanted: WantedNgrams, checkpoint: Checkpoint, fault: str) -> ModelError:
    return ModelError(f"the n-gram table {wanted.name} of {model_name(checkpoint.folder)} {fault}; download it again")
