// Weights as unsigned integers and inputs as signed bytes, with a scale for each group. A group's integer sum is
// exact, so only the order of the groups matters. backends/quantise.py holds the same rounding in PyTorch.
#pragma once

#include "paired_dots.h"

namespace sooner::SOONER_VARIANT {

constexpr int kHalf = kGroup / 2;

// Magnitudes are compared as integers, so that a NaN prevails and reaches the logits.
SOONER_INLINE Ints magnitude(Floats value) { return Ints(value) & 0x7fffffff; }
SOONER_INLINE float largest_lane(Ints magnitudes) {
  return fold(Floats(magnitudes), [](Floats a, Floats b) { return Floats(larger(Ints(a), Ints(b))); });
}

SOONER_INLINE float largest_magnitude(const Group& group) {
  Ints largest{};
  for (const Floats& value : group) largest = larger(largest, magnitude(value));
  return largest_lane(largest);
}

SOONER_INLINE std::uint32_t sum_of(Bits value) {
  const float total = fold(Floats(value), [](Floats a, Floats b) { return Floats(Bits(a) + Bits(b)); });
  return read<std::uint32_t>(&total);
}

// What an offset of the weights adds to the sum in each half of a lane, negated, from the sums of a group's inputs.
SOONER_INLINE std::uint32_t share_of_halves(Bits total, int offset) {
  const std::uint32_t low = sum_of(lane_indices() & 2 ? Bits{} : total), high = sum_of(total) - low;
  return (low * -offset & 0xffff) | high * -offset << 16;
}

SOONER_INLINE float reciprocal_or_zero(float scale) { return __builtin_fabsf(scale) > 1e-30f ? 1.0f / scale : 0.0f; }

SOONER_INLINE void store_bytes(void* to, Ints values) {
#if defined(__AVX512F__)
  write(to, _mm512_cvtepi32_epi8(__m512i(values)));  // GCC 12 would convert lane by lane.
#elif defined(__AVX2__)
  const __m256i packed = _mm256_shuffle_epi8(__m256i(values), _mm256_set1_epi32(0x0c080400));
  write(to, _mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(packed), _mm256_extracti128_si256(packed, 1))));
#elif defined(__aarch64__)
  write(to, Bits(vqtbl1q_u8(uint8x16_t(values), uint8x16_t(Bits{} + 0x0c080400)))[0]);
#else
  using Bytes = std::int8_t __attribute__((vector_size(kLanes)));
  write(to, __builtin_convertvector(values, Bytes));
#endif
}

// Rounding a weights' scale up, before using it, costs a sliver of range and no accuracy.
SOONER_INLINE Bfloat16 rounded_up(float scale) {
  return {std::uint16_t(scale == scale ? (read<std::uint32_t>(&scale) + 0xffff) >> 16 : 0x7fc0)};
}
SOONER_INLINE float to_float(Bfloat16 value) {
  const std::uint32_t bits = std::uint32_t{value.bits} << 16;
  return read<float>(&bits);
}

struct ByteValues {
  std::int8_t values[kGroup];

  SOONER_INLINE Ints word(int k) const { return ByteDot::word(values + k); }
};

// Inputs whose scale is a power of two, which costs half a bit and spares the multipliers: an integer sum that starts
// from the bits of `base` is a float that exceeds it by the scaled sum.
template <int Offset, int Limit, int Parts>
struct PowerInputs : ByteValues {
  // Whether the sums fit 16 bits only if they start from the offset's share.
  static constexpr bool kStartsInHalves = !ByteDot::kIsWide && Offset > 8;

  float base;                   // the number whose last bit is worth one step
  std::uint32_t starts[Parts];  // the offset's share of each part's sum: for each half of a lane, or added to `base`
  float corrections[Parts];     // the same, scaled

  void assign(const Group& group) {
    constexpr int kVectors = kGroupVectors / Parts;
    const float least = larger(largest_magnitude(group) / Limit, 0x1p-100f);
    const std::uint32_t power = (read<std::uint32_t>(&least) + 0x7fffff) & 0x7f800000;
    const float step = least == least ? read<float>(&power) : least, inverse = 1.0f / step;
    base = step * kRoundingShift;
    for (int part = 0; part < Parts; ++part) {
      Bits total{};
      for (int v = part * kVectors; v < (part + 1) * kVectors; ++v) {
        const Ints rounded = nearest_ints(group[v] * inverse);
        store_bytes(values + v * kLanes, rounded);
        total += Bits(rounded);
      }
      if constexpr (kStartsInHalves) {
        starts[part] = share_of_halves(total, Offset);
        corrections[part] = float(std::int16_t(starts[part]) + std::int16_t(starts[part] >> 16)) * step;
      } else {
        const std::uint32_t share = sum_of(total) * -Offset;
        starts[part] = read<std::uint32_t>(&base) + share;
        corrections[part] = float(std::int32_t(share)) * step;
      }
    }
  }
  SOONER_INLINE Ints start(int part) const {
    return ByteDot::kIsWide || kStartsInHalves ? broadcast_word(starts + part) : Ints{};
  }
  SOONER_INLINE Floats scaled(Ints dot, int part) const {
    if (ByteDot::kIsWide) return Floats(dot) - base;
    return Floats(Bits(ByteDot::widen(dot)) +
                  Bits(kStartsInHalves ? Ints(splat(base)) : broadcast_word(starts + part))) -
           base;
  }
  SOONER_INLINE float correction_of(int part) const { return corrections[part]; }
};

