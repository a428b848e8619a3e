// Products with weights that came quantised. Codes become bytes in registers, and meet inputs that are rounded
// to bytes with a scale for each group. backends/quantise.py holds the same rounding in PyTorch.
//
// Without VNNI, each half of a lane sums two products a step within 16 bits:
//   bits4   16 * 15 * 127 = 30480 over a group
//   bits5   16 * 16 * 127 = 32512 over a group, once the sum starts from the offset's share and may wrap on the way
//   bits6    8 * 32 * 127 = 32512 over half a group, likewise
//   small    8 * 43 *  95 = 32680 over half a group, likewise
//   bits8, table4   255 * 128 = 32640 over two steps, whose inputs of one sign add up to at most 128
#pragma once

#include "block_scales.h"

namespace sooner::SOONER_VARIANT {

// Each 16 bytes of `table` are the same.
#if defined(__AVX512F__)
SOONER_INLINE Ints look_up(Ints table, Ints codes) { return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(codes))); }
#elif defined(__AVX2__)
SOONER_INLINE Ints look_up(Ints table, Ints codes) { return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(codes))); }
#elif defined(__aarch64__)
SOONER_INLINE Ints look_up(Ints table, Ints codes) { return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes))); }
#else
[[gnu::noinline]] inline Ints look_up(Ints table, Ints codes) {
  std::uint8_t levels[16], bytes[16];
  write(levels, table), write(bytes, codes);
  for (std::uint8_t& byte : bytes) byte = levels[byte];
  return read<Ints>(bytes);
}
#endif

// The most that the positive, or the negative, ones of inputs k, k + 1, k + 16 and k + 17 add up to, for even k.
SOONER_INLINE float largest_quartet(const Group& group) {
  Ints largest{};
  for (int v = 0; v < kGroupVectors / 2; ++v) {
    const Floats first = group[v], second = group[v + kGroupVectors / 2];
    const Floats sum = first + second, size = Floats(magnitude(first)) + Floats(magnitude(second));
    largest = larger(largest, magnitude(size + swapped<1>(size) + Floats(magnitude(sum + swapped<1>(sum)))));
  }
  return largest_lane(largest) / 2;
}

// Rounded, a quartet sums to at most 128, so its products fit 16 bits. That halves the widening, and costs next to
// nothing in the groups that matter, where one input towers over the rest.
struct QuartetInputs : ByteValues {
#if defined(__ARM_FEATURE_DOTPROD)
  std::int32_t share;  // what unsigned weights would add to the sum, so that it rounds as theirs does
#endif
  float scale;
  float correction;  // for the offset that makes the weights unsigned

  void assign(const Group& group) {
    const float step = largest_quartet(group) / 126, inverse = reciprocal_or_zero(step);
    Floats total{};
    for (int v = 0; v < kGroupVectors; ++v) {
      const Ints rounded = nearest_ints(group[v] * inverse);
      store_bytes(values + v * kLanes, rounded);
      total += to_floats(rounded);
    }
    scale = step;
    correction = sum_of(total) * -128.0f * step;
#if defined(__ARM_FEATURE_DOTPROD)
    share = nearest_ints(splat(sum_of(total) * 128.0f))[0];
#endif
  }
#if defined(__ARM_FEATURE_DOTPROD)
  SOONER_INLINE Ints start(int) const { return broadcast_word(&share); }
#else
  SOONER_INLINE Ints start(int) const { return Ints{}; }
#endif
  SOONER_INLINE Floats scaled(Ints dot, int) const {
    return multiply_add(to_floats(dot), splat(scale), splat(correction));
  }
  SOONER_INLINE float correction_of(int) const { return correction; }
};

template <Codes Kind>
struct CodeFormat {
  static constexpr int kBits = bits_of(Kind), kParts = parts_of(Kind);
  static constexpr bool kIsFull = Kind == Codes::bits8 || Kind == Codes::table4;
  static constexpr int kOffset = kIsFull ? 128 : is_small(Kind) ? kSmallLevel : 1 << (kBits - 1);
  static constexpr int kSignBit = kIsFull && ByteDot::kIsSigned ? 128 : 0;  // flipped in the codes or in their table
  static constexpr bool kIsPaired = kPairsLines && can_pair_lines(Kind);
  // Each height is a kernel to compile, so rare codes and portable vectors get fewer.
  static constexpr int kTileRows = kIsPaired                          ? kPairedTileRows
                                   : kLanes == 4 && !ByteDot::kIsWide ? 2
                                   : is_small(Kind)                   ? 4
                                   : kLanes == 16                     ? 8
                                   : kIsFull && !ByteDot::kIsWide     ? 4
                                                                      : 5;

