// Products with weights that came quantised. Codes become unsigned bytes in registers, and meet inputs that are rounded
// to bytes with a scale for each group. backends/quantise.py holds the same rounding in PyTorch.
//
// Without VNNI, each half of a lane sums two products a step within 16 bits:
//   bits4   16 * 15 * 127 = 30480 over a group
//   bits5   16 * 16 * 127 = 32512 over a group, once the sum starts from the offset's share and may wrap on the way
//   bits6    8 * 32 * 127 = 32512 over half a group, likewise
//   small    8 * 43 *  95 = 32680 over half a group, likewise
//   bits8, table4   255 * 128 = 32640 over two steps, whose inputs of one sign add up to at most 128
#pragma once

#include <utility>

#include "block_scales.h"

namespace sooner::SOONER_VARIANT {

template <int Count, class Body>
SOONER_INLINE void for_each_constant(Body body) {
  [&]<int... Index>(std::integer_sequence<int, Index...>) __attribute__((always_inline)) {
    (body(std::integral_constant<int, Index>{}), ...);
  }(std::make_integer_sequence<int, Count>{});
}

// Each 16 bytes of `table` are the same.
SOONER_INLINE Ints look_up(Ints table, Ints codes) {
#if defined(__AVX512F__)
  return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
#elif defined(__AVX2__)
  return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(codes)));
#elif defined(__aarch64__)
  return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes)));
#else
  std::uint8_t levels[16], bytes[16];
  write(levels, table), write(bytes, codes);
  for (std::uint8_t& byte : bytes) byte = levels[byte];
  return read<Ints>(bytes);
#endif
}

// Inputs whose sums start from what the weights' offset would add to them, for each part of the group.
template <int Offset, int Limit, int Parts>
struct CentredInputs : ByteValues {
  float scale;
  std::uint32_t starts[Parts];
  float corrections[Parts];

  void assign(const Group& group) {
    constexpr int kVectors = kGroupVectors / Parts;
    const auto sum = [](Bits value) {
      const float total = fold(Floats(value), [](Floats a, Floats b) { return Floats(Bits(a) + Bits(b)); });
      return read<std::uint32_t>(&total);
    };
    scale = largest_magnitude(group) / Limit;
    const float inverse = reciprocal_or_zero(scale);
    for (int part = 0; part < Parts; ++part) {
      Bits total{};
      for (int v = part * kVectors; v < (part + 1) * kVectors; ++v) {
        const Ints rounded = nearest_ints(group[v] * inverse);
        store_bytes(values + v * kLanes, rounded);
        total += Bits(rounded);
      }
      if (!ByteDot::kIsWide) total = lane_indices() & 2 ? total << 16 : total;
      const std::uint32_t start = sum(total) * -Offset;
      starts[part] = ByteDot::kIsWide ? start : start + ((start & 0x8000) << 1);  // returns the low half's borrow
      const int whole = ByteDot::kIsWide ? int(start) : std::int16_t(start) + std::int16_t(starts[part] >> 16);
      corrections[part] = float(whole) * scale;
    }
  }
};

template <Codes Kind>
struct CodeFormat {
  static constexpr int kBits = bits_of(Kind), kParts = parts_of(Kind);
  static constexpr bool kIsFull = Kind == Codes::bits8 || Kind == Codes::table4;
  static constexpr bool kIsCentred = !kIsFull && Kind != Codes::bits4;
  static constexpr int kOffset = kIsFull ? 128 : is_small(Kind) ? kSmallLevel : 1 << (kBits - 1);
  // Few files have small tables, so they get fewer kernels.
  static constexpr int kTileRows = is_small(Kind) ? 4 : kLanes == 16 ? 8 : kIsFull ? 4 : 5;

  using Inputs = std::conditional_t<kIsCentred, CentredInputs<kOffset, is_small(Kind) ? 95 : 127, kParts>,
                                    std::conditional_t<kIsFull, Int8Format::Inputs, Int4Format::Inputs>>;

  struct Weights {
    std::uint32_t words[kBits][kPanel];