// Weights from -8 to 7. A half lane's 16 products of a group are at most 16 * 15 * 127, which fits 16 bits.
struct Int4Format {
  static constexpr int kOffset = 8;
  static constexpr int kTileRows = kPairsLines ? kPairedTileRows : kLanes == 16 ? 6 : 5;

  struct Weights {
    std::uint32_t words[kHalf / kDepth * kPanel];  // input k in the low four bits of a byte, k + 16 in the high ones
    Bfloat16 scales[kPanel];

    void assign(int column, const Group& group) {
      scales[column] = rounded_up(best_scale(group));
      const float inverse = reciprocal_or_zero(to_float(scales[column]));
      std::uint8_t bytes[kHalf];
      for (int v = 0; v < kGroupVectors / 2; ++v) {
        const Floats low = level(group[v] * inverse), high = level(group[v + kGroupVectors / 2] * inverse);
        store_bytes(bytes + v * kLanes, nearest_ints(low + high * 16.0f + 17.0f * kOffset));
      }
      for (int k = 0; k < kHalf; k += kDepth) {
        words[word_place(kPairsLines, k / kDepth, column)] = read<std::uint32_t>(bytes + k);
      }
    }
    void extract(int column, float* out) const {
      for (int k = 0; k < kGroup; ++k) {
        const std::uint32_t word = words[word_place(kPairsLines, k % kHalf / kDepth, column)];
        const int value = word >> (k % kDepth * 8 + k / kHalf * 4) & 15;
        out[k] = float(value - kOffset) * to_float(scales[column]);
      }
    }
    SOONER_INLINE Ints bytes(int line, int half, int v) const {
      return Ints(nibbles(read<Bits>(words + line * kPanel + v * kLanes), half));
    }
  };

  using Inputs = PowerInputs<kOffset, 127, 1>;

  SOONER_INLINE static Floats level(Floats scaled) {
    return larger(smaller(scaled, splat(7.0f)), splat(-8.0f)) + kRoundingShift - kRoundingShift;
  }

  // The weight of the largest magnitude lands near -8. Of a few such grids, the one that fits the group best is kept.
  static float best_scale(const Group& group) {
    const float largest = largest_magnitude(group);
    Floats highest = group[0];
    for (const Floats& value : group) highest = larger(highest, value);
    const float inverse = reciprocal_or_zero(largest_of(highest) == largest ? -largest : largest);
    if (inverse == 0.0f) return largest;
    float best = largest, best_fit = 0.0f;
    for (const float reach : {7.0f, 7.35f, 7.7f, 8.05f, 8.4f, 8.75f}) {
      Group units, levels, weighted;
      SOONER_UNROLL for (int v = 0; v < kGroupVectors; ++v) {
        units[v] = group[v] * inverse, levels[v] = level(units[v] * reach);
        weighted[v] = levels[v] * (Floats(magnitude(units[v])) + 0.25f);
      }
      const auto weigh = [&](const Group& terms) SOONER_INLINE_LAMBDA {
        return sum_over(0, kGroup, [&](Floats& sum, int k) SOONER_INLINE_LAMBDA {
          sum = multiply_add(weighted[k / kLanes], terms[k / kLanes], sum);
        });
      };
      const float total = weigh(units), scale = total / weigh(levels), fit = total * scale;
      best = fit > best_fit ? scale / inverse : best;
      best_fit = larger(best_fit, fit);
    }
    return best;
  }

  template <int Rows>
    requires kPairsLines
  SOONER_INLINE static void accumulate(Floats (&sums)[Rows][kPanelVectors], const Weights& weights,
                                       const Inputs* inputs, Prefetcher& prefetcher) {
    prefetcher.advance<sizeof weights>();
    Floats scales[kPanelVectors];
    SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) scales[v] = load(weights.scales + v * kLanes);
    const Weights* halves[] = {&weights, reloaded(&weights)};
    const auto columns = [&](int step, int v) SOONER_INLINE_LAMBDA {
      return halves[step / 4]->bytes(step % 4, step / 4, v);
    };
    add_paired_part<kGroup / kDepth>(sums, 0, columns, scales, inputs);
  }

  template <int Rows>
  SOONER_INLINE static void accumulate(Floats (&sums)[Rows][kPanelVectors], const Weights& weights,
                                       const Inputs* inputs, Prefetcher& prefetcher) {
    Ints dots[Rows][kPanelVectors];
    SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
      SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) dots[row][v] = inputs[row * kChunkGroups].start(0);
    }
    SOONER_UNROLL for (int k = 0; k < kHalf; k += kDepth) {
      prefetcher.advance<kPanel * kDepth>();
      SOONER_UNROLL for (int half = 0; half < 2; ++half) {
        Ints columns[kPanelVectors];
        SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) columns[v] = weights.bytes(k / kDepth, half, v);
        SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
          const Ints input = inputs[row * kChunkGroups].word(half * kHalf + k);
          SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            dots[row][v] = ByteDot::add(dots[row][v], columns[v], input);
            pin(dots[row][v]);
          }
        }
      }
    }
    prefetcher.advance<sizeof weights.scales>();
    Floats scales[kPanelVectors];
    SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) scales[v] = load(weights.scales + v * kLanes);
    SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
      SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums[row][v] = multiply_add(inputs[row * kChunkGroups].scaled(dots[row][v], 0), scales[v], sums[row][v]);
      }
    }
  }
};

}  // namespace sooner::SOONER_VARIANT