  using Inputs = std::conditional_t<kIsFull, QuartetInputs, PowerInputs<kOffset, is_small(Kind) ? 95 : 127, kParts>>;

  struct Weights {
    std::uint32_t words[kBits][kPanel];

    SOONER_INLINE Bits word(int index, int v) const { return read<Bits>(words[index] + v * kLanes); }
    SOONER_INLINE Bits codes(int step, int v) const {
      // These two give what the fragments would, sooner.
      if constexpr (kBits == 4) return nibbles(word(step % 4, v), step / 4);
#if defined(__aarch64__)
      if (kBits == 6 && step >= kBits) {
        const auto third = [&](int index) { return uint8x16_t(word(3 * (step - kBits) + index, v)); };
        return Bits(vshrq_n_u8(vsriq_n_u8(vsriq_n_u8(third(2), third(1), 2), third(0), 4), 2));
      }
#endif
      Bits joined{};
      SOONER_UNROLL for (int index = 0; index < kBits; ++index) {
        const Fragment own = kFragments<kBits>.of[step][index];
        joined |= word(index, v) >> own.shift & own.mask;
      }
      return joined;
    }
    SOONER_INLINE Ints bytes(int step, int v, Ints table) const {
      return has_table(Kind) ? look_up(table, Ints(codes(step, v))) : Ints(codes(step, v));
    }
    void levels(const BlockLayout& layout, int column, float* out) const {
      const int offset = has_table(Kind) || !layout.planes[kMinimums].exists() ? kOffset : 0;
      const Ints table = table_of(layout);
      std::uint8_t own[kGroup];
      SOONER_UNROLL for (int step = 0; step < kSteps; ++step) {
        const int place = word_place(kIsPaired, step % 2, column), line = step / 2 * 2 + place / kPanel;
        write(own + step * kDepth, bytes(kIsPaired ? line : step, place % kPanel / kLanes, table)[place % kLanes]);
      }
      for (int k = 0; k < kGroup; ++k) out[k] = float((own[k] ^ kSignBit) - offset);
    }
  };

  static Ints table_of(const BlockLayout& layout) {
    std::uint8_t bytes[sizeof(Ints)];
    for (unsigned first = 0; first < sizeof bytes; first += 16) std::memcpy(bytes + first, layout.table, 16);
    for (std::uint8_t& byte : bytes) byte = (byte + kOffset) ^ kSignBit;
    return read<Ints>(bytes);
  }