    template <int Step>
    SOONER_INLINE Ints bytes(int v, Ints table) const {
      Bits codes{};
      for_each_constant<kBits>([&](auto word) __attribute__((always_inline)) {
        constexpr Fragment kOwn = fragment(kBits, Step, word);
        if constexpr (kOwn.mask != 0) codes |= read<Bits>(words[word] + v * kLanes) >> kOwn.shift & kOwn.mask;
      });
      return has_table(Kind) ? look_up(table, Ints(codes)) : Ints(codes);
    }
    void levels(const BlockLayout& layout, int column, float* out) const {
      const int offset = has_table(Kind) || !layout.planes[kMinimums].exists() ? kOffset : 0;
      const Ints table = table_of(layout);
      for_each_constant<kSteps>([&](auto step) {
        const std::uint32_t four = bytes<step>(column / kLanes, table)[column % kLanes];
        for (int k = 0; k < kDepth; ++k) out[step * kDepth + k] = float(int(four >> 8 * k & 0xff) - offset);
      });
    }
  };

  static Ints table_of(const BlockLayout& layout) {
    std::uint8_t bytes[sizeof(Ints)];
    for (unsigned first = 0; first < sizeof bytes; first += 16) std::memcpy(bytes + first, layout.table, 16);
    for (std::uint8_t& byte : bytes) byte += kOffset;
    return read<Ints>(bytes);
  }

  template <int Step>
  SOONER_INLINE static void unpack(Ints (&columns)[kPanelVectors], const Weights* weights, Ints table,
                                   Prefetcher& prefetcher) {
    if constexpr (Step < kBits) prefetcher.advance<sizeof weights->words[0]>();
    // Loading again is cheaper than the registers that would keep the words.
    if constexpr (kIsCentred) asm volatile("" : "+r"(weights));
    SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) columns[v] = weights->template bytes<Step>(v, table);
  }

  template <int Rows>
  SOONER_INLINE static void add_dots(Ints (&dots)[Rows][kPanelVectors], auto part, const Weights& weights, Ints table,
                                     const Inputs* inputs, Prefetcher& prefetcher) {
    if constexpr (kIsFull && !ByteDot::kIsWide) {
      for_each_constant<kSteps / 2>([&](auto step) __attribute__((always_inline)) {
        Ints early[kPanelVectors], late[kPanelVectors];
        unpack<step>(early, &weights, table, prefetcher);
        unpack<step + kSteps / 2>(late, &weights, table, prefetcher);
        SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
          const Ints first = inputs[row * kChunkGroups].broadcast(step * kDepth);
          const Ints second = inputs[row * kChunkGroups].broadcast(step * kDepth + kHalf);
          SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            dots[row][v] += ByteDot::widen(ByteDot::add(ByteDot::add(Ints{}, early[v], first), late[v], second));
            pin(dots[row][v]);
          }
        }
      });
    } else {
      for_each_constant<kSteps / kParts>([&](auto index) __attribute__((always_inline)) {
        // Steps that share a word follow each other.
        constexpr int kStep = kParts == 1 && kBits == 4 ? index / 2 + index % 2 * 4 : part * kSteps / kParts + index;
        Ints columns[kPanelVectors];
        unpack<kStep>(columns, &weights, table, prefetcher);
        SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
          const Ints input = inputs[row * kChunkGroups].broadcast(kStep * kDepth);
          SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            dots[row][v] = ByteDot::add(dots[row][v], columns[v], input);
            pin(dots[row][v]);
          }
        }
      });
    }
  }

  template <int Rows>
  SOONER_INLINE static void accumulate(Floats (&sums)[Rows][kPanelVectors], const Weights& weights, Ints table,
                                       const PanelFloats* scales, const Inputs* inputs, Prefetcher& prefetcher) {
    [[maybe_unused]] Floats earlier[Rows][kPanelVectors];
    for_each_constant<kParts>([&](auto part) __attribute__((always_inline)) {
      Ints dots[Rows][kPanelVectors] = {};
      if constexpr (kIsCentred) {
        SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
          const Ints start = broadcast_word(inputs[row * kChunkGroups].starts + part);
          SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) dots[row][v] = start;
        }
      }
      add_dots(dots, part, weights, table, inputs, prefetcher);
      SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
        const Inputs& input = inputs[row * kChunkGroups];
        SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          const Floats dot = to_floats(kIsFull ? dots[row][v] : ByteDot::widen(dots[row][v])), scale = scales[part][v];
          Floats& sum = sums[row][v];
          if constexpr (!kIsCentred) {
            sum = multiply_add(multiply_add(dot, splat(input.scale), splat(input.correction)), scale, sum);
          } else if constexpr (part + 1 < kParts) {
            earlier[row][v] = dot * scale;
          } else {
            sum = multiply_add(part ? multiply_add(dot, scale, earlier[row][v]) : dot * scale, splat(input.scale), sum);
          }
        }
      }
    });
  }

  // Minimums and zeros only need the inputs' sums.
  template <int Rows>
  SOONER_INLINE static void add_shifts(Floats (&sums)[Rows][kPanelVectors], const PanelFloats* shifts,
                                       const Inputs* inputs) {
    SOONER_UNROLL for (int part = 0; part < kParts; ++part) {
      SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
        Floats correction;
        if constexpr (kIsCentred) correction = splat(inputs[row * kChunkGroups].corrections[part]);
        else correction = splat(inputs[row * kChunkGroups].correction);
        SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          sums[row][v] = multiply_add(shifts[part][v], correction, sums[row][v]);
        }
      }
    }
  }
};

