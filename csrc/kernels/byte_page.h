// One head's part of a page of a KV cache in int8.
#pragma once

#include <cstring>

#include "kernels.h"

namespace sooner {

// Four bytes that a product sums lie in one word: keys as [dimension / 4][slot][4], and values as
// [slot / 4][dimension][4]. Between the two lie a scale for each key and one for each value.
struct BytePage {
  std::byte* data;
  int width;

  std::byte* key_word(int word, int slot) const { return data + 4 * (word * kPageTokens + slot); }
  float* key_scales() const { return reinterpret_cast<float*>(data + kPageTokens * width); }
  float* value_scales() const { return key_scales() + kPageTokens; }
  std::byte* value_word(int word, int d) const { return data + kPageTokens * (width + 8) + 4 * (word * width + d); }

  // It rewrites whole words, so no other thread may be writing to this page.
  [[gnu::always_inline]] void copy_slot(int to, BytePage source, int from) const {
    const BytePage target = *this;  // which no store can change
    for (int word = 0; word < target.width / 4; ++word) {
      std::memmove(target.key_word(word, to), source.key_word(word, from), 4);
    }
    target.key_scales()[to] = source.key_scales()[from], target.value_scales()[to] = source.value_scales()[from];
    std::byte* into = target.value_word(to / 4, 0);
    const std::byte* out_of = source.value_word(from / 4, 0);
    for (int d = 0; d < target.width; ++d) {
      std::uint32_t kept, taken;
      std::memcpy(&kept, into + 4 * d, 4), std::memcpy(&taken, out_of + 4 * d, 4);
      kept = (kept & ~(0xffu << to % 4 * 8)) | (taken >> from % 4 * 8 & 0xff) << to % 4 * 8;
      std::memcpy(into + 4 * d, &kept, 4);
    }
  }
};

}  // namespace sooner
