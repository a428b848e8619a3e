// One panel times a block of staged rows: chunk by chunk, and within a chunk in tiles of rows that fit the registers.
#pragma once

#include "matrix.h"

namespace sooner::SOONER_VARIANT {

// A few rows outrun memory, and then Zen 3's own prefetcher does best with little help, while Zen 5's wants more. More
// rows leave it too few loads to follow, so they fetch far ahead themselves.
constexpr int kFewRows = 3, kNearLead = kLanes == 16 ? 6144 : 1024, kFarLead = 8192;

using PanelSums = PanelFloats;

// Rows are dealt evenly into the fewest tiles.
template <int MostRows>
struct Tiles {
  int rows, count, short_height, tall_tiles, line_share;

  explicit Tiles(int rows)
      : rows(rows),
        count(divide_up(rows, MostRows)),
        short_height(rows / count),
        tall_tiles(rows % count),
        line_share(divide_up(64, count)) {}

  // A lone tile uses weights as they arrive; several need the whole chunk before the first one starts.
  std::size_t lead(std::size_t chunk_bytes) const {
    return rows <= kFewRows ? kNearLead : kFarLead + (count > 1 ? chunk_bytes : 0);
  }
  // Calls `body` with each tile's first row, and its height as a constant.
  template <class Body>
  SOONER_INLINE void for_each(Body body) const {
    for (int tile = 0, row = 0; tile < count; ++tile) {
      const int height = short_height + (tile < tall_tiles);
      with_constant<MostRows>(height, [&](auto constant) { body(row, constant); });
      row += height;
    }
  }
};

// `add` takes the sums and the prefetcher, which are then in registers.
template <int Rows, class Add>
SOONER_INLINE void with_tile(PanelSums* saved, Prefetcher& shared, Add add) {
  Prefetcher prefetcher = shared;
  Floats sums[Rows][kPanelVectors];
  SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
    SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[row][v] = saved[row][v];
  }
  add(sums, prefetcher);
  SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
    SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) saved[row][v] = sums[row][v];
  }
  shared = prefetcher;
}

template <class F, int Rows>
[[gnu::noinline]] void multiply_tile(PanelSums* saved, const typename F::Weights* weights,
                                     const typename F::Inputs* inputs, int groups, Prefetcher& shared) {
  with_tile<Rows>(saved, shared, [&](auto& sums, Prefetcher& prefetcher) SOONER_INLINE_LAMBDA {
    for (int g = 0; g < groups; ++g) F::accumulate(sums, weights[g], inputs + g, prefetcher);
  });
}

template <class F, int Rows>
[[gnu::noinline]] void multiply_codes(PanelSums* saved, const typename F::Weights* weights, Ints table,
                                      const ChunkScales& scales, const typename F::Inputs* inputs, int groups,
                                      Prefetcher& shared) {
  with_tile<Rows>(saved, shared, [&](auto& sums, Prefetcher& prefetcher) SOONER_INLINE_LAMBDA {
    for (int g = 0; g < groups; ++g) {
      F::accumulate(sums, weights[g], table, scales.scales + g * F::kParts, inputs + g, prefetcher);
    }
    if (!scales.has_shifts) return;
    for (int g = 0; g < groups; ++g) F::add_shifts(sums, scales.shifts + g * F::kParts, inputs + g);
  });
}

template <class F>
[[gnu::noinline]] void add_panel(const Matrix& matrix, int panel, const typename F::Inputs* inputs, int rows,
                                 PanelSums* sums) {
  const int groups = group_count(matrix);
  const Tiles<F::kTileRows> tiles(rows);
  if constexpr (kHasCodes<F>) {
    Chunk chunk = chunk_of(matrix, panel, 0);
    // Nothing is read while a chunk's planes are multiplied out, so even a few rows fetch a chunk ahead.
    const std::size_t bytes = chunk.shape.bytes * kPanel, lead = tiles.lead(bytes) + (rows <= kFewRows ? bytes : 0);
    const Ints table = F::table_of(chunk.layout);
    ChunkScales scales;
    for (int g = 0; g < groups; chunk.advance(groups - (g += kChunkGroups))) {
      const std::byte* codes = chunk.codes<std::byte>();
      for (const std::byte* line = chunk.data; line < codes; line += 64) __builtin_prefetch(line + lead, 0, 2);
      scales.assign<6 - F::kParts>(chunk, F::kOffset);
      Prefetcher prefetcher{codes + lead, tiles.line_share};
      tiles.for_each([&](int row, auto height) {
        multiply_codes<F, height>(sums + row, chunk.codes<typename F::Weights>(), table, scales,
                                  inputs + g * rows + row * kChunkGroups, chunk.groups, prefetcher);
      });
    }
  } else if constexpr (kIsRotated<F>) {
    const PanelWords* lines = chunk_lines<F>(matrix, panel, 0);
    const std::size_t lead = tiles.lead(F::kChunkLines * sizeof *lines);
    for (int g = 0; g < groups; g += kChunkGroups, lines += F::kChunkLines) {
      Prefetcher prefetcher{reinterpret_cast<const std::byte*>(lines) + lead, tiles.line_share};
      tiles.for_each([&](int row, auto height) {
        F::template multiply_chunk<height>(sums + row, lines, inputs + g * rows + row * kChunkGroups,
                                           smaller(kChunkGroups, groups - g), prefetcher);
      });
    }
  } else {
    const typename F::Weights* weights = panel_weights<F>(matrix, panel);
    const std::size_t lead = tiles.lead(kChunkGroups * sizeof *weights);
    for (int g = 0; g < groups; g += kChunkGroups) {
      Prefetcher prefetcher{reinterpret_cast<const std::byte*>(weights + g) + lead, tiles.line_share};
      tiles.for_each([&](int row, auto height) {
        multiply_tile<F, height>(sums + row, weights + g, inputs + g * rows + row * kChunkGroups,
                                 smaller(kChunkGroups, groups - g), prefetcher);
      });
    }
  }
}

}  // namespace sooner::SOONER_VARIANT