// E4M3 is no small whole number, so it is multiplied as floats, with the bits that float32 weights would give.
template <>
struct CodeFormat<Codes::fp8> {
  static constexpr int kParts = 1, kOffset = 0, kTileRows = kLanes == 16 ? 8 : 5;
  using Inputs = FloatInputs;

  struct Weights {
    std::int8_t codes[kGroup][kPanel];

    // The fields fit into a float16's, whose bias is greater by 8.
    SOONER_INLINE Floats shrunk(int k, int v) const {
#if defined(__AVX512F__)
      const Halves wide = Halves(_mm256_cvtepi8_epi16(read<__m128i>(codes[k] + v * kLanes)));
#elif defined(__AVX2__)
      const Halves wide = Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<long long>(codes[k] + v * kLanes))));
#else
      const Halves wide = __builtin_convertvector(widen_bytes(codes[k] + v * kLanes), Halves);
#endif
      Float16 halves[kLanes];
      write(halves, wide << 7 & 0xbfff);
      return load(halves);
    }
    void levels(const BlockLayout&, int column, float* out) const {
      for (int k = 0; k < kGroup; ++k) out[k] = shrunk(k, column / kLanes)[column % kLanes] * 256;
    }
  };

  static Ints table_of(const BlockLayout&) { return Ints{}; }

  template <int Rows>
  SOONER_INLINE static void accumulate(Floats (&sums)[Rows][kPanelVectors], const Weights& weights, Ints,
                                       const PanelFloats* scales, const Inputs* inputs, Prefetcher& prefetcher) {
    constexpr int kPerLine = 64 / kPanel;
    PanelFloats factors, columns;
    SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) factors[v] = (*scales)[v] * 256;
    _Pragma("GCC unroll 1") for (int line = 0; line < kGroup; line += kPerLine) {
      prefetcher.advance<64>();
      SOONER_UNROLL for (int k = line; k < line + kPerLine; ++k) {
        SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) columns[v] = weights.shrunk(k, v) * factors[v];
        add_products(sums, columns, inputs, k);
      }
    }
  }
  static void add_shifts(auto&, const PanelFloats*, const Inputs*) {}
};

template <class F>
constexpr bool kHasCodes = requires { F::kParts; };

// One column of a chunk, with the roundings in the order of the definition.
template <class F>
void extract(const Chunk& chunk, int column, float* out) {
  const int v = column / kLanes, lane = column % kLanes, shift = 6 - F::kParts;
  PanelFloats scales[2 * kChunkGroups], minimums[2 * kChunkGroups];
  multiply_out(chunk, kScales, shift, scales);
  if (chunk.has(kMinimums)) multiply_out(chunk, kMinimums, shift, minimums);
  for (int g = 0; g < chunk.groups; ++g) {
    chunk.codes<typename F::Weights>()[g].levels(chunk.layout, column, out + g * kGroup);
  }
  for (int part = 0; part < chunk.groups * F::kParts; ++part) {
    const float zero = chunk.has(kZeros) ? zeros_of(chunk, part << shift, v)[lane] : 0.0f;
    const float scale = scales[part][v][lane], minimum = chunk.has(kMinimums) ? minimums[part][v][lane] : 0.0f;
    for (int k = part << shift; k < (part + 1) << shift; k += kLanes) {
      store(out + k, (load(out + k) - zero) * scale - minimum);
    }
  }
}

}  // namespace sooner::SOONER_VARIANT
