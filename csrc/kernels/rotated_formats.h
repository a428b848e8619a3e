// int8 and int16: weights and inputs are both rotated, and rounded with one scale for each chunk. A chunk's integer sum
// is exact, so only the order of the chunks matters. backends/rotation.py holds the same rounding in PyTorch.
//
// Scales bound Euclidean norms, and so by Cauchy and Schwarz the sums of products:
//   int8    181 * 181 < 2^15 for the 16 of a group that meet in half a lane. Without VNNI they are added up there, from
//           the offset's share, and may wrap on the way. Each pair's sum must not: it is at most 255 * 128.
//   int16   46340 * 46340 < 2^31 for a chunk
#pragma once

#include "integer_formats.h"
#include "rotation.h"

namespace sooner::SOONER_VARIANT {

using PanelWords = std::uint32_t[kPanel];

// Adds up a group's values by halving, and leaves a sum in each lane for each value of its index's bits in Kept.
template <int Kept, int Distance = kGroup / 2>
SOONER_INLINE Floats halve(Group& group) {
  if constexpr (Distance >= kLanes) {
    SOONER_UNROLL for (int v = 0; v < Distance / kLanes; ++v) group[v] += group[v + Distance / kLanes];
  } else if constexpr (!(Distance & Kept)) {
    group[0] += swapped<Distance>(group[0]);
  }
  if constexpr (Distance == 1) return group[0];
  else return halve<Kept, Distance / 2>(group);
}

// In assembly, since GCC 12 otherwise copies each sum of a tile this large to another register and back.
SOONER_INLINE Ints add_byte_products(Ints sum, Ints weights, Ints inputs) {
#if defined(__AVX2__) && !defined(SOONER_VNNI)
  Ints products;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sum), "=v"(products) : "v"(weights), "v"(inputs));
  return sum;
#else
  return ByteDot::add(sum, weights, inputs);
#endif
}

