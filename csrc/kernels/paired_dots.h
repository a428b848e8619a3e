// Arm's i8mm multiplies eight inputs of two rows by those of two columns at once. Each two lines of a panel's words are
// then interleaved, so that a vector holds two columns: the first line has the panel's left half, and the second its
// right.
#pragma once

#include "byte_dot.h"

namespace sooner::SOONER_VARIANT {

#if defined(__ARM_FEATURE_MATMUL_INT8)
constexpr bool kPairsLines = true;
#else
constexpr bool kPairsLines = false;
#endif
constexpr int kPairedTileRows = 4;  // beside sums in floats, for which more would leave no room

// Where a column's word of a line lies, in words from the first line.
constexpr int word_place(bool is_paired, int line, int column) {
  return is_paired ? line / 2 * 2 * kPanel + 2 * column + line % 2 : line * kPanel + column;
}

// A tile's integer sums. An odd last row takes the dot instruction.
template <int Rows>
class PairedDots;

#if defined(__ARM_FEATURE_MATMUL_INT8)
template <int Rows>
class PairedDots {
 public:
  // `start(row)` has one number in all lanes.
  template <class Start>
  SOONER_INLINE explicit PairedDots(Start start) {
    SOONER_UNROLL for (int row = 0; row < Rows; row += 2) {
      const Ints both = row + 1 < Rows ? first_halves(start(row), start(row + 1)) : start(row) & Ints{-1, 0, -1, 0};
      SOONER_UNROLL for (Ints& sum : sums_[row / 2]) sum = both;
    }
  }

  // Two lines, whose vectors are `columns(line, v)`, times the eight bytes at `inputs(row)`.
  template <class ColumnsAt, class InputsAt>
  SOONER_INLINE void add(ColumnsAt columns, InputsAt inputs) {
    int8x16_t rows[kPairs];
    SOONER_UNROLL for (int row = 0; row < Rows; row += 2) {
      rows[row / 2] = vcombine_s8(vld1_s8(inputs(row)), vld1_s8(inputs(smaller(row + 1, Rows - 1))));
    }
    SOONER_UNROLL for (int v = 0; v < 2 * kPanelVectors; ++v) {
      const auto weights = int8x16_t(columns(v / kPanelVectors, v % kPanelVectors));
      SOONER_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        Ints& sum = sums_[pair][v];
        sum = 2 * pair + 1 < Rows ? vmmlaq_s32(sum, rows[pair], weights) : vdotq_s32(sum, rows[pair], weights);
        pin(sum);
      }
    }
  }

  // With a column in each lane.
  SOONER_INLINE Ints at(int row, int v) const {
    const Ints left = sums_[row / 2][2 * v], right = sums_[row / 2][2 * v + 1];
    if (row % 2) return Ints(vzip2q_s64(int64x2_t(left), int64x2_t(right)));
    return row + 1 < Rows ? first_halves(left, right) : Ints(vpaddq_s32(left, right));
  }

 private:
  static constexpr int kPairs = divide_up(Rows, 2);

  SOONER_INLINE static Ints first_halves(Ints a, Ints b) { return Ints(vzip1q_s64(int64x2_t(a), int64x2_t(b))); }

  Ints sums_[kPairs][2 * kPanelVectors];
};
#endif

// Adds one part of a group, which has `Steps` lines, with the roundings of a tile that is not paired.
template <int Steps, int Rows, class ColumnsAt, class Inputs>
SOONER_INLINE void add_paired_part(Floats (&sums)[Rows][kPanelVectors], int part, ColumnsAt columns,
                                   const Floats (&scales)[kPanelVectors], const Inputs* inputs) {
  PairedDots<Rows> dots([&](int row) SOONER_INLINE_LAMBDA { return inputs[row * kChunkGroups].start(part); });
  SOONER_UNROLL for (int step = part * Steps; step < (part + 1) * Steps; step += 2) {
    dots.add([&](int line, int v) SOONER_INLINE_LAMBDA { return columns(step + line, v); },
             [&](int row) SOONER_INLINE_LAMBDA { return inputs[row * kChunkGroups].values + step * kDepth; });
  }
  SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
    SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      sums[row][v] = multiply_add(inputs[row * kChunkGroups].scaled(dots.at(row, v), part), scales[v], sums[row][v]);
    }
  }
}

}  // namespace sooner::SOONER_VARIANT
