// Drawing a token as argmax(logit + temperature * Gumbel noise), without sorting the vocabulary.
#pragma once

#include "functions.h"

namespace sooner::SOONER_VARIANT {

// 32-bit draws bound the noise to [-2.9, 22.9], so a token this many temperatures behind the best cannot win.
constexpr float kNoiseSpan = 26.0f;

// MurmurHash3's finaliser.
SOONER_INLINE Bits scramble(Bits x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// sampling/noise.py holds the same generator in PyTorch.
SOONER_INLINE Bits noise_bits(std::uint64_t key, int first_token) {
  const Bits tokens = Bits(lane_indices() + first_token);
  return scramble(scramble(tokens * 0x9e3779b9u + std::uint32_t(key)) ^ std::uint32_t(key >> 32));
}

// -ln(-ln(1 - u)). Large noise comes from small u, where floats are dense, so rare tokens keep their chances.
SOONER_INLINE Floats gumbel(Bits bits) {
  const Floats whole =
      multiply_add(to_floats(Ints(bits >> 16)), splat(65536.0f), to_floats(Ints(bits & 0xffff)) + 0.5f);
  const Floats uniform = smaller(whole * 0x1p-32f, splat(1.0f - 0x1p-24f));
  return -log(uniform < 0.25f ? log_ratio(uniform / (2.0f - uniform)) : -log(1.0f - uniform));
}

inline void noise(std::uint64_t key, int count, std::uint32_t* bits, float* gumbels) {
  for (int first = 0; first < count; first += kLanes) {
    const Bits drawn = noise_bits(key, first);
    const Floats values = gumbel(drawn);
    for (int lane = 0; lane < smaller(kLanes, count - first); ++lane) {
      bits[first + lane] = drawn[lane];
      gumbels[first + lane] = values[lane];
    }
  }
}

struct Values {
  const float* data;
  int count;

  SOONER_INLINE Floats at(int index) const { return load_some(data + index, count - index, -kInfinity); }
};

// NaN if any value is.
inline float largest_value(Values values) {
  Floats largest = splat(-kInfinity);
  Ints is_nan{};
  for (int i = 0; i < values.count; i += kLanes) {
    const Floats value = values.at(i);
    largest = larger(largest, value);
    is_nan |= value != value;
  }
  return lanes_at_least(to_floats(-is_nan), splat(1.0f)) ? __builtin_nanf("") : largest_of(largest);
}

// Calls `visit(index)` in order for values at least `floor`, which it may raise meanwhile.
template <class Visit>
SOONER_INLINE void for_each_at_least(Values values, const float& floor, Visit visit) {
  for (int i = 0; i < values.count; i += kLanes) {
    for (unsigned lanes = lanes_at_least(values.at(i), splat(floor)); lanes; lanes &= lanes - 1) {
      const int index = i + __builtin_ctz(lanes);
      if (index < values.count && values.data[index] >= floor) visit(index);
    }
  }
}

inline int first_at_least(Values values, float floor) {
  for (int i = 0;; i += kLanes) {
    if (const unsigned lanes = lanes_at_least(values.at(i), splat(floor))) return i + __builtin_ctz(lanes);
  }
}

// The indices of the `wanted` largest values, largest first, ties by index. `wanted` is at most values.count.
inline void find_largest(Values values, int wanted, std::int32_t* indices) {
  int found = 0;
  float floor = -kInfinity;
  for_each_at_least(values, floor, [&](int index) {
    const float value = values.data[index];
    if (found == wanted && value == floor) return;
    int place = found < wanted ? found++ : wanted - 1;
    for (; place > 0 && values.data[indices[place - 1]] < value; --place) indices[place] = indices[place - 1];
    indices[place] = index;
    if (found == wanted) floor = values.data[indices[wanted - 1]];
  });
}

// The largest floor up to `top` such that the values at or above it weigh `wanted` or more. Bisection over the
// floats takes 32 vectorised passes, whatever the distribution.
template <class WeightsAt>
float floor_that_keeps(Values values, float top, float wanted, WeightsAt weights_at) {
  // Maps floats to integers of the same order, and back.
  const auto ordered = [](std::int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };
  const auto to_float = [&](std::int64_t rank) { return __builtin_bit_cast(float, ordered(std::int32_t(rank))); };
  std::int64_t low = ordered(__builtin_bit_cast(std::int32_t, -kInfinity));
  std::int64_t high = ordered(__builtin_bit_cast(std::int32_t, top));
  while (low < high) {
    const std::int64_t middle = low + (high - low + 1) / 2;
    const float floor = to_float(middle);
    Floats even{}, odd{};
    for (int i = 0; i < values.count; i += 2 * kLanes) {
      even += values.at(i) >= floor ? weights_at(i) : Floats{};
      if (i + kLanes < values.count) odd += values.at(i + kLanes) >= floor ? weights_at(i + kLanes) : Floats{};
    }
    if (sum_of(even + odd) >= wanted) low = middle;
    else high = middle - 1;
  }
  return to_float(low);
}

// The sum of exp(sharpness * (value - top)) over the values at or above `floor`.
inline float mass_of(Values values, float top, float sharpness, float floor) {
  floor = larger(floor, top - 40.0f / sharpness);  // the rest vanishes in the sum's rounding
  Floats mass{};
  for (int i = 0; i < values.count; i += kLanes) {
    const Floats value = values.at(i);
    if (lanes_at_least(value, splat(floor))) mass += value >= floor ? exp((value - top) * sharpness) : Floats{};
  }
  return sum_of(mass);
}

inline float top_k_floor(Values logits, float top, int k) {
  if (k > kMaxRanked) return floor_that_keeps(logits, top, float(k), [](int) { return splat(1.0f); });
  std::int32_t tokens[kMaxRanked];
  find_largest(logits, k, tokens);
  return logits.data[tokens[k - 1]];
}

inline float top_p_floor(const Draw& draw, float top, float floor) {
  const Values logits{draw.logits, draw.vocabulary};
  const float sharpness = 1.0f / draw.temperature, mass = mass_of(logits, top, sharpness, floor);
  // All tokens below this together weigh less than top-p drops, so they need not be searched.
  const float negligible = smaller((1.0f - draw.top_p) * mass / float(draw.vocabulary), 1.0f);
  floor = larger(floor, top + draw.temperature * __builtin_logf(negligible));
  float *kept = draw.scratch, *weights = draw.scratch + draw_scratch(draw.vocabulary) / 2;
  int count = 0;
  for_each_at_least(logits, floor, [&](int token) { kept[count++] = draw.logits[token]; });
  const Values candidates{kept, count};
  for (int i = 0; i < count; i += kLanes) store(weights + i, exp((candidates.at(i) - top) * sharpness));
  return larger(floor, floor_that_keeps(candidates, top, draw.top_p * mass, [&](int i) { return load(weights + i); }));
}

// The lowest logit that can be drawn: after top-k, top-p and min-p in that order, ties kept.
inline float lowest_drawable(const Draw& draw, float top) {
  float floor = -kInfinity;
  if (draw.top_k > 0 && draw.top_k < draw.vocabulary)
    floor = top_k_floor({draw.logits, draw.vocabulary}, top, draw.top_k);
  if (draw.top_p < 1.0f) floor = top_p_floor(draw, top, floor);
  if (draw.min_p > 0.0f) floor = larger(floor, top + draw.temperature * __builtin_logf(draw.min_p));
  return larger(floor, top - draw.temperature * kNoiseSpan);
}

// Logits plus noise, less `top`. Tokens that cannot be drawn get `handicap` in place of noise.
inline Values add_noise(const Draw& draw, float top, float handicap) {
  const Values logits{draw.logits, draw.vocabulary};
  const float floor = lowest_drawable(draw, top);
  for (int i = 0; i < logits.count; i += kLanes) {
    const Floats logit = logits.at(i);
    Floats offset = splat(handicap);
    if (lanes_at_least(logit, splat(floor))) offset = logit >= floor ? gumbel(noise_bits(draw.key, i)) : offset;
    store(draw.scratch + i, multiply_add(offset, splat(draw.temperature), logit - top));
  }
  return {draw.scratch, logits.count};
}

inline int draw(const Draw& draw) {
  const Values logits{draw.logits, draw.vocabulary};
  const float top = largest_value(logits);
  if (!__builtin_isfinite(top)) return -1;
  if (draw.temperature == 0.0f) return first_at_least(logits, top);
  const Values scores = add_noise(draw, top, -kInfinity);
  return first_at_least(scores, largest_value(scores));
}

inline bool rank(const Draw& draw, int count, float sharpness, std::int32_t* tokens, float* probs) {
  Values scores{draw.logits, draw.vocabulary};
  const float top = largest_value(scores);
  if (!__builtin_isfinite(top)) return false;
  // A token that the guesser's filters drop may pass the target's, so it stays in the running with the worst noise.
  if (draw.temperature != 0.0f) scores = add_noise(draw, top, -3.0f);
  find_largest(scores, count, tokens);
  const float best = scores.data[tokens[0]], mass = mass_of(scores, best, sharpness, -kInfinity);
  for (int i = 0; i < count; ++i) probs[i] = __builtin_expf((scores.data[tokens[i]] - best) * sharpness) / mass;
  return true;
}

}  // namespace sooner::SOONER_VARIANT
