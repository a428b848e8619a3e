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

// At least gumbel(bits), which is below -ln(u): that is bounded by u's binary exponent, with room for rounding.
SOONER_INLINE Floats gumbel_bound(Bits bits) {
  const Ints exponent = (Ints(to_floats(Ints(bits >> 2)) + 0.125f) >> 23) - (127 + 30);
  return multiply_add(to_floats(exponent), splat(-0.6932f), splat(0.01f));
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

// The value at which the weights, taken from the largest value down, reach a wanted sum.
struct Edge {
  float value;
  int ties, needed;  // how many have that value, and how many of them the sum takes
};

// Bisection over the values from `floor` to `top`. Every few passes, those still in doubt are gathered in `scratch`,
// so that later passes are short.
template <class Weigh>
Edge find_edge(Values values, float floor, float top, float wanted, float* scratch, Weigh weigh) {
  constexpr int kPassesPerGather = 4;
  float *const kept = scratch, *const weights = scratch + draw_scratch(values.count) / 2;
  const auto gather = [&](float low, float high) {
    int count = 0;
    for (int i = 0; i < values.count; i += kLanes) {
      const Floats value = values.at(i);
      for (unsigned lanes = lanes_at_least(value, splat(low)) & lanes_at_least(splat(high), value); lanes;
           lanes &= lanes - 1) {
        kept[count++] = value[__builtin_ctz(lanes)];
      }
    }
    values = {kept, count};
  };
  const auto weigh_all = [&] {
    for (int i = 0; i < values.count; i += kLanes) store(weights + i, weigh(values.at(i)));
  };
  float low = larger(floor, -std::numeric_limits<float>::max()), high = top;
  float above = 0;  // the weight of the values that lie above `high` and are no longer searched
  weigh_all();
  while (low < high) {
    float beyond = above;
    for (int pass = 0; pass < kPassesPerGather && low < high; ++pass) {
      const float middle = larger(low / 2 + high / 2, __builtin_nextafterf(low, high));
      const float upper = sum_over(0, values.count, [&](Floats& sum, int i) SOONER_INLINE_LAMBDA {
        sum += values.at(i) >= middle ? load(weights + i) : Floats{};
      });
      if (const float weight = above + upper; weight >= wanted) low = middle;
      else high = __builtin_nextafterf(middle, low), beyond = weight;
    }
    above = beyond;
    gather(low, high);
    if (values.count == 0) return {low, 0, 0};
    weigh_all();
    low = high = kept[0];
    for (int i = 1; i < values.count; ++i) low = smaller(low, kept[i]), high = larger(high, kept[i]);
  }
  gather(low, low);
  const float needed = __builtin_ceilf((wanted - above) / weigh(splat(low))[0]);
  return {low, values.count, needed < float(values.count) ? larger(int(needed), 1) : values.count};
}

// The sum of exp(sharpness * (value - top)) over the values at or above `floor`.
inline float mass_of(Values values, float top, float sharpness, float floor) {
  floor = larger(floor, top - 40.0f / sharpness);  // the rest vanishes in the sum's rounding
  return sum_over(0, values.count, [&](Floats& mass, int i) SOONER_INLINE_LAMBDA {
    const Floats value = values.at(i);
    if (lanes_at_least(value, splat(floor))) mass += value >= floor ? exp((value - top) * sharpness) : Floats{};
  });
}

// The logit of a token that is `share` times as likely as the best.
inline float logit_of(float share, const Draw& draw, float top) {
  return share < std::numeric_limits<float>::min() ? -kInfinity : top + draw.temperature * log(splat(share))[0];
}

inline float top_k_floor(const Draw& draw, float top) {
  const Values logits{draw.logits, draw.vocabulary};
  if (draw.top_k > kMaxRanked) {
    return find_edge(logits, -kInfinity, top, float(draw.top_k), draw.scratch, [](Floats) { return splat(1.0f); })
        .value;
  }
  std::int32_t tokens[kMaxRanked];
  find_largest(logits, draw.top_k, tokens);
  return logits.data[tokens[draw.top_k - 1]];
}

// What the filters keep: the logits above `floor`, and those equal to it from token `first_tied` on.
struct Cut {
  float floor = -kInfinity;
  int first_tied = 0;

  void raise(float higher) {
    if (higher > floor) *this = {higher, 0};
  }
  SOONER_INLINE Ints keeps(Floats logits, int first_token) const {
    return (logits > floor) | ((logits == floor) & (lane_indices() + first_token >= first_tied));
  }
};

// Of tokens that tie at the edge, as few are kept as will do: those with the highest ids, as in transformers.
inline Cut top_p_cut(const Draw& draw, float top, float floor) {
  const Values logits{draw.logits, draw.vocabulary};
  const float sharpness = 1.0f / draw.temperature, mass = mass_of(logits, top, sharpness, floor);
  // All tokens below this together weigh less than top-p drops, so they need not be searched.
  const float negligible = smaller((1.0f - draw.top_p) * mass / float(draw.vocabulary), 1.0f);
  floor = larger(floor, logit_of(negligible, draw, top));
  const auto weigh = [&](Floats values) { return exp((values - top) * sharpness); };
  const Edge edge = find_edge(logits, floor, top, draw.top_p * mass, draw.scratch, weigh);
  Cut cut{edge.value, 0};
  if (edge.ties > edge.needed) {
    int skipped = 0;
    for_each_at_least(logits, cut.floor, [&](int token) {
      if (draw.logits[token] == cut.floor && skipped++ == edge.ties - edge.needed) cut.first_tied = token;
    });
  }
  return cut;
}

// Top-k, top-p and min-p, in that order.
inline Cut apply_filters(const Draw& draw, float top) {
  Cut cut;
  if (draw.top_k > 0 && draw.top_k < draw.vocabulary) cut.raise(top_k_floor(draw, top));
  if (draw.top_p < 1.0f) cut = top_p_cut(draw, top, cut.floor);
  if (draw.min_p > 0.0f) cut.raise(logit_of(draw.min_p, draw, top));
  return cut;
}

inline void filter(const Draw& draw, float* out) {
  const Values logits{draw.logits, draw.vocabulary};
  const float top = largest_value(logits);
  const bool can_filter = __builtin_isfinite(top) && draw.temperature != 0.0f;
  const Cut cut = can_filter ? apply_filters(draw, top) : Cut{};
  for (int i = 0; i < logits.count; i += kLanes) {
    const Floats logit = logits.at(i);
    store(draw.scratch + i, can_filter ? cut.keeps(logit, i) ? logit : splat(-kInfinity) : logit);
  }
  std::memcpy(out, draw.scratch, logits.count * sizeof(float));
}

inline Cut drawable(const Draw& draw, float top) {
  Cut cut = apply_filters(draw, top);
  cut.raise(top - draw.temperature * kNoiseSpan);
  return cut;
}

// Logits plus noise, less `top`. Tokens that cannot be drawn get `handicap` in place of noise.
inline Values add_noise(const Draw& draw, float top, float handicap) {
  const Values logits{draw.logits, draw.vocabulary};
  const Cut cut = drawable(draw, top);
  for (int i = 0; i < logits.count; i += kLanes) {
    const Floats logit = logits.at(i);
    Floats offset = splat(handicap);
    if (lanes_at_least(logit, splat(cut.floor)))
      offset = cut.keeps(logit, i) ? gumbel(noise_bits(draw.key, i)) : offset;
    store(draw.scratch + i, multiply_add(offset, splat(draw.temperature), logit - top));
  }
  return {draw.scratch, logits.count};
}

inline int draw(const Draw& draw) {
  const Values logits{draw.logits, draw.vocabulary};
  const float top = largest_value(logits);
  if (!__builtin_isfinite(top)) return -1;
  if (draw.temperature == 0.0f) return first_at_least(logits, top);
  const Cut cut = drawable(draw, top);
  float best = -kInfinity;
  int winner = -1;
  for (int i = 0; i < logits.count; i += kLanes) {
    const Floats logit = logits.at(i), temperature = splat(draw.temperature);
    if (!lanes_at_least(logit, splat(cut.floor))) continue;
    const Bits bits = noise_bits(draw.key, i);
    // Few tokens could lead even with the most noise that their bits allow, and only those need the logarithms.
    if (!lanes_at_least(multiply_add(gumbel_bound(bits), temperature, logit - top), splat(best))) continue;
    const Floats scores =
        cut.keeps(logit, i) ? multiply_add(gumbel(bits), temperature, logit - top) : splat(-kInfinity);
    if (const float leading = largest_of(scores); leading > best) {
      best = leading;
      winner = i + __builtin_ctz(lanes_at_least(scores, splat(best)));
    }
  }
  return winner;
}

inline bool rank(const Draw& draw, int count, float sharpness, std::int32_t* tokens, float* probs) {
  Values scores{draw.logits, draw.vocabulary};
  const float top = largest_value(scores);
  if (!__builtin_isfinite(top)) return false;
  // A token that the guesser's filters drop may pass the target's, so it stays in the running with the worst noise.
  if (draw.temperature != 0.0f) scores = add_noise(draw, top, -3.0f);
  find_largest(scores, count, tokens);
  const float best = scores.data[tokens[0]], mass = mass_of(scores, best, sharpness, -kInfinity);
  for (int i = 0; i < count; ++i) probs[i] = exp(splat((scores.data[tokens[i]] - best) * sharpness))[0] / mass;
  return true;
}

}  // namespace sooner::SOONER_VARIANT
