// Weights and inputs as integers from -127 to 127, with a scale for each group. A group's integer sum is exact,
// so only the order of the groups matters.
#pragma once

#include "float_formats.h"

namespace sooner::SOONER_VARIANT {

// How one 32-bit lane multiplies and sums kDepth neighbouring inputs.
struct IntegerDot {
#if defined(__AVX512VNNI__)
  // The instruction wants one side unsigned: weights are stored plus 128, and each sum starts at the correction.
  static constexpr int kDepth = 4, kWeightOffset = 128;
  using Input = std::int8_t;
  SOONER_INLINE static Ints load(const void* weights) { return read<Ints>(weights); }
  SOONER_INLINE static Ints add(Ints sum, Ints weights, Ints inputs) {
    // Given the intrinsic, GCC 12 copies the accumulator to another register and back at each use.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
  }
#elif defined(__AVX512F__)
  static constexpr int kDepth = 2, kWeightOffset = 0;
  using Input = std::int16_t;
  SOONER_INLINE static Ints load(const void* weights) { return Ints(_mm512_cvtepi8_epi16(read<__m256i>(weights))); }
  SOONER_INLINE static Ints add(Ints sum, Ints weights, Ints inputs) {
    return sum + Ints(_mm512_madd_epi16(__m512i(weights), __m512i(inputs)));
  }
#elif defined(__AVX2__)
  static constexpr int kDepth = 2, kWeightOffset = 0;
  using Input = std::int16_t;
  SOONER_INLINE static Ints load(const void* weights) { return Ints(_mm256_cvtepi8_epi16(read<__m128i>(weights))); }
  SOONER_INLINE static Ints add(Ints sum, Ints weights, Ints inputs) {
    return sum + Ints(_mm256_madd_epi16(__m256i(weights), __m256i(inputs)));
  }
#else
  // Two products of at most 127 * 127 fit 16 bits, the widest multiplication that every processor vectorises well.
  static constexpr int kDepth = 2, kWeightOffset = 0;
  using Input = std::int16_t;
  using Bytes = std::int8_t __attribute__((vector_size(kLanes * 2)));
  using Shorts = std::int16_t __attribute__((vector_size(kLanes * 4)));
  SOONER_INLINE static Ints load(const void* weights) {
    return Ints(__builtin_convertvector(read<Bytes>(weights), Shorts));
  }
  SOONER_INLINE static Ints add(Ints sum, Ints weights, Ints inputs) {
    const Bits products = Bits(Shorts(weights) * Shorts(inputs));
    return sum + (Ints(Shorts(products) + Shorts(products << 16)) >> 16);
  }
#endif
};

// NaN if the group holds one, so that it reaches the logits.
SOONER_INLINE float largest_magnitude(const Group& group) {
  Ints largest{};
  for (const Floats& value : group) largest = larger(largest, Ints(value) & 0x7fffffff);
  return fold(Floats(largest), [](Floats a, Floats b) { return Floats(larger(Ints(a), Ints(b))); });
}

// Returns the sum of the integers.
template <class Integer>
SOONER_INLINE int quantise(const Group& group, float scale, int offset, Integer* out) {
  typedef Integer Narrow __attribute__((vector_size(kLanes * sizeof(Integer))));
  const float inverse = scale > 1e-30f ? 1.0f / scale : 0.0f;
  Bits total{};
  for (int v = 0; v < kGroupVectors; ++v) {
    const Bits rounded = Bits(nearest_ints(group[v] * inverse)) & 0xff;
    const Ints value = Ints(rounded << 24) >> 24;
    write(out + v * kLanes, __builtin_convertvector(value + offset, Narrow));
    total += Bits(value);
  }
  return int(sum_of(to_floats(Ints(total))));
}

struct Int8Format {
  static constexpr int kDepth = IntegerDot::kDepth;
  static constexpr int kTileRows = kLanes == 16 ? 8 : 4;

  struct Weights {
    std::uint8_t values[kGroup / kDepth][kPanel][kDepth];
    Bfloat16 scales[kPanel];

    void assign(int column, const Group& group) {
      // Rounding the scale up, before using it, costs a sliver of range and no accuracy.
      const float exact = largest_magnitude(group) / 127;
      const std::uint32_t rounded = (read<std::uint32_t>(&exact) + 0xffff) & 0xffff0000;
      scales[column].bits = exact == exact ? rounded >> 16 : 0x7fc0;
      std::uint8_t converted[kGroup];
      quantise(group, read<float>(&rounded), IntegerDot::kWeightOffset, converted);
      for (int k = 0; k < kGroup; k += kDepth) std::memcpy(values[k / kDepth][column], converted + k, kDepth);
    }
    void extract(int column, float* out) const {
      const std::uint32_t scale = std::uint32_t{scales[column].bits} << 16;
      for (int k = 0; k < kGroup; ++k) {
        out[k] = std::int8_t(values[k / kDepth][column][k % kDepth] - IntegerDot::kWeightOffset) * read<float>(&scale);
      }
    }
  };

  struct Inputs {
    IntegerDot::Input values[kGroup];
    float scale;
    std::int32_t correction;

    void assign(const Group& group) {
      scale = largest_magnitude(group) / 127;
      correction = -IntegerDot::kWeightOffset * quantise(group, scale, 0, values);
    }
  };

  template <int Rows>
  SOONER_INLINE static void accumulate(Floats (&sums)[Rows][kPanelVectors], const Weights& weights,
                                       const Inputs* inputs, Prefetcher& prefetcher) {
    Ints dots[Rows][kPanelVectors];
    SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
      const int start = IntegerDot::kWeightOffset ? inputs[row * kChunkGroups].correction : 0;
      SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) dots[row][v] = Ints{} + start;
    }
    constexpr int kStep = 4;  // inputs between prefetches: a cache line or two of weights
    _Pragma("GCC unroll 1") for (int first = 0; first < kGroup; first += kStep) {
      prefetcher.advance<kStep * kPanel>();
      SOONER_UNROLL for (int k = first; k < first + kStep; k += kDepth) {
        Ints columns[kPanelVectors];
        SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) columns[v] =
            IntegerDot::load(weights.values[unsigned(k) / kDepth][v * kLanes]);
        SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
          const Ints input = Ints{} + read<std::int32_t>(inputs[row * kChunkGroups].values + k);
          SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) dots[row][v] =
              IntegerDot::add(dots[row][v], columns[v], input);
        }
      }
    }
    prefetcher.advance<sizeof weights.scales>();
    SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const Floats scales = load(weights.scales + v * kLanes);
      SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
        sums[row][v] = multiply_add(to_floats(dots[row][v]), scales * inputs[row * kChunkGroups].scale, sums[row][v]);
      }
    }
  }
};

}  // namespace sooner::SOONER_VARIANT
