#include "repack.h"

#include <algorithm>
#include <cstring>

#include "require.h"

namespace sooner {
namespace {

using Byte = std::uint8_t;
using Word = std::uint32_t;
// Half a group's codes, one in each byte.
using Words = Word __attribute__((vector_size(16)));

constexpr Word kOnes = 0x01010101;

template <class T>
T read(const Byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
Word read16(const Byte* from) { return read<std::uint16_t>(from); }

// The `bits` bits of each of 16 bytes that start at `shift`.
Words field(const Byte* from, int shift, int bits) { return read<Words>(from) >> shift & ((1u << bits) - 1) * kOnes; }

// Bit j of a short becomes the fifth of byte j.
Words fifth_bits(const Byte* from) {
  using Bytes = Byte __attribute__((vector_size(16)));
  const Word low = from[0] * kOnes, high = from[1] * kOnes;
  const Words chosen = Words{low, low, high, high} & Words{0x08040201, 0x80402010, 0x08040201, 0x80402010};
  return Words(Bytes(chosen) != 0) & 16 * kOnes;
}

// A GGUF type gives either half of a group of its block, and the bits of a plane's entry for an input of its block.
template <int Bits, int Groups, int Bytes>
struct Type {
  static constexpr int kBits = Bits, kGroups = Groups, kBytes = Bytes;
  // GGUF adds these minimums, where a layout subtracts them.
  static Word entry(const Byte* block, int plane, int) {
    return plane == kScales ? read16(block) : read16(block + 2) ^ 0x8000;
  }
};
struct Q8_0 : Type<8, 1, 34> {
  static Words codes(const Byte* block, int, int half) { return read<Words>(block + 2 + 16 * half) ^ 128 * kOnes; }
};
// The nibbles come last, after any fifth bits.
template <int Bits, int Bytes>
struct Nibbles : Type<Bits, 1, Bytes> {
  static Words codes(const Byte* block, int, int half) {
    const Words low = field(block + Bytes - 16, 4 * half, 4);
    return Bits == 5 ? low | fifth_bits(block + Bytes - 20 + 2 * half) : low;
  }
};
struct Mxfp4 : Nibbles<4, 17> {
  static Word entry(const Byte* block, int, int) { return block[0]; }
};
struct Q4_K : Type<4, 8, 144> {
  static Words codes(const Byte* block, int group, int half) {
    return field(block + 16 + group / 2 * 32 + 16 * half, group % 2 * 4, 4);
  }
  static Word entry(const Byte* block, int plane, int input) {
    if (plane == kScales || plane == kMinimums) return read16(block + 2 * (plane == kMinimums));
    const int group = input / kGroup, shift = 4 * (plane == kSubminimums);
    const Byte early = block[4 + shift + group % 4];
    return group < 4 ? early & 63 : (block[8 + group] >> shift & 15) | early >> 6 << 4;
  }
};
struct Q5_K : Type<5, 8, 176> {
  static Words codes(const Byte* block, int group, int half) {
    return Q4_K::codes(block + 32, group, half) | field(block + 16 + 16 * half, group, 1) << 4;
  }
  static Word entry(const Byte* block, int plane, int input) { return Q4_K::entry(block, plane, input); }
};
struct Q6_K : Type<6, 8, 210> {
  static Words codes(const Byte* block, int group, int half) {
    const Words low = field(block + group / 4 * 64 + group % 2 * 32 + 16 * half, group % 4 / 2 * 4, 4);
    return low | field(block + 128 + group / 4 * 32 + 16 * half, group % 4 * 2, 2) << 4;
  }
  static Word entry(const Byte* block, int plane, int input) {
    return plane == kScales ? read16(block + 208) : block[192 + input / 16];
  }
};
struct Iq4Xs : Type<4, 8, 136> {
  static Words codes(const Byte* block, int group, int half) { return field(block + 8 + 16 * group, 4 * half, 4); }
  static Word entry(const Byte* block, int plane, int input) {
    const int group = input / kGroup;
    if (plane == kScales) return read16(block);
    return ((read<Word>(block + 4) >> 4 * group & 15) | (read16(block + 2) >> 2 * group & 3) << 4) - 32;
  }
};

// One row of a source.
template <class T>
struct GgufRow {
  static constexpr int kBits = T::kBits, kGroups = T::kGroups;
  static constexpr bool kIsPlanar = false;
  const Byte* blocks;

  GgufRow(const BlockLayout&, const BlockRows& part, int row) : blocks(part.codes.data + row * part.codes.row_bytes) {}
  static std::size_t groups(const BlockRows& part) { return part.codes.row_bytes / T::kBytes * T::kGroups; }
  Words codes(std::size_t block, int group, int half) const {
    return T::codes(blocks + block * T::kBytes, group, half);
  }
  Word entry(int plane, std::size_t block, int input) const {
    return T::entry(blocks + block * T::kBytes, plane, input);
  }
};

template <int Bits>
struct PlanarRow {
  static constexpr int kBits = Bits, kGroups = 1;
  static constexpr bool kIsPlanar = true;
  const BlockLayout& layout;
  const BlockRows& part;
  int row;

  static std::size_t groups(const BlockRows& part) { return part.codes.row_bytes / kGroup; }
  Words codes(std::size_t group, int, int half) const {
    return field(part.codes.data + row * part.codes.row_bytes + group * kGroup + 16 * half, 0, Bits);
  }
  Word entry(int plane, std::size_t group, int input) const {
    const int bytes = layout.planes[plane].entry_bytes();
    const PlaneRows& rows = part.planes[plane];
    const Byte* from = rows.data + row * rows.row_bytes + ((group * kGroup + input) >> rows.shift) * bytes;
    return bytes == 4 ? read<Word>(from) : bytes == 2 ? read16(from) : *from;
  }
};

template <class Body>
void with_row(Source source, int bits, Body body) {
  switch (source) {
    case Source::Q8_0: return body.template operator()<GgufRow<Q8_0>>();
    case Source::IQ4_NL:
    case Source::Q4_0: return body.template operator()<GgufRow<Nibbles<4, 18>>>();
    case Source::Q4_1: return body.template operator()<GgufRow<Nibbles<4, 20>>>();
    case Source::Q5_0: return body.template operator()<GgufRow<Nibbles<5, 22>>>();
    case Source::Q5_1: return body.template operator()<GgufRow<Nibbles<5, 24>>>();
    case Source::Q4_K: return body.template operator()<GgufRow<Q4_K>>();
    case Source::Q5_K: return body.template operator()<GgufRow<Q5_K>>();
    case Source::Q6_K: return body.template operator()<GgufRow<Q6_K>>();
    case Source::IQ4_XS: return body.template operator()<GgufRow<Iq4Xs>>();
    case Source::MXFP4: return body.template operator()<GgufRow<Mxfp4>>();
    case Source::planes: break;
  }
  switch (bits) {
    case 2: return body.template operator()<PlanarRow<2>>();
    case 3: return body.template operator()<PlanarRow<3>>();
    case 4: return body.template operator()<PlanarRow<4>>();
    case 5: return body.template operator()<PlanarRow<5>>();
    case 6: return body.template operator()<PlanarRow<6>>();
    default: return body.template operator()<PlanarRow<8>>();
  }
}

// The stored groups of a chunk, where they are one stored block. Its shifts and offsets are then constants.
struct WholeBlock {
  std::size_t block;

  template <class Body>
  [[gnu::always_inline]] void for_each(Body body) const {
    _Pragma("GCC unroll 8") for (int g = 0; g < kChunkGroups; ++g) body(g, block, g);
  }
};

template <int BlockGroups>
struct AnyGroups {
  std::span<const std::int64_t> groups;

  template <class Body>
  [[gnu::always_inline]] void for_each(Body body) const {
    int g = 0;
    for (const std::size_t group : groups) body(g++, group / BlockGroups, int(group % BlockGroups));
  }
};

template <class T, int Name, class Row, class Groups>
void copy_entries(const Row row, const Groups groups, int shift, std::byte* place, int width) {
  const auto copy = [&](std::size_t block, int input) {
    const T entry = T(row.entry(Name, block, input));
    std::memcpy(place, &entry, sizeof entry);
    place += width * sizeof entry;
  };
  groups.for_each([&](int g, std::size_t block, int group) {
    if ((g * kGroup & ((1 << shift) - 1)) == 0) copy(block, group * kGroup);
    if (shift == 4) copy(block, group * kGroup + 16);
  });
}

// One column of one chunk.
struct Target {
  std::byte* chunk;
  const ChunkShape& shape;
  int width, column;
  bool pairs_lines, is_signed;

  std::byte* place(int offset, int item_bytes) const { return chunk + offset * width + column * item_bytes; }
};

template <int Name = 0, class Row, class Groups>
void copy_planes(const Row row, const Groups groups, const BlockLayout& layout, const Target to) {
  const int bytes = layout.planes[Name].entry_bytes(), shift = layout.planes[Name].shift;
  std::byte* first = to.place(to.shape.planes[Name], bytes);
  constexpr bool kIsFloat = Name == kScales || Name == kMinimums;
  if (bytes == 1) copy_entries<Byte, Name>(row, groups, shift, first, to.width);
  if (kIsFloat && bytes == 2) copy_entries<std::uint16_t, Name>(row, groups, shift, first, to.width);
  if (kIsFloat && Row::kIsPlanar && bytes == 4) copy_entries<Word, Name>(row, groups, shift, first, to.width);
  if constexpr (Name + 1 < kPlanes) copy_planes<Name + 1>(row, groups, layout, to);
}

template <class Row, class Groups>
void copy_codes(const Row row, const Groups groups, const Target to) {
  std::byte* place = to.place(to.shape.codes, sizeof(Word) << to.pairs_lines);
  const std::size_t line = to.width * sizeof(Word), to_odd = to.pairs_lines ? sizeof(Word) : line;
  groups.for_each([&](int, std::size_t block, int group) {
    const Words halves[] = {row.codes(block, group, 0), row.codes(block, group, 1)};
    const Words nibbles = halves[0] | halves[1] << 4;
    _Pragma("GCC unroll 8") for (int index = 0; index < Row::kBits; ++index) {
      Word word = 0;
      _Pragma("GCC unroll 8") for (int step = 0; step < kSteps; ++step) {
        const auto [shift, mask] = kFragments<Row::kBits>.of[step][index];
        word |= (halves[step / 4][step % 4] & mask) << shift;
      }
      if constexpr (Row::kBits == 4) word = nibbles[index];  // the same, sooner
      if constexpr (Row::kBits == 8) word ^= to.is_signed * 128 * kOnes;
      std::memcpy(place + index / 2 * 2 * line + index % 2 * to_odd, &word, sizeof word);
    }
    place += Row::kBits * line;
  });
}

// FP8 is multiplied as floats, an input at a time, and so lies as [input][column].
template <class Row, class Groups>
void copy_bytes(const Row row, const Groups groups, std::byte* place, int width) {
  groups.for_each([&](int, std::size_t block, int group) {
    for (int step = 0; step < kSteps; ++step) {
      const Word word = row.codes(block, group, step / 4)[step % 4];
      for (int shift = 0; shift < 32; shift += 8, place += width) *place = std::byte(word >> shift);
    }
  });
}

template <class Row>
void copy_column(const Row row, std::span<const std::int64_t> groups, bool is_block, const BlockLayout& layout,
                 const Target to) {
  const AnyGroups<Row::kGroups> any{groups};
  if (Row::kGroups > 1 && is_block) copy_planes(row, WholeBlock{std::size_t(groups[0]) / kChunkGroups}, layout, to);
  else copy_planes(row, any, layout, to);
  if (Row::kBits == 8 && layout.codes == Codes::fp8) copy_bytes(row, any, to.place(to.shape.codes, 1), to.width);
  else copy_codes(row, any, to);
}

bool is_one_block(std::span<const std::int64_t> groups) {
  int matches = 0;
  for (const std::int64_t group : groups) matches += group == groups[0] / kChunkGroups * kChunkGroups + matches;
  return matches == kChunkGroups;
}

void fetch(const void* first, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += 64) __builtin_prefetch(static_cast<const Byte*>(first) + at, 0, 2);
}

template <class Row>
void repack_rows(const Matrix& matrix, PanelShape panel_shape, const BlockRows& part, Work& work) {
  const BlockLayout& layout = *matrix.layout;
  const int width = panel_shape.width;
  const bool pairs_lines = panel_shape.pairs_lines && can_pair_lines(layout.codes);
  const int groups = int(part.groups.size()), outputs = matrix.gated() ? width / 2 : width;
  const int first_panel = part.first_output / outputs, end_output = part.first_output + part.rows;
  const std::size_t panel_bytes = layout.column_bytes(groups) * width;
  std::byte* panels = matrix.panels + panel_bytes * divide_up(matrix.outputs, outputs) * part.expert;
  const std::size_t source_share = part.codes.row_bytes / divide_up(groups, kChunkGroups);
  work.each(divide_up(end_output, outputs) - first_panel, [=, &layout, &part](int item, int) {
    const int panel = first_panel + item;
    const int begin = std::max(panel * outputs, part.first_output), end = std::min((panel + 1) * outputs, end_output);
    const Byte* upcoming = part.codes.data + (end - part.first_output) * part.codes.row_bytes;
    std::byte* chunk = panels + panel * panel_bytes;
    for (int g = 0; g < groups; g += kChunkGroups) {
      const auto own = part.groups.subspan(g, std::min(kChunkGroups, groups - g));
      const ChunkShape shape = layout.chunk(int(own.size()));
      const bool is_block = is_one_block(own);
      for (int output = begin; output < end; ++output) {
        const int column = output - panel * outputs + (part.is_up ? outputs : 0);
        const Target to{chunk, shape, width, column, pairs_lines, panel_shape.is_signed};
        // A panel has more rows than the processor follows, so the next one's are fetched meanwhile, in order.
        fetch(upcoming, source_share), upcoming += source_share;
        fetch(to.place(shape.bytes, shape.bytes), shape.bytes);
        copy_column(Row{layout, part, output - part.first_output}, own, is_block, layout, to);
      }
      chunk += shape.bytes * width;
    }
  });
}

}  // namespace

void require_layout(const BlockLayout& layout) {
  const Plane* planes = layout.planes;
  for (int name = 0; name < kPlanes; ++name) {
    const bool is_whole = name != kScales && name != kMinimums;
    require(planes[name].shift >= 6 - parts_of(layout.codes) && planes[name].shift <= 8, "a plane has the wrong span");
    require(!planes[name].exists() || is_whole == (planes[name].type == Entry::int8), "a plane has the wrong type");
  }
  const bool has_minimums = planes[kMinimums].exists(), is_shifted = has_minimums || planes[kZeros].exists();
  require(planes[kScales].exists() && (has_minimums || !planes[kSubminimums].exists()), "a plane is missing");
  require(!is_shifted || (layout.codes != Codes::fp8 && layout.codes != Codes::bits6),
          "these codes take neither minimums nor zeros");
  for (const int level : layout.table) {
    require(!is_small(layout.codes) || std::abs(level) <= kSmallLevel, "the table is not small");
  }
}

void require_readable(const Matrix& matrix, const BlockRows& part) {
  require(matrix.format == Format::blocks, "the matrix does not take quantised rows");
  require(part.groups.size() == std::size_t(divide_up(matrix.inputs, kGroup)), "the rows have the wrong width");
  const auto [first, last] = std::ranges::minmax(part.groups);
  const int bits = bits_of(matrix.layout->codes);
  with_row(part.source, bits, [&]<class Row>() {
    require(Row::kBits == bits, "the rows are of another type");
    require(first >= 0 && std::size_t(last) < Row::groups(part), "the rows lack a group");
  });
  for (int name = 0; name < kPlanes && part.source == Source::planes; ++name) {
    const int bytes = matrix.layout->planes[name].entry_bytes(), shift = part.planes[name].shift;
    require(std::size_t((((last + 1) * kGroup - 1) >> shift) + 1) * bytes <= part.planes[name].row_bytes,
            "a plane is too short");
  }
}

void repack(const Matrix& matrix, PanelShape panel, const BlockRows& part, Work& work) {
  with_row(part.source, bits_of(matrix.layout->codes),
           [&]<class Row>() { repack_rows<Row>(matrix, panel, part, work); });
}

}  // namespace sooner
