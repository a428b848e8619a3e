// A chunk's planes, multiplied out into floats once for all its rows. One kernel thus serves any planes.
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
#elif defined(__aarch64__)
  const Bits spread{0x00ffffff, 0x01ffffff, 0x02ffffff, 0x03ffffff};
  return Ints(vqtbl1q_u8(uint8x16_t(broadcast_word(from)), uint8x16_t(spread))) >> 24;
#else
  return Ints((Bits{} + read<std::uint32_t>(from)) * Bits{1 << 24, 1 << 16, 1 << 8, 1}) >> 24;
#endif
}

SOONER_INLINE Floats load(const std::int8_t* from) { return to_floats(widen_bytes(from)); }
SOONER_INLINE Floats load(const Exponent* from) {
  const Ints exponent = widen_bytes(from) & 0xff;
  return Floats(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
}

SOONER_INLINE Floats load_entries(Entry type, const std::byte* plane, int first) {
  if (type == Entry::float16) return load(reinterpret_cast<const Float16*>(plane) + first);
  if (type == Entry::exponent) return load(reinterpret_cast<const Exponent*>(plane) + first);
  if (type == Entry::bfloat16) return load(reinterpret_cast<const Bfloat16*>(plane) + first);
  return load(reinterpret_cast<const float*>(plane) + first);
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
    if (remaining > 0 && remaining < kChunkGroups) shorten(remaining);
  }
  [[gnu::noinline]] void shorten(int count) { shape = layout.chunk(groups = count); }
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

// Calls `body(part, v, product)` for each part of 1 << Shift inputs, with scales or minimums times their sub-plane.
template <int Shift, class Body>
SOONER_INLINE void for_each_product(const Chunk& chunk, PlaneName name, Body body) {
  constexpr int kCount = kChunkGroups * kGroup >> Shift;
  const PlaneName fine_name = PlaneName(name + 1);
  const Plane plane = chunk.layout.planes[name];
  const int coarse_shift = plane.shift - Shift, fine_shift = chunk.layout.planes[fine_name].shift - Shift;
  const std::int8_t* fine = chunk.has(fine_name) ? chunk.plane<std::int8_t>(fine_name) : nullptr;
  const bool is_usual = plane.type == Entry::float16 && (fine ? plane.shift == 8 && !fine_shift : !coarse_shift);
  if (is_usual && chunk.groups == kChunkGroups) {
    // GGUF's two usual arrangements, without the loop's overhead.
    const Float16* entries = chunk.plane<Float16>(name);
    _Pragma("GCC unroll 1") for (int v = 0; v < kPanelVectors; ++v, entries += kLanes) {
      if (const Floats coarse = load(entries); fine) {
        SOONER_UNROLL for (int part = 0; part < kCount; ++part) {
          body(part, v, coarse * load(fine + part * kPanel + v * kLanes));
        }
      } else {
        SOONER_UNROLL for (int part = 0; part < kCount; ++part) body(part, v, load(entries + part * kPanel));
      }
    }
    return;
  }
  const std::byte* entries = chunk.plane<std::byte>(name);
  _Pragma("GCC unroll 1") for (int part = 0, count = chunk.groups * kGroup >> Shift; part < count; ++part) {
    SOONER_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const Floats coarse = load_entries(plane.type, entries, (part >> coarse_shift) * kPanel + v * kLanes);
      body(part, v, fine ? coarse * load(fine + (part >> fine_shift) * kPanel + v * kLanes) : coarse);
    }
  }
}

template <int Shift>
[[gnu::noinline]] void multiply_out(const Chunk& chunk, PlaneName name, PanelFloats* out) {
  for_each_product<Shift>(chunk, name, [&](int part, int v, Floats product) { out[part][v] = product; });
}

SOONER_INLINE Floats zeros_of(const Chunk& chunk, int input, int v) {
  return load(chunk.plane<std::int8_t>(kZeros) + (input >> chunk.layout.planes[kZeros].shift) * kPanel + v * kLanes);
}

// A weight is scale * (byte - offset) - shift * offset, where the byte is what the kernel multiplies.
struct ChunkScales {
  PanelFloats scales[2 * kChunkGroups], shifts[2 * kChunkGroups];
  bool has_shifts;

  template <int Shift>
  SOONER_INLINE void assign(const Chunk& chunk, int offset) {
    multiply_out<Shift>(chunk, kScales, scales);
    has_shifts = chunk.has(kMinimums) || chunk.has(kZeros);
    if (has_shifts) assign_shifts<Shift>(chunk, 1.0f / float(offset));
  }

 private:
  template <int Shift>
  [[gnu::noinline]] void assign_shifts(const Chunk& chunk, float inverse) {
    const bool has_minimums = chunk.has(kMinimums);
    const float uncentred = has_table(chunk.layout.codes) ? 0.0f : -1.0f;
    if (has_minimums) {
      for_each_product<Shift>(chunk, kMinimums, [&](int part, int v, Floats minimum) {
        shifts[part][v] = multiply_add(minimum, splat(inverse), scales[part][v] * uncentred);
      });
    }
    for (int part = 0; chunk.has(kZeros) && part < chunk.groups * kGroup >> Shift; ++part) {
      for (int v = 0; v < kPanelVectors; ++v) {
        const Floats zero = zeros_of(chunk, part << Shift, v) * inverse;
        shifts[part][v] = multiply_add(zero, scales[part][v], has_minimums ? shifts[part][v] : Floats{});
      }
    }
  }
};

}  // namespace sooner::SOONER_VARIANT
