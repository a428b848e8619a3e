"""The operations on the KV cache."""

import math
from dataclasses import replace

import torch

from sooner.backends.base import AttentionSpec, Indexer, KvSpec
from sooner.backends.gpu import attention, batch
from sooner.backends.gpu.heads import Preparation, prepare
from sooner.backends.gpu.indexer import Groups, choose, pool, rows_per_block, score
from sooner.backends.gpu.recording import Activations, Buffer
from sooner.backends.gpu.row_ops import RowOps
from sooner.backends.gpu.softmax import partial_width, tile_for
from sooner.backends.gpu.sparse_attention import attend_to_chosen, fold_chosen

_TO_BASE_2 = math.log2(math.e)


class AttentionOps(RowOps):
    block_rows = 1
    """The most rows that a job may have: what one tile holds, in the layer where that is most."""

    def attention(self, qkv: Activations, rotations: Activations | None, how: AttentionSpec) -> Activations:
        store, spec, programs = self.store, self.store.caches[how.cache], self._programs
        if how.projections == "none":
            spec = replace(spec, heads=qkv.width // spec.head_dim)
        tile, layer = tile_for(spec, self._chip), how.cache
        self.block_rows = max(self.block_rows, tile.queries // (spec.heads // spec.kv_heads))
        queries, sums, sinks = self._prepare(qkv, rotations, how, spec), self._partials(spec), self._sinks(how, spec)
        result, out = self._value(qkv.buffer.extent, spec.heads * spec.head_dim, spec.dtype)
        self._steps += [
            lambda table, _: attention.attend(
                table, out.count_at, programs, queries.tensor, store.layers[layer], sums.tensor, spec, how.reach, tile
            ),
            lambda table, rows: attention.fold_runs(
                table, out.count_at, out.most(rows), sums.tensor, sinks, out.tensor, spec, how.reach
            ),
        ]
        return result

    def sparse_attention(
        self,
        qkv: Activations,
        qk: Activations,
        rotations: Activations,
        group_rotations: Activations,
        how: AttentionSpec,
        indexer: Indexer,
    ) -> Activations:
        store, spec, programs = self.store, self.store.caches[how.cache], self._programs
        groups = Groups(how.reach.first_position, indexer.group_tokens, indexer.groups)
        chosen, tile = self._choose(qk, rotations, group_rotations, indexer, groups), tile_for(spec, self._chip)
        queries, sums, sinks = self._prepare(qkv, rotations, how, spec), self._partials(spec), self._sinks(how, spec)
        result, out = self._value("rows", spec.heads * spec.head_dim, spec.dtype)
        self._steps += [
            lambda table, _: attend_to_chosen(
                table, programs, queries.tensor, chosen.tensor, store.layers[how.cache], sums.tensor, spec, groups, tile
            ),
            lambda table, rows: fold_chosen(table, rows, sums.tensor, sinks, out.tensor, spec, groups),
        ]
        return result

    def cache(self, kv: Activations, rotations: Activations | None, how: AttentionSpec) -> None:
        self._prepare(kv, rotations, how, replace(self.store.caches[how.cache], heads=0))

    def _choose(
        self, qk: Activations, rotations: Activations, group_rotations: Activations, indexer: Indexer, groups: Groups
    ) -> Buffer:
        store, layer, programs = self.store, indexer.cache, self._programs
        spec, norm = replace(store.caches[layer], heads=indexer.heads), self._on_device(indexer.key_norm)
        tile = tile_for(spec, self._chip)
        self.block_rows = max(self.block_rows, rows_per_block(spec.heads, tile))
        how = AttentionSpec(layer, (1.0,), projections="keys_as_values", query_norm=indexer.query_norm)
        queries = self._prepare(qk, rotations, how, spec, turns_keys=False)
        scores = self._scratch("scores", "runs", -(-batch.SPLIT // groups.tokens), torch.float32)
        chosen = self._scratch("chosen", "rows", groups.most_tokens, torch.int32)
        turns, pairs = group_rotations.buffer, group_rotations.width // 2
        self._steps += [
            lambda table, rows: pool(table, rows, store.layers[layer], turns.tensor, pairs, norm, groups),
            lambda table, _: score(
                table, programs, queries.tensor, store.layers[layer], scores.tensor, spec, groups, tile
            ),
            lambda table, rows: choose(table, rows, scores.tensor, chosen.tensor, groups),
        ]
        return chosen

    def _prepare(
        self,
        qkv: Activations,
        rotations: Activations | None,
        how: AttentionSpec,
        spec: KvSpec,
        *,
        turns_keys: bool = True,
    ) -> Buffer:
        """Caches any keys and values, and gives the queries of `spec`'s heads."""
        store, source, norms = self.store, qkv.buffer, (how.query_norm, how.key_norm, how.value_norm)
        preparation = Preparation(
            heads=spec.heads,
            kv_heads=0 if how.projections == "none" else spec.kv_heads,
            keys_as_values=how.projections == "keys_as_values",
            weights=torch.stack([self._floats(norm.weight if norm else torch.ones(spec.head_dim)) for norm in norms]),
            are_normed=tuple(norm is not None for norm in norms),
            epsilon=next((float(norm.epsilon) for norm in norms if norm), 0.0),
            scales=self._floats(torch.tensor(how.scales, dtype=torch.float64) * _TO_BASE_2),
            scale_period=how.scale_period,
            turned_pairs=rotations.width // 2 if rotations else 0,
            turns_keys=turns_keys,
        )
        queries = self._scratch("queries", "rows", max(spec.heads, 1) * spec.head_dim, spec.dtype)
        turns = rotations.buffer if rotations else source  # With no pairs, nothing of it is read.
        self._steps.append(
            lambda table, rows: prepare(
                table,
                source.count_at,
                source.most(rows),
                source.tensor,
                turns.tensor,
                queries.tensor,
                store.layers[how.cache],
                spec,
                preparation,
            )
        )
        return queries

    def _sinks(self, how: AttentionSpec, spec: KvSpec) -> torch.Tensor:
        return self._floats(torch.full((spec.heads,), -math.inf) if how.sinks is None else how.sinks * _TO_BASE_2)

    def _partials(self, spec: KvSpec) -> Buffer:
        return self._scratch("partials", "partials", partial_width(spec.heads, spec.head_dim), torch.float32)
