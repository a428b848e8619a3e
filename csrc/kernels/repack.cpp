#include "repack.h"

#include <algorithm>
#include <cstring>

#include "require.h"

namespace sooner {
namespace {

using Byte = std::uint8_t;
using Word = std::uint32_t;

constexpr Word kOnes = 0x01010101;

template <class T = Word>
Word read(const Byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
Word half(const Byte* from) { return read<std::uint16_t>(from); }

// Byte j holds codes j and j + 16.
Word nibbles(const Byte* from, int step) { return read(from + step % 4 * 4) >> step / 4 * 4 & 15 * kOnes; }
// Bit j is the fifth of code j.
Word fifth_bits(const Byte* from, int step) { return ((read(from) >> 4 * step & 15) * 0x00204081 & kOnes) << 4; }

// A GGUF type gives a step of a group of its block, and the bits of a plane's entry for an input of its block.
template <int Bits, int Groups, int Bytes>
struct Type {
  static constexpr int kBits = Bits, kGroups = Groups, kBytes = Bytes;
  // GGUF adds these minimums, where a layout subtracts them.
  static Word entry(const Byte* block, int plane, int) { return plane == kScales ? half(block) : half(block + 2) ^ 0x8000; }
};
struct Q8_0 : Type<8, 1, 34> {
  static Word step(const Byte* block, int, int step) { return read(block + 2 + 4 * step) ^ 128 * kOnes; }
};
struct Q4_0 : Type<4, 1, 18> {
  static Word step(const Byte* block, int, int step) { return nibbles(block + 2, step); }
};
struct Q4_1 : Type<4, 1, 20> {
  static Word step(const Byte* block, int, int step) { return nibbles(block + 4, step); }
};
struct Q5_0 : Type<5, 1, 22> {
  static Word step(const Byte* block, int, int step) { return nibbles(block + 6, step) | fifth_bits(block + 2, step); }
};
struct Q5_1 : Type<5, 1, 24> {
  static Word step(const Byte* block, int, int step) { return nibbles(block + 8, step) | fifth_bits(block + 4, step); }
};
struct Mxfp4 : Type<4, 1, 17> {
  static Word step(const Byte* block, int, int step) { return nibbles(block + 1, step); }
  static Word entry(const Byte* block, int, int) { return block[0]; }
};
struct Q4_K : Type<4, 8, 144> {
  static Word step(const Byte* block, int group, int step) {
    return read(block + 16 + group / 2 * 32 + 4 * step) >> group % 2 * 4 & 15 * kOnes;
  }
  static Word entry(const Byte* block, int plane, int input) {
    if (plane == kScales || plane == kMinimums) return half(block + 2 * (plane == kMinimums));
    const int group = input / kGroup, shift = 4 * (plane == kSubminimums);
    const Byte early = block[4 + shift + group % 4];
    return group < 4 ? early & 63 : (block[8 + group] >> shift & 15) | early >> 6 << 4;
  }
};
struct Q5_K : Type<5, 8, 176> {
  static Word step(const Byte* block, int group, int step) {
    return Q4_K::step(block + 32, group, step) | (read(block + 16 + 4 * step) >> group & kOnes) << 4;
  }
  static Word entry(const Byte* block, int plane, int input) { return Q4_K::entry(block, plane, input); }
};
struct Q6_K : Type<6, 8, 210> {
  static Word step(const Byte* block, int group, int step) {
    const Word low = read(block + group / 4 * 64 + group % 2 * 32 + 4 * step) >> group % 4 / 2 * 4 & 15 * kOnes;
    return low | (read(block + 128 + group / 4 * 32 + 4 * step) >> group % 4 * 2 & 3 * kOnes) << 4;
  }
  static Word entry(const Byte* block, int plane, int input) {
    return plane == kScales ? half(block + 208) : block[192 + input / 16];
  }
};
struct Iq4Xs : Type<4, 8, 136> {
  static Word step(const Byte* block, int group, int step) { return nibbles(block + 8 + 16 * group, step); }
  static Word entry(const Byte* block, int plane, int input) {
    const int group = input / kGroup;
    if (plane == kScales) return half(block);
    return ((read(block + 4) >> 4 * group & 15) | (half(block + 2) >> 2 * group & 3) << 4) - 32;
  }
};

// One row of a source.
template <class T>
struct GgufRow {
  static constexpr int kBits = T::kBits;
  const Byte* blocks;

  GgufRow(const BlockLayout&, const BlockRows& part, int row) : blocks(part.codes.data + row * part.codes.row_bytes) {}
  static std::size_t groups(const BlockRows& part) { return part.codes.row_bytes / T::kBytes * T::kGroups; }
  const Byte* block(std::size_t group) const { return blocks + group / T::kGroups * T::kBytes; }
  Word step(std::size_t group, int step) const { return T::step(block(group), group % T::kGroups, step); }
  Word entry(int plane, std::size_t group, int input) const {
    return T::entry(block(group), plane, group % T::kGroups * kGroup + input);
  }
};

template <int Bits>
struct PlanarRow {
  static constexpr int kBits = Bits;
  const BlockLayout& layout;
  const BlockRows& part;
  int row;

  static std::size_t groups(const BlockRows& part) { return part.codes.row_bytes / kGroup; }
  Word step(std::size_t group, int step) const {
    return read(part.codes.data + row * part.codes.row_bytes + group * kGroup + 4 * step);
  }
  Word entry(int plane, std::size_t group, int input) const {
    const int bytes = layout.planes[plane].entry_bytes();
    const PlaneRows& rows = part.planes[plane];
    const Byte* from = rows.data + row * rows.row_bytes + ((group * kGroup + input) >> rows.shift) * bytes;
    return bytes == 4 ? read(from) : bytes == 2 ? half(from) : *from;
  }
};

template <class Body>
void with_row(Source source, int bits, Body body) {
  switch (source) {
    case Source::Q8_0: return body.template operator()<GgufRow<Q8_0>>();
    case Source::IQ4_NL:
    case Source::Q4_0: return body.template operator()<GgufRow<Q4_0>>();
    case Source::Q4_1: return body.template operator()<GgufRow<Q4_1>>();
    case Source::Q5_0: return body.template operator()<GgufRow<Q5_0>>();
    case Source::Q5_1: return body.template operator()<GgufRow<Q5_1>>();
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

// One column of one chunk.
struct Target {
  std::byte* chunk;
  int width, column;
  std::span<const std::int64_t> groups;
};

template <class T, int Name, class Row>
void copy_entries(const Row& row, Plane plane, std::byte* first, const Target to) {
  std::byte* place = first + to.column * sizeof(T);
  for (unsigned input = 0; input < to.groups.size() * kGroup; input += 1 << plane.shift) {
    const T entry = T(row.entry(Name, to.groups[input / kGroup], input % kGroup));
    std::memcpy(place, &entry, sizeof entry);
    place += to.width * sizeof entry;
  }
}

template <int Name = 0, class Row>
void copy_planes(const Row& row, const BlockLayout& layout, const ChunkShape& shape, const Target to) {
  const Plane plane = layout.planes[Name];
  std::byte* first = to.chunk + shape.planes[Name] * to.width;
  if (plane.entry_bytes() == 1) copy_entries<Byte, Name>(row, plane, first, to);
  if constexpr (Name == kScales || Name == kMinimums) {
    if (plane.entry_bytes() == 2) copy_entries<std::uint16_t, Name>(row, plane, first, to);
    if (plane.entry_bytes() == 4) copy_entries<Word, Name>(row, plane, first, to);
  }
  if constexpr (Name + 1 < kPlanes) copy_planes<Name + 1>(row, layout, shape, to);
}

template <class Row>
void copy_codes(const Row row, std::byte* first, const Target to) {
  std::byte* place = first + to.column * sizeof(Word);
  for (const std::size_t group : to.groups) {
    Word steps[kSteps];
    _Pragma("GCC unroll 8") for (int step = 0; step < kSteps; ++step) steps[step] = row.step(group, step);
    _Pragma("GCC unroll 8") for (int index = 0; index < Row::kBits; ++index, place += to.width * sizeof(Word)) {
      Word word = 0;
      _Pragma("GCC unroll 8") for (int step = 0; step < kSteps; ++step) {
        const auto [shift, mask] = fragment(Row::kBits, step, index);
        word |= (steps[step] & mask) << shift;
      }
      std::memcpy(place, &word, sizeof word);
    }
  }
}

// FP8 is multiplied as floats, an input at a time, and so lies as [input][column].
template <class Row>
void copy_bytes(const Row row, std::byte* first, const Target to) {
  std::byte* place = first + to.column;
  for (const std::size_t group : to.groups) {
    for (int step = 0; step < kSteps; ++step) {
      const Word word = row.step(group, step);
      for (int shift = 0; shift < 32; shift += 8, place += to.width) *place = std::byte(word >> shift);
    }
  }
}

template <class Row>
void repack_rows(const Matrix& matrix, int width, const BlockRows& part, Worker& worker) {
  const BlockLayout& layout = *matrix.layout;
  const int groups = int(part.groups.size()), outputs = matrix.gated() ? width / 2 : width;
  const int first_panel = part.first_output / outputs, end_output = part.first_output + part.rows;
  const std::size_t panel_bytes = layout.column_bytes(groups) * width;
  std::byte* panels = matrix.panels + panel_bytes * divide_up(matrix.outputs, outputs) * part.expert;
  const Range mine = worker.part(divide_up(end_output, outputs) - first_panel);
  for (int panel = first_panel + mine.begin; panel < first_panel + mine.end; ++panel) {
    const int begin = std::max(panel * outputs, part.first_output), end = std::min((panel + 1) * outputs, end_output);
    std::byte* chunk = panels + panel * panel_bytes;
    for (int g = 0; g < groups; g += kChunkGroups) {
      const auto own = part.groups.subspan(g, std::min(kChunkGroups, groups - g));
      const ChunkShape shape = layout.chunk(int(own.size()));
      for (int output = begin; output < end; ++output) {
        const Row row{layout, part, output - part.first_output};
        const Target to{chunk, width, output - panel * outputs + (part.is_up ? outputs : 0), own};
        copy_planes(row, layout, shape, to);
        if (Row::kBits == 8 && layout.codes == Codes::fp8) copy_bytes(row, chunk + shape.codes * width, to);
        else copy_codes(row, chunk + shape.codes * width, to);
      }
      chunk += shape.bytes * width;
    }
  }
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

void repack(const Matrix& matrix, int panel_width, const BlockRows& part, Worker& worker) {
  with_row(part.source, bits_of(matrix.layout->codes),
           [&]<class Row>() { repack_rows<Row>(matrix, panel_width, part, worker); });
}

}  // namespace sooner