  SOONER_INLINE static void unpack(Ints (&columns)[kPanelVectors], const Weights* weights, int step, Ints table,
                                   Prefetcher& prefetcher) {
    if (step < kBits) prefetcher.advance<sizeof weights->words[0]>();
    if constexpr (8 % kBits) weights = reloaded(weights);
    SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) columns[v] = weights->bytes(step, v, table);
  }

  template <int Rows>
    requires kIsPaired
  SOONER_INLINE static void accumulate(Floats (&sums)[Rows][kPanelVectors], const Weights& weights, Ints table,
                                       const PanelFloats* scales, const Inputs* inputs, Prefetcher& prefetcher) {
    prefetcher.advance<sizeof weights>();
    const Weights* halves[] = {&weights, reloaded(&weights)};
    const auto columns = [&](int step, int v) SOONER_INLINE_LAMBDA { return halves[step / 4]->bytes(step, v, table); };
    SOONER_UNROLL for (int part = 0; part < kParts; ++part) {
      add_paired_part<kSteps / kParts>(sums, part, columns, scales[part], inputs);
    }
  }

  template <int Rows>
  SOONER_INLINE static void accumulate(Floats (&sums)[Rows][kPanelVectors], const Weights& weights, Ints table,
                                       const PanelFloats* scales, const Inputs* inputs, Prefetcher& prefetcher) {
    constexpr bool kWidensPairs = kIsFull && !ByteDot::kIsWide;
    SOONER_UNROLL for (int part = 0; part < kParts; ++part) {
      Ints dots[Rows][kPanelVectors];
      SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
        const Ints start = inputs[row * kChunkGroups].start(part);
        SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) dots[row][v] = start;
      }
      SOONER_UNROLL for (int index = 0; index < kSteps / kParts; index += 1 + kWidensPairs) {
        // Steps that share a word, or a quartet, follow each other.
        const int step = kIsFull || Kind == Codes::bits4 ? index / 2 + index % 2 * 4 : part * kSteps / kParts + index;
        Ints columns[kPanelVectors], partners[kPanelVectors];
        unpack(columns, &weights, step, table, prefetcher);
        if constexpr (kWidensPairs) unpack(partners, &weights, step + 4, table, prefetcher);
        SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
          const Ints input = inputs[row * kChunkGroups].word(step * kDepth);
          const Ints partner = kWidensPairs ? inputs[row * kChunkGroups].word(step * kDepth + kHalf) : input;
          SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            Ints& dot = dots[row][v];
            if constexpr (!kWidensPairs) dot = ByteDot::add(dot, columns[v], input);
            else dot += ByteDot::widen(ByteDot::add(ByteDot::add(Ints{}, columns[v], input), partners[v], partner));
            pin(dot);
          }
        }
      }
      SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
        SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          const Floats dot = inputs[row * kChunkGroups].scaled(dots[row][v], part);
          sums[row][v] = multiply_add(dot, scales[part][v], sums[row][v]);
        }
      }
    }
  }

  // Minimums and zeros only need the inputs' sums.
  template <int Rows>
  SOONER_INLINE static void add_shifts(Floats (&sums)[Rows][kPanelVectors], const PanelFloats* shifts,
                                       const Inputs* inputs) {
    SOONER_UNROLL for (int part = 0; part < kParts; ++part) {
      SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
        const Floats correction = splat(inputs[row * kChunkGroups].correction_of(part));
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
  static constexpr int kParts = 1, kOffset = 1, kTileRows = kLanes == 16 ? 8 : kHasFusedMultiplyAdd ? 5 : 2;
  using Inputs = FloatInputs;

  struct Weights {
    std::int8_t codes[kGroup][kPanel];

    // The fields fit into a float16's, whose bias is greater by 8.
    SOONER_INLINE Floats shrunk(int k, int v) const {
#if defined(__AVX512F__)
      const Halves wide = Halves(_mm256_cvtepi8_epi16(read<__m128i>(codes[k] + v * kLanes)));
#elif defined(__AVX2__)
      const Halves wide = Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<long long>(codes[k] + v * kLanes))));
#elif defined(__aarch64__)
      const auto four = int8x8_t(vdup_n_u32(read<std::uint32_t>(codes[k] + v * kLanes)));
      const Halves wide = Halves(vget_low_s16(vmovl_s8(four)));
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
[[gnu::noinline]] void extract(const Chunk& chunk, int column, float* out) {
  const int v = column / kLanes, lane = column % kLanes;
  constexpr int kShift = 6 - F::kParts;
  PanelFloats scales[2 * kChunkGroups], minimums[2 * kChunkGroups];
  multiply_out<kShift>(chunk, kScales, scales);
  if (chunk.has(kMinimums)) multiply_out<kShift>(chunk, kMinimums, minimums);
  for (int g = 0; g < chunk.groups; ++g) {
    chunk.codes<typename F::Weights>()[g].levels(chunk.layout, column, out + g * kGroup);
  }
  for (int part = 0; part < chunk.groups * F::kParts; ++part) {
    const float zero = chunk.has(kZeros) ? zeros_of(chunk, part << kShift, v)[lane] : 0.0f;
    const float scale = scales[part][v][lane], minimum = chunk.has(kMinimums) ? minimums[part][v][lane] : 0.0f;
    for (int k = part << kShift; k < (part + 1) << kShift; k += kLanes) {
      store(out + k, (load(out + k) - zero) * scale - minimum);
    }
  }
}

}  // namespace sooner::SOONER_VARIANT
