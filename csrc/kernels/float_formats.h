// Floating-point weight formats. A format says how kGroup inputs of one panel (Weights) and of one row (Inputs)
// are laid out, and adds their products to a tile of sums, in the order of the inputs.
#pragma once

#include "functions.h"

namespace sooner::SOONER_VARIANT {

constexpr int kPanel = kPanelVectors * kLanes;  // columns
constexpr int kGroupVectors = kGroup / kLanes;

using Group = Floats[kGroupVectors];

// Walks ahead of the weights in use. With several row tiles, each fetches a share, so that memory and arithmetic
// are both busy all the time.
struct Prefetcher {
  const std::byte* next;
  std::ptrdiff_t line_share;  // of 64 bytes

  template <int Bytes>
  SOONER_INLINE void advance() {
    constexpr int kLines = divide_up(Bytes, 64);
    SOONER_UNROLL for (int line = 0; line < kLines; ++line) {
      __builtin_prefetch(next, 0, 2);
      next += line_share;
    }
  }
};

struct FloatInputs {
  float values[kGroup];

  void assign(const Group& group) { std::memcpy(values, group, sizeof values); }
};

template <bool Fuses = true, int Rows>
SOONER_INLINE void add_products(Floats (&sums)[Rows][kPanelVectors], const Floats (&weights)[kPanelVectors],
                                const FloatInputs* inputs, int k) {
  SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
#if defined(__aarch64__)
    // In assembly, since compilers otherwise load so many inputs ahead that the sums leave the registers.
    Floats input;
    asm volatile("ldr %s0, %1" : "=w"(input) : "m"(inputs[row * kChunkGroups].values[k]));
    SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      asm volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sums[row][v]) : "w"(weights[v]), "w"(input));
    }
#else
    const Floats input = splat(inputs[row * kChunkGroups].values[k]);
    SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      sums[row][v] = Fuses ? multiply_add(input, weights[v], sums[row][v]) : input * weights[v] + sums[row][v];
    }
#endif
  }
}

// float32 and float16.
template <class Element>
struct PlainFormat {
  static constexpr int kTileRows = kAccumulators / kPanelVectors;
  using Inputs = FloatInputs;

  struct Weights {
    Element values[kGroup][kPanel];

    void assign(int column, const Group& group) {
      Element converted[kGroup];
      for (int v = 0; v < kGroupVectors; ++v) store(converted + v * kLanes, group[v]);
      for (int k = 0; k < kGroup; ++k) values[k][column] = converted[k];
    }
    void extract(int column, float* out) const {
      Element gathered[kGroup];
      for (int k = 0; k < kGroup; ++k) gathered[k] = values[k][column];
      for (int k = 0; k < kGroup; k += kLanes) store(out + k, load(gathered + k));
    }
  };

  template <int Rows>
  SOONER_INLINE static void accumulate(Floats (&sums)[Rows][kPanelVectors], const Weights& weights,
                                       const Inputs* inputs, Prefetcher& prefetcher) {
    constexpr int kPerLine = divide_up(64, sizeof weights.values[0]);
    _Pragma("GCC unroll 1") for (int line = 0; line < kGroup; line += kPerLine) {
      prefetcher.advance<kPerLine * sizeof weights.values[0]>();
      SOONER_UNROLL for (int k = line; k < line + kPerLine; ++k) {
        Floats columns[kPanelVectors];
        SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) columns[v] = load(weights.values[k] + v * kLanes);
        add_products(sums, columns, inputs, k);
      }
    }
  }
};

// Neighbouring inputs share a 32-bit lane: the dot instruction wants that, and without it a shift and a mask
// widen both.
template <bool Fuses>
struct Bfloat16Format {
  static constexpr int kTileRows = kAccumulators / kPanelVectors;

  struct Weights {
    std::uint32_t pairs[kGroup / 2][kPanel];

    void assign(int column, const Group& group) {
      Bfloat16 converted[kGroup];
      for (int v = 0; v < kGroupVectors; ++v) store(converted + v * kLanes, group[v]);
      for (int pair = 0; pair < kGroup / 2; ++pair) pairs[pair][column] = read<std::uint32_t>(converted + 2 * pair);
    }
    void extract(int column, float* out) const {
      for (int pair = 0; pair < kGroup / 2; ++pair) {
        write(out + 2 * pair, pairs[pair][column] << 16);
        write(out + 2 * pair + 1, pairs[pair][column] & 0xffff0000);
      }
    }
  };

  using Inputs = FloatInputs;

  template <int Rows>
  SOONER_INLINE static void accumulate(Floats (&sums)[Rows][kPanelVectors], const Weights& weights,
                                       const Inputs* inputs, Prefetcher& prefetcher) {
    _Pragma("GCC unroll 1") for (int pair = 0; pair < kGroup / 2; ++pair) {
      prefetcher.advance<sizeof weights.pairs[0]>();
      const std::uint32_t* packed = weights.pairs[pair];
      Floats columns[kPanelVectors];
      SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) columns[v] = Floats(read<Bits>(packed + v * kLanes) << 16);
      add_products<Fuses>(sums, columns, inputs, 2 * pair);
      asm("" : "+r"(packed));  // loading again is cheaper than the registers that would keep the pairs
      SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) columns[v] =
          Floats(read<Bits>(packed + v * kLanes) >> 16 << 16);
      add_products<Fuses>(sums, columns, inputs, 2 * pair + 1);
    }
  }
};

#if defined(__AVX512BF16__)
// The dot instruction takes the inputs rounded to bfloat16 too.
struct FastBfloat16Format : Bfloat16Format<true> {
  struct Inputs {
    std::uint32_t pairs[kGroup / 2];

    void assign(const Group& group) { write(pairs, _mm512_cvtne2ps_pbh(group[1], group[0])); }
  };

  template <int Rows>
  SOONER_INLINE static void accumulate(Floats (&sums)[Rows][kPanelVectors], const Weights& weights,
                                       const Inputs* inputs, Prefetcher& prefetcher) {
    _Pragma("GCC unroll 2") for (int pair = 0; pair < kGroup / 2; ++pair) {
      prefetcher.advance<sizeof weights.pairs[0]>();
      __m512bh columns[kPanelVectors];
      SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) columns[v] =
          read<__m512bh>(weights.pairs[pair] + v * kLanes);
      SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
        const auto input = __m512bh(Bits{} + inputs[row * kChunkGroups].pairs[pair]);
        SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[row][v] =
            _mm512_dpbf16_ps(sums[row][v], columns[v], input);
      }
    }
  }
};
#else
using FastBfloat16Format = Bfloat16Format<kHasFusedMultiplyAdd>;
#endif

}  // namespace sooner::SOONER_VARIANT
