// Keys, values and queries as bytes. backends/byte_cache.py holds the same rounding in PyTorch.
#pragma once

#include "byte_page.h"
#include "integer_formats.h"
#include "rotation.h"

namespace sooner::SOONER_VARIANT {

constexpr int kPageVectors = kPageTokens / kLanes;
// Keys meet signed queries, and values meet unsigned weights. Adding 128 to either gives the multiplier its pair.
constexpr int kKeyOffset = ByteDot::kIsSigned ? 0 : 128, kValueOffset = 128 - kKeyOffset;

// The largest power of two that divides a head's padded width.
constexpr int mixing_span(int width) { return width & -width; }

// Hadamard's transform of each span, which spreads a towering channel over all of them. It multiplies dot products
// by the span, and so does doing it twice. `from` has `count` floats, and may be `to`.
inline void mix_channels(float* to, const float* from, int count, int width) {
  for (int d = 0; d < width; d += kLanes) store(to + d, transform_lanes(load_some(from + d, count - d, 0.0f)));
  for (int distance = kLanes; distance < mixing_span(width); distance *= 2) {
    for (int d = 0; d < width; d += kLanes) {
      if (d & distance) continue;
      const Floats first = load(to + d), second = load(to + d + distance);
      store(to + d, first + second), store(to + d + distance, first - second);
    }
  }
}

// Of 16 numbers, k, k + 1, k + 8 and k + 9 meet in a 16-bit sum, for even k. Their sums, as magnitudes.
SOONER_INLINE Ints quartet_sums(const Floats (&x)[kPageVectors]) {
  Ints largest{};
  SOONER_UNROLL for (int v = 0; v < divide_up(kPageVectors, 2); ++v) {
    const Floats sum = x[v] + (kPageVectors == 1 ? swapped<kLanes / 2>(x[v]) : x[v + kPageVectors / 2]);
    const Ints sums = magnitude(sum + swapped<1>(sum));
    largest = v ? larger(largest, sums) : sums;
  }
  return largest;
}

// Each is the nearest integer, in the low byte of its lane.
SOONER_INLINE void store_rounded(void* to, Floats x, int offset = 0) {
  store_bytes(to, Ints(x + (kRoundingShift + float(offset))));
}

// Overwrites `room`, which has a float for each of the page's dimensions, with the bytes. Gives their scale.
inline float round_head(float* room, const float* head, int head_dim, int width, int offset) {
  mix_channels(room, head, head_dim, width);
  Ints largest{};
  for (int d = 0; d < width; d += kLanes) largest = larger(largest, magnitude(load(room + d)));
  const float scale = largest_lane(largest) / 127, inverse = reciprocal_or_zero(scale);
  for (int d = 0; d < width; d += kLanes) store_rounded(room + d / 4, load(room + d) * inverse, offset);
  return scale;
}

// Other threads may be writing the page's other slots.
inline void write_slot(BytePage page, int slot, const float* key, const float* value, int head_dim, float* room) {
  page.key_scales()[slot] = round_head(room, key, head_dim, page.width, kKeyOffset);
  for (int word = 0; word < page.width / 4; ++word) std::memcpy(page.key_word(word, slot), room + word, 4);
  page.value_scales()[slot] = round_head(room, value, head_dim, page.width, kValueOffset);
  for (int d = 0; d < page.width; ++d) page.value_word(slot / 4, d)[slot % 4] = reinterpret_cast<std::byte*>(room)[d];
}

struct ByteQuery {
  const std::int8_t* bytes;
  float scale;
  std::int32_t correction;  // for the keys' offset
};

// Rounded, a quartet's positive or negative ones sum to at most 128, so its products with a key fit 16 bits.
inline ByteQuery round_query(float* room, const float* query, int head_dim, int width) {
  mix_channels(room, query, head_dim, width);
  Ints largest{};
  for (int d = 0; d < width; d += kPageTokens) {
    for (const float sign : {1.0f, -1.0f}) {
      Floats parts[kPageVectors];
      for (int v = 0; v < kPageVectors; ++v) parts[v] = larger(load(room + d + v * kLanes) * sign, Floats{});
      largest = larger(largest, quartet_sums(parts));
    }
  }
  const float scale = largest_lane(largest) / 126, inverse = reciprocal_or_zero(scale);
  for (int d = 0; d < width; d += kLanes) store_rounded(room + d / 4, load(room + d) * inverse);
  const auto* bytes = reinterpret_cast<const std::int8_t*>(room);
  std::int32_t total = 0;
  for (int d = 0; d < width; ++d) total += bytes[d];
  return {bytes, scale / float(mixing_span(width)), total * -kKeyOffset};
}

}  // namespace sooner::SOONER_VARIANT
