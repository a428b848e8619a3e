"""The operations on the KV cache."""

import torch

from sooner.backends.base import AttentionSpec
from sooner.backends.gpu import attention
from sooner.backends.gpu.recording import Activations, Buffer
from sooner.backends.gpu.row_ops import RowOps


class AttentionOps(RowOps):
    block_rows = 1
    """The most rows that a job may have."""
    _partials: Buffer | None = None

    def attention(self, qkv: Activations, rotations: Activations, how: AttentionSpec) -> Activations:
        store, spec, source, programs = self.store, self.store.caches[how.cache], qkv.buffer, self._programs
        self.block_rows = attention.block_queries(spec) // (spec.heads // spec.kv_heads)
        self._write_cache(source, rotations.buffer, how, spec.heads)
        result, out = self._value("rows", spec.heads * spec.head_dim, spec.dtype)
        self._partials = runs = self._partials or self._buffer("partials", attention.partial_width(spec), torch.float32)
        self._steps += [
            lambda table, _: attention.attend(
                table, programs, source.tensor, store.layers[how.cache], runs.tensor, spec, how.reach, how.scales[0]
            ),
            lambda table, rows: attention.fold_runs(table, rows, runs.tensor, out.tensor, spec),
        ]
        return result

    def cache(self, kv: Activations, rotations: Activations, how: AttentionSpec) -> None:
        self._write_cache(kv.buffer, rotations.buffer, how, heads=0)

    def _write_cache(self, qkv: Buffer, rotations: Buffer, how: AttentionSpec, heads: int) -> None:
        store, layer = self.store, how.cache
        norms = how.key_norm and (self._on_device(how.query_norm or how.key_norm), self._on_device(how.key_norm))
        self._steps.append(
            lambda table, rows: attention.write_cache(
                table, rows, qkv.tensor, rotations.tensor, store.layers[layer], store.caches[layer], heads, norms
            )
        )
