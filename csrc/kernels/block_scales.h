// A chunk's planes, multiplied out into floats once for all the rows that will use them. So one kernel serves any planes.
#pragma once

#include "block_layout.h"
#include "integer_formats.h"

namespace sooner::SOONER_VARIANT {

using PanelFloats = Floats[kPanelVectors];

struct Exponent {
  std::uint8_t bits;
};

SOONER_INLINE Ints widen_bytes(const void* from) {
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepi8_epi32(read<__m128i>(from)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<long long>(from))));
#else
  return Ints((Bits{} + read<std::uint32_t>(from)) * Bits{1 << 24, 1 << 16, 1 << 8, 1}) >> 24;
#endif
}

SOONER_INLINE Floats load(const std::int8_t* from) { return to_floats(widen_bytes(from)); }
SOONER_INLINE Floats load(const Exponent* from) {
  const Ints exponent = widen_bytes(from) & 0xff;
  return Floats(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
}

template <class Body>
SOONER_INLINE void with_entry(Entry type, Body body) {
  if (type == Entry::float16) body(Float16{});
  else if (type == Entry::exponent) body(Exponent{});
  else if (type == Entry::bfloat16) body(Bfloat16{});
  else body(float{});
}

struct Chunk {
  const BlockLayout& layout;
  const std::byte* data;
  int groups;
  ChunkShape shape;

  Chunk(const BlockLayout& layout, const std::byte* data, int groups)
      : layout(layout), data(data), groups(groups), shape(layout.chunk(groups)) {}

  // Moves on to the next, of `remaining` groups or a whole chunk's.
  void advance(int remaining) {
    data += shape.bytes * kPanel;
    if (remaining > 0 && remaining < kChunkGroups) shape = layout.chunk(groups = remaining);
  }
  template <class T>
  const T* codes() const {
    return reinterpret_cast<const T*>(data + shape.codes * kPanel);
  }
  template <class T>
  const T* plane(PlaneName name) const {
    return reinterpret_cast<const T*>(data + shape.planes[name] * kPanel);
  }
  bool has(PlaneName name) const { return layout.planes[name].exists(); }
};

// Calls `body(part, v, product)` for each part of 1 << shift inputs, with scales or minimums times their sub-plane.
template <class Body>
SOONER_INLINE void for_each_product(const Chunk& chunk, PlaneName name, int shift, Body body) {
  const PlaneName fine_name = PlaneName(name + 1);
  const int count = chunk.groups * kGroup >> shift, run = 1 << (chunk.layout.planes[name].shift - shift);
  const int fine_shift = chunk.layout.planes[fine_name].shift - shift;
  const std::int8_t* fine = chunk.has(fine_name) ? chunk.plane<std::int8_t>(fine_name) : nullptr;
  with_entry(chunk.layout.planes[name].type, [&]<class T>(T) __attribute__((always_inline)) {
    const T* entries = chunk.plane<T>(name);
    PanelFloats coarse{};
    _Pragma("GCC unroll 1") for (int part = 0; part < count; ++part) {
      if ((part & (run - 1)) == 0) {
        SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v, entries += kLanes) coarse[v] = load(entries);
      }
      SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        body(part, v, fine ? coarse[v] * load(fine + (part >> fine_shift) * kPanel + v * kLanes) : coarse[v]);
      }
    }
  });
}

[[gnu::noinline]] inline void multiply_out(const Chunk& chunk, PlaneName name, int shift, PanelFloats* __restrict out) {
  for_each_product(chunk, name, shift, [&](int part, int v, Floats product) { out[part][v] = product; });
}

SOONER_INLINE Floats zeros_of(const Chunk& chunk, int input, int v) {
  return load(chunk.plane<std::int8_t>(kZeros) + (input >> chunk.layout.planes[kZeros].shift) * kPanel + v * kLanes);
}

// A weight is scale * (byte - offset) - shift * offset, where the byte is what the kernel multiplies.
struct ChunkScales {
  PanelFloats scales[2 * kChunkGroups], shifts[2 * kChunkGroups];
  bool has_shifts;

  [[gnu::noinline]] void assign(const Chunk& chunk, int parts, int offset) {
    const int shift = 6 - parts;
    const float inverse = 1.0f / float(larger(offset, 1));
    multiply_out(chunk, kScales, shift, scales);
    has_shifts = chunk.has(kMinimums) || chunk.has(kZeros);
    if (chunk.has(kMinimums)) {
      const float uncentred = has_table(chunk.layout.codes) ? 0.0f : -1.0f;
      for_each_product(chunk, kMinimums, shift, [&](int part, int v, Floats minimum) {
        shifts[part][v] = multiply_add(minimum, splat(inverse), scales[part][v] * uncentred);
      });
    }
    for (int part = 0; chunk.has(kZeros) && part < chunk.groups * parts; ++part) {
      for (int v = 0; v < kPanelVectors; ++v) {
        const Floats zero = zeros_of(chunk, part << shift, v) * inverse;
        shifts[part][v] = multiply_add(zero, scales[part][v], chunk.has(kMinimums) ? shifts[part][v] : Floats{});
      }
    }
  }
};

}  // namespace sooner::SOONER_VARIANT