SOONER_INLINE Ints add_short_products(Ints sum, Ints weights, Ints inputs) {
#if defined(SOONER_VNNI)
  asm(SOONER_VNNI("vpdpwssd") : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
#elif defined(__AVX2__)
  Ints products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=v"(products) : "v"(weights), "v"(inputs));
  return sum;
#elif defined(__aarch64__)
  const auto a = int16x8_t(weights), b = int16x8_t(inputs);
  return vaddq_s32(sum, vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
#else
  const auto low = [](Ints pair) { return Bits(Ints(Bits(pair) << 16) >> 16); };
  return Ints(Bits(sum) + low(weights) * low(inputs) + Bits(weights >> 16) * Bits(inputs >> 16));
#endif
}

// A panel's chunk is a line of scales, and then lines that hold a word of neighbouring weights for each column.
template <class Level>
struct RotatedFormat {
  static constexpr bool kIsBytes = sizeof(Level) == 1, kSumsInHalves = kIsBytes && !ByteDot::kIsWide;
  static constexpr bool kIsPaired = kIsBytes && kPairsLines;
  static constexpr int kOffset = kIsBytes && !ByteDot::kIsSigned ? 128 : 0, kGroupLines = kGroup * sizeof(Level) / 4;
  static constexpr int kChunkLines = 1 + kChunkGroups * kGroupLines;
  static constexpr int kTileRows = ByteDot::kIsWide ? (kLanes == 16 ? 12 : 6) : kLanes == 4 ? 2 : kLanes == 8 ? 5 : 8;

  static std::size_t panel_bytes(int groups) {
    return sizeof(PanelWords) * (std::size_t(groups) * kGroupLines + divide_up(groups, kChunkGroups));
  }

  // The limits leave room for rounding. Below the least step, squares would vanish.
  template <bool IsInput>
  SOONER_INLINE static float step_of(const Floats* vectors, int groups) {
    Ints largest{}, squares{};
    Group total = {};
    SOONER_UNROLL for (int g = 0; g < groups; ++g, vectors += kGroupVectors) {
      Group own;
      SOONER_UNROLL for (int v = 0; v < kGroupVectors; ++v) {
        largest = larger(largest, magnitude(vectors[v]));
        if (kIsBytes && IsInput) largest = larger(largest, magnitude(vectors[v] + swapped<1>(vectors[v])));
        own[v] = vectors[v] * vectors[v];
        total[v] += own[v];
      }
      if (kIsBytes) squares = larger(squares, magnitude(halve<2>(own)));
    }
    const float norm = __builtin_sqrtf(kIsBytes ? largest_lane(squares) : halve<0>(total)[0]);
    return larger(larger(norm / (kIsBytes ? 178.9f : 46330.0f), largest_lane(largest) / (kIsBytes ? 126.9f : 32766.0f)),
                  0x1p-60f);
  }

  SOONER_INLINE static void store_levels(Level* to, Ints levels) {
    if constexpr (kIsBytes) store_bytes(to, levels);
    else write(to, __builtin_convertvector(levels, Halves));
  }

  template <class Line>
  SOONER_INLINE static auto* word_at(Line* lines, int line, int column) {
    using Word = std::remove_extent_t<Line>;
    return reinterpret_cast<Word*>(lines + 1) + word_place(kIsPaired, line, column);
  }

  // It overwrites `vectors`.
  static void assign_column(PanelWords* lines, int column, Floats* vectors, int groups) {
    spread(vectors, groups);
    const float step = step_of<false>(vectors, groups), inverse = 1.0f / step;
    Level levels[kChunkGroups * kGroup];
    for (int v = 0; v < groups * kGroupVectors; ++v) {
      store_levels(levels + v * kLanes, Ints(Bits(nearest_ints(vectors[v] * inverse)) + kOffset));
    }
    write(lines[0] + column, step / float(rotated_inputs(groups)));
    for (int line = 0; line < groups * kGroupLines; ++line) {
      std::memcpy(word_at(lines, line, column), levels + line * 4 / sizeof(Level), 4);
    }
  }

  static void extract_column(const PanelWords* lines, int column, int groups, float* out) {
    Level levels[kChunkGroups * kGroup];
    for (int line = 0; line < groups * kGroupLines; ++line) {
      std::memcpy(levels + line * 4 / sizeof(Level), word_at(lines, line, column), 4);
    }
    for (int k = 0; k < groups * kGroup; ++k) out[k] = float(Level(levels[k] - kOffset));
    Floats vectors[kChunkGroups * kGroupVectors];
    for (int v = 0; v < groups * kGroupVectors; ++v) vectors[v] = load(out + v * kLanes);
    gather(vectors, groups);
    for (int v = 0; v < groups * kGroupVectors; ++v) store(out + v * kLanes, vectors[v] * read<float>(lines[0] + column));
  }

  struct Inputs {
    Level values[kGroup];
    std::uint32_t start;  // the offset's share: of each half of a lane, or else in the first group, of the chunk
    float scale;          // in the first group

    // It overwrites `vectors`.
    SOONER_INLINE static void assign_chunk(Inputs* chunk, Floats* vectors, int groups) {
      spread(vectors, groups);
      chunk->scale = step_of<true>(vectors, groups);
      const float inverse = 1.0f / chunk->scale;
      Bits total{};
      SOONER_UNROLL for (int g = 0; g < groups; ++g) {
        if (kSumsInHalves) total = Bits{};
        SOONER_UNROLL for (int v = 0; v < kGroupVectors; ++v) {
          const Ints rounded = nearest_ints(*vectors++ * inverse);
          store_levels(chunk[g].values + v * kLanes, rounded);
          total += Bits(rounded);
        }
        if (kSumsInHalves) chunk[g].start = share_of_halves(total, kOffset);
      }
      if (!kSumsInHalves) chunk->start = sum_of(total) * -kOffset;
    }
  };

  template <int Rows>
  SOONER_INLINE static void add_group(Ints (&dots)[Rows][kPanelVectors], const PanelWords* lines, const Inputs* inputs,
                                      Prefetcher& prefetcher) {
    SOONER_UNROLL for (int line = 0; line < kGroupLines; ++line) {
      prefetcher.advance<sizeof(PanelWords)>();
      Ints columns[kPanelVectors];
      SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) columns[v] = read<Ints>(lines[line] + v * kLanes);
      SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
        const Level* word = inputs[row * kChunkGroups].values + line * 4 / sizeof(Level);
        const Ints input = kIsBytes ? ByteDot::word(word) : broadcast_word(word);
        SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          dots[row][v] = (kIsBytes ? add_byte_products : add_short_products)(dots[row][v], columns[v], input);
          pin(dots[row][v]);
        }
      }
    }
  }

  template <int Rows>
  SOONER_INLINE static void start(Ints (&dots)[Rows][kPanelVectors], const Inputs* inputs) {
    SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
      SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        dots[row][v] = broadcast_word(&inputs[row * kChunkGroups].start);
      }
    }
  }

  template <int Rows, class DotAt>
  SOONER_INLINE static void add_scaled(Floats (*sums)[kPanelVectors], const PanelWords* lines, const Inputs* inputs,
                                       DotAt dot) {
    SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
      SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Floats scales = read<Floats>(lines[0] + v * kLanes) * inputs[row * kChunkGroups].scale;
        sums[row][v] = multiply_add(to_floats(dot(row, v)), scales, sums[row][v]);
      }
    }
  }

  template <int Rows>
    requires kIsPaired
  [[gnu::noinline]] static void multiply_chunk(Floats (*sums)[kPanelVectors], const PanelWords* lines,
                                               const Inputs* inputs, int groups, Prefetcher& shared) {
    Prefetcher prefetcher = shared;
    prefetcher.advance<sizeof(PanelWords)>();
    PairedDots<Rows> dots([](int) { return Ints{}; });
    for (int g = 0; g < groups; ++g) {
      SOONER_UNROLL for (int first = 0; first < kGroupLines; first += 2) {
        prefetcher.advance<2 * sizeof(PanelWords)>();
        const PanelWords* pair = lines + 1 + g * kGroupLines + first;
        dots.add([&](int line, int v) SOONER_INLINE_LAMBDA { return read<Ints>(pair[line] + v * kLanes); },
                 [&](int row) SOONER_INLINE_LAMBDA { return inputs[g + row * kChunkGroups].values + first * kDepth; });
      }
    }
    add_scaled<Rows>(sums, lines, inputs, [&](int row, int v) SOONER_INLINE_LAMBDA { return dots.at(row, v); });
    shared = prefetcher;
  }

  template <int Rows>
  [[gnu::noinline]] static void multiply_chunk(Floats (*sums)[kPanelVectors], const PanelWords* lines,
                                               const Inputs* inputs, int groups, Prefetcher& shared) {
    Prefetcher prefetcher = shared;
    prefetcher.advance<sizeof(PanelWords)>();
    Ints dots[Rows][kPanelVectors] = {};
    if constexpr (!kSumsInHalves) start(dots, inputs);
    for (int g = 0; g < groups; ++g) {
      if constexpr (kSumsInHalves) {
        Ints halves[Rows][kPanelVectors];
        start(halves, inputs + g);
        add_group(halves, lines + 1 + g * kGroupLines, inputs + g, prefetcher);
        SOONER_UNROLL for (int row = 0; row < Rows; ++row) {
          SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) dots[row][v] += ByteDot::widen(halves[row][v]);
        }
      } else {
        add_group(dots, lines + 1 + g * kGroupLines, inputs + g, prefetcher);
      }
    }
    add_scaled<Rows>(sums, lines, inputs, [&](int row, int v) SOONER_INLINE_LAMBDA { return dots[row][v]; });
    shared = prefetcher;
  }
};

template <class F>
constexpr bool kIsRotated = requires { F::kChunkLines; };

}  // namespace sooner::SOONER_VARIANT
