// The matrix product. Each output has one accumulator, which takes the inputs in order; no sum is ever split.
#pragma once

#include "matrix.h"

namespace sooner::SOONER_VARIANT {

// Rows that share one pass over the weights: enough to hide memory, few enough for their inputs to stay cached.
constexpr int kBlockRows = 112;
// A few rows outrun memory, and then the processor's own prefetcher does best with little help. More rows leave it
// too few loads to follow, so they fetch far ahead themselves.
constexpr int kFewRows = 3, kNearLead = 1024, kFarLead = 8192;

using PanelSums = Floats[kPanelVectors];

// Rows are dealt evenly into the fewest blocks.
struct RowBlocks {
  int rows, count, height;

  explicit RowBlocks(int rows) : rows(rows), count(divide_up(rows, kBlockRows)), height(divide_up(rows, count)) {}
  Range operator[](int block) const { return {block * height, smaller((block + 1) * height, rows)}; }
};

inline int padded_groups(const Matrix& matrix) { return round_up(group_count(matrix), kChunkGroups); }

inline std::size_t staged_bytes(const Matrix& matrix, int rows) {
  std::size_t group_bytes = 0;
  with_format(matrix.format, [&]<class F>(F) { group_bytes = sizeof(typename F::Inputs); });
  return group_bytes * padded_groups(matrix) * rows;
}

// A block's inputs are laid out as [chunk][row][group], the order in which the product reads them.
template <class F>
typename F::Inputs* staged_block(const Linear& op, Range block) {
  return reinterpret_cast<typename F::Inputs*>(op.staged) + std::ptrdiff_t{block.begin} * padded_groups(*op.matrix);
}

// Where group `g` lies, from its row's first group, in a block of `height` rows.
inline int staged_offset(int g, int height) { return (g - g % kChunkGroups) * height + g % kChunkGroups; }

// Calls `body` with the number and the normalised inputs of each of a row's groups in `wanted`.
template <class Body>
SOONER_INLINE void for_each_group(const Linear& op, int row, Range wanted, Body body) {
  const float* input = op.in.row(row);
  const int width = op.in.width;
  const float norm_scale = op.norm ? inverse_rms(input, width, op.epsilon) : 1.0f;
  for (int g = wanted.begin; g < wanted.end; ++g) {
    Group group;
    for (int v = 0; v < kGroupVectors; ++v) {
      const int k = g * kGroup + v * kLanes;
      group[v] = load_some(input + k, width - k, 0.0f);
      if (op.norm) group[v] = group[v] * norm_scale * load_some(op.norm + k, width - k, 0.0f);
    }
    body(g, group);
  }
}

template <class F>
void stage_row(const Linear& op, int row, Range block, Range groups) {
  typename F::Inputs* staged = staged_block<F>(op, block) + (row - block.begin) * kChunkGroups;
  for_each_group(op, row, groups,
                 [&](int g, const Group& group) { staged[staged_offset(g, block.end - block.begin)].assign(group); });
}

template <class F>
void stage_inputs(const Linear& op, const RowBlocks& blocks, Worker& worker) {
  const int groups = group_count(*op.matrix);
  const Range mine = worker.part(op.rows * groups);
  for (int row = mine.begin / groups; row * groups < mine.end; ++row) {
    stage_row<F>(op, row, blocks[row / blocks.height],
                 {larger(mine.begin - row * groups, 0), smaller(mine.end - row * groups, groups)});
  }
}

// Memory would otherwise idle while the inputs are staged.
template <class F>
void fetch_start(const Matrix& matrix, int panel, int rows) {
  const auto* first = reinterpret_cast<const std::byte*>(panel_weights<F>(matrix, panel));
  for (int offset = 0; offset < (rows <= kFewRows ? kNearLead : kFarLead); offset += 64) {
    __builtin_prefetch(first + offset, 0, 2);
  }
}

template <class F, int Rows>
[[gnu::noinline]] void multiply_tile(PanelSums* saved, const typename F::Weights* weights,
                                     const typename F::Inputs* inputs, int groups, Prefetcher& shared) {
  Prefetcher prefetcher = shared;
  Floats sums[Rows][kPanelVectors];
  SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
    SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[row][v] = saved[row][v];
  }
  for (int g = 0; g < groups; ++g) F::accumulate(sums, weights[g], inputs + g, prefetcher);
  SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
    SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) saved[row][v] = sums[row][v];
  }
  shared = prefetcher;
}

inline void start_sums(const Matrix& matrix, int panel, PanelSums* sums, int rows) {
  const int width = outputs_per_panel(matrix);
  for (int v = 0; v < kPanelVectors; ++v) {
    const int is_up = v * kLanes / width;
    const int output = is_up * round_up(matrix.outputs, kGroup) + panel * width + v * kLanes % width;
    const Floats start = matrix.bias ? load(matrix.bias + output) : Floats{};
    for (int row = 0; row < rows; ++row) sums[row][v] = start;
  }
}

inline void store_sums(const Linear& op, int panel, const PanelSums* sums, Range block) {
  const int vectors = outputs_per_panel(*op.matrix) / kLanes;
  for (int row = block.begin; row < block.end; ++row, ++sums) {
    float* out = op.out.row(row) + panel * vectors * kLanes;
    for (int v = 0; v < vectors; ++v, out += kLanes) {
      Floats value = (*sums)[v];
      if (op.matrix->gated()) value = apply_gate(op.matrix->gate, value, (*sums)[v + kPanelVectors / 2]);
      store(out, op.accumulate ? load(out) + value : value);
    }
  }
}

template <class F>
void multiply_panel(const Linear& op, int panel, Range block) {
  const int rows = block.end - block.begin, groups = group_count(*op.matrix);
  const int tiles = divide_up(rows, F::kTileRows), short_height = rows / tiles, tall_tiles = rows % tiles;
  const int line_share = divide_up(64, tiles);
  const typename F::Weights* weights = panel_weights<F>(*op.matrix, panel);
  const typename F::Inputs* inputs = staged_block<F>(op, block);
  // A lone tile uses weights as they arrive; several need the whole chunk before the first one starts.
  const std::size_t lead = rows <= kFewRows ? kNearLead : kFarLead + (tiles > 1 ? kChunkGroups * sizeof *weights : 0);

  PanelSums sums[kBlockRows];
  start_sums(*op.matrix, panel, sums, rows);
  for (int g = 0; g < groups; g += kChunkGroups) {
    Prefetcher prefetcher{reinterpret_cast<const std::byte*>(weights + g) + lead, line_share};
    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int height = short_height + (tile < tall_tiles);
      with_constant<F::kTileRows>(height, [&](auto tile_rows) {
        multiply_tile<F, tile_rows>(sums + row, weights + g, inputs + g * rows + row * kChunkGroups,
                                    smaller(kChunkGroups, groups - g), prefetcher);
      });
      row += height;
    }
  }
  store_sums(op, panel, sums, block);
}

inline void linear(const Linear& op, Worker& worker) {
  with_format(op.matrix->format, [&]<class F>(F) {
    const RowBlocks blocks(op.rows);
    const int panels = panel_count(*op.matrix);
    fetch_start<F>(*op.matrix, worker.part(blocks.count * panels).begin % panels, op.rows);
    stage_inputs<F>(op, blocks, worker);
    worker.deal(blocks.count * panels);
    worker.barrier();
    for (int item; worker.claim(item);) multiply_panel<F>(op, item % panels, blocks[item / panels]);
    worker.barrier();
  });
}

}  // namespace sooner::SOONER_VARIANT
