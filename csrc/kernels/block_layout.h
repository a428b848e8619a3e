// Where the codes and scales of weights that came quantised lie. backends/block_formats.py says what they mean.
//
// A panel is a run of chunks, of up to kChunkGroups groups each. A chunk holds its planes, as [entry][column], and then
// its codes, as [group][word][column].
#pragma once

#include "kernels.h"

namespace sooner {

enum class Codes { bits4, bits5, bits6, bits8, table4, small2, small3, small4, fp8 };
enum class Entry { none, int8, exponent, float16, bfloat16, float32 };
enum PlaneName { kScales, kSubscales, kMinimums, kSubminimums, kZeros, kPlanes };

constexpr int kSmallLevel = 43;  // the largest magnitude in a small table

constexpr int bits_of(Codes codes) {
  constexpr int kBits[] = {4, 5, 6, 8, 4, 2, 3, 4, 8};
  return kBits[int(codes)];
}
constexpr bool is_small(Codes codes) { return codes >= Codes::small2 && codes <= Codes::small4; }
constexpr bool has_table(Codes codes) { return codes == Codes::table4 || is_small(codes); }
// Whether each two neighbouring steps are cut from their words alike, as paired_dots.h needs.
constexpr bool can_pair_lines(Codes codes) { return bits_of(codes) % 4 == 0 && codes != Codes::fp8; }
// Into how many parts, each with its own scale, a group is cut.
constexpr int parts_of(Codes codes) { return codes == Codes::bits6 || is_small(codes) ? 2 : 1; }

struct Plane {
  Entry type;
  int shift;  // an entry spans 1 << shift inputs

  constexpr bool exists() const { return type != Entry::none; }
  constexpr int entry_bytes() const { return type == Entry::float32 ? 4 : type >= Entry::float16 ? 2 : exists(); }
  constexpr int entries(int groups) const { return ((groups * kGroup - 1) >> shift) + 1; }
};

// Offsets and sizes are for one column, and so are multiplied by the panel's width.
struct ChunkShape {
  int planes[kPlanes], codes, bytes;
};

struct BlockLayout {
  Codes codes;
  Plane planes[kPlanes];
  std::int8_t table[16];

  constexpr ChunkShape chunk(int groups) const {
    ChunkShape shape{};
    for (int plane = 0; plane < kPlanes; ++plane) {
      shape.planes[plane] = shape.codes;
      shape.codes += planes[plane].entries(groups) * planes[plane].entry_bytes();
    }
    shape.codes = round_up(shape.codes, 2);  // so that no vector of codes straddles cache lines
    shape.bytes = shape.codes + groups * bits_of(codes) * kGroup / 8;
    return shape;
  }
  constexpr std::size_t column_bytes(int groups) const {
    const int rest = groups % kChunkGroups;
    return std::size_t(groups / kChunkGroups) * chunk(kChunkGroups).bytes + (rest ? chunk(rest).bytes : 0);
  }
};

// A group is eight steps of four codes, one in each byte of a word, and is kept in as many words as a code has bits.
// The first steps lie in the low bits of a word each. The later ones follow one another through the spare bits.
constexpr int kSteps = 8;

// The bits of a step that lie in one word.
struct Fragment {
  int shift;           // to the right, from the word to the step
  std::uint32_t mask;  // in the step; 0 if there are none
};

constexpr Fragment fragment(int bits, int step, int word) {
  if (step < bits) return {0, step == word ? ((1u << bits) - 1) * 0x01010101 : 0};
  const int spare = 8 - bits, start = word * spare - (step - bits) * bits;  // of the word's spare bits, in the code
  const int first = start > 0 ? start : 0, end = start + spare < bits ? start + spare : bits;
  return first < end ? Fragment{bits - start, ((1u << end) - (1u << first)) * 0x01010101} : Fragment{0, 0};
}

template <int Bits>
struct Fragments {
  Fragment of[kSteps][Bits];

  constexpr Fragments() : of{} {
    for (int step = 0; step < kSteps; ++step) {
      for (int word = 0; word < Bits; ++word) of[step][word] = fragment(Bits, step, word);
    }
  }
};
template <int Bits>
constexpr Fragments<Bits> kFragments;

}  // namespace sooner
