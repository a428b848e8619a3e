// Layers with a state: the causal convolution, and the gated delta rule.
//
// Text, guesses and the folding in of accepted guesses all take the same step, token by token, in float32. A strip of
// the state stays in cache while a request's tokens pass through it. Each lane holds a column of its own, so no sum
// depends on the width of a vector.
#pragma once

#include "functions.h"

namespace sooner::SOONER_VARIANT {

constexpr int kStripVectors = kGroup / kLanes;

inline float* trail_row(const StateLayout& layout, int row) { return layout.trail + row * layout.trail_floats; }

// Calls `step(visit, from, to)` for each of a request's tokens. `to` is null if no token follows.
template <class Step>
SOONER_INLINE void walk_strip(const Recurrence& op, const Walk& walk, int strip, Step step) {
  const std::size_t floats = op.layout.strip_floats();
  const auto in_slot = [&](int slot) { return op.layout.states + slot * op.layout.slot_floats + strip * floats; };
  const auto buffer = [&](int number) {
    return number == Visit::kOwnState ? in_slot(walk.slot) : number < 0 ? nullptr : op.scratch + number * floats;
  };
  for (const Visit* visit = op.visits + walk.first; visit < op.visits + walk.first + walk.count; ++visit) {
    step(*visit, buffer(visit->from), buffer(visit->to));
    if (visit->snapshot >= 0) std::memcpy(in_slot(visit->snapshot), in_slot(walk.slot), floats * sizeof(float));
  }
}

inline void convolve_strip(const Recurrence& op, const Walk& walk, int strip) {
  const StateLayout& layout = op.layout;
  const int first = strip * kStripChannels, count = smaller(kStripChannels, layout.channels - first);
  const int earlier = layout.taps - 1, tap_stride = layout.strips() * kStripChannels;
  walk_strip(op, walk, strip, [&](const Visit& visit, const float* from, float* to) {
    float* x = (visit.row < 0 ? trail_row(layout, visit.trail) : op.x.row(visit.row)) + first;
    if (visit.row >= 0 && visit.trail >= 0) std::memcpy(trail_row(layout, visit.trail) + first, x, count * sizeof *x);
    for (int k = 0; k < count; k += kLanes) {
      const Floats input = load_some(x + k, count - k, 0.0f);
      if (visit.row >= 0) {
        const float* weights = op.weights + first + k;
        Floats sum = load(op.bias + first + k);
        for (int tap = 0; tap < earlier; ++tap, weights += tap_stride) {
          sum = multiply_add(load(weights), load(from + tap * kStripChannels + k), sum);
        }
        sum = multiply_add(load(weights), input, sum);
        store_some(x + k, count - k, op.activates ? sum / (1.0f + exp(-sum)) : sum);
      }
      for (int tap = 1; to && tap <= earlier; ++tap) {
        store(to + (tap - 1) * kStripChannels + k, tap < earlier ? load(from + tap * kStripChannels + k) : input);
      }
    }
  });
}

// In place: queries and keys get unit length, and the rates become strengths and decays. A guess leaves its trail.
inline void prepare_delta(const Recurrence& op, const Visit& visit) {
  const StateLayout& layout = op.layout;
  const int heads = layout.value_heads, width = layout.key_dim;
  float *x = op.x.row(visit.row), *rates = op.rates.row(visit.row);
  for (int head = 0; head < 2 * layout.key_heads; ++head) {
    float* own = x + head * width;
    float scale = 1.0f / __builtin_sqrtf(dot(own, own, width) + 1e-6f);
    if (head < layout.key_heads) scale /= __builtin_sqrtf(float(width));
    for (int k = 0; k < width; ++k) own[k] *= scale;
  }
  for (int k = 0; k < heads; k += kLanes) {
    const int left = heads - k;
    const Floats step = load_some(rates + heads + k, left, 0.0f) + load_some(op.step_biases + k, left, 0.0f);
    const Floats softplus = step < 20.0f ? log(1.0f + exp(step)) : step;
    store_some(rates + k, left, sigmoid(load_some(rates + k, left, 0.0f)));
    store_some(rates + heads + k, left, exp(-softplus * load_some(op.decay_rates + k, left, 0.0f)));
  }
  if (visit.trail < 0) return;
  const int kept = layout.keys_width() + layout.values_width();
  std::memcpy(trail_row(layout, visit.trail), x + layout.keys_width(), kept * sizeof *x);
  std::memcpy(trail_row(layout, visit.trail) + kept, rates, 2 * heads * sizeof *x);
}

struct DeltaInputs {
  const float *query, *key, *value;
  int key_dim, columns;
  float strength, decay;
};

// S = decay * S + key * strength * (value - decay * key'S), and out = query'S. Even and odd rows sum apart.
template <bool Stores, bool Outputs>
void delta_step(const DeltaInputs& in, const float* from, float* to, float* out) {
  Floats sums[2][kStripVectors] = {}, change[kStripVectors];
  for (int row = 0; row < in.key_dim; row += 2) {
    SOONER_UNROLL for (int odd = 0; odd < 2; ++odd) {
      const Floats key = splat(in.key[row + odd]);
      SOONER_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        sums[odd][v] = multiply_add(key, load(from + (row + odd) * kGroup + v * kLanes), sums[odd][v]);
      }
    }
  }
  SOONER_UNROLL for (int v = 0; v < kStripVectors; ++v) {
    const Floats value = load_some(in.value + smaller(v * kLanes, in.columns), in.columns - v * kLanes, 0.0f);
    change[v] = (value - (sums[0][v] + sums[1][v]) * in.decay) * in.strength;
  }
  Floats outputs[kStripVectors] = {};
  const Floats decay = splat(in.decay);
  const float *keys = in.key, *queries = in.query;
  for (int row = 0, rows = in.key_dim; row < rows; ++row) {
    const Floats key = splat(keys[row]), query = Outputs ? splat(queries[row]) : Floats{};
    SOONER_UNROLL for (int v = 0; v < kStripVectors; ++v) {
      const Floats next = multiply_add(key, change[v], load(from + row * kGroup + v * kLanes) * decay);
      if constexpr (Stores) store(to + row * kGroup + v * kLanes, next);
      if constexpr (Outputs) outputs[v] = multiply_add(query, next, outputs[v]);
    }
  }
  SOONER_UNROLL for (int v = 0; v < kStripVectors; ++v) {
    if (Outputs && v * kLanes < in.columns) store_some(out + v * kLanes, in.columns - v * kLanes, outputs[v]);
  }
}

inline void normalise_and_gate(const Recurrence& op, int row, int head) {
  const StateLayout& layout = op.layout;
  const int width = layout.value_dim;
  float* out = op.out.row(row) + head * width;
  const float* gates = op.x.row(row) + 2 * layout.keys_width() + layout.values_width() + head * width;
  const float scale = inverse_rms(out, width, op.epsilon);
  for (int k = 0; k < width; k += kLanes) {
    const Floats normed = load_some(out + k, width - k, 0.0f) * scale * load_some(op.norm + k, width - k, 0.0f);
    store_some(out + k, width - k, apply_gate(op.gate, load_some(gates + k, width - k, 0.0f), normed));
  }
}

inline void delta_head(const Recurrence& op, const Walk& walk, int head) {
  const StateLayout& layout = op.layout;
  const int keys = layout.keys_width(), key_at = head / (layout.value_heads / layout.key_heads) * layout.key_dim;
  for (int part = 0; part < layout.strips_per_head(); ++part) {
    const int value_at = head * layout.value_dim + part * kGroup, columns = layout.value_dim - part * kGroup;
    walk_strip(op, walk, head * layout.strips_per_head() + part, [&](const Visit& visit, const float* from, float* to) {
      const bool is_new = visit.row >= 0;
      const float* inputs = is_new ? op.x.row(visit.row) + keys : trail_row(layout, visit.trail);
      const float* rates = is_new ? op.rates.row(visit.row) : inputs + keys + layout.values_width();
      const DeltaInputs in{.query = is_new ? inputs - keys + key_at : nullptr,
                           .key = inputs + key_at,
                           .value = inputs + keys + value_at,
                           .key_dim = layout.key_dim,
                           .columns = columns,
                           .strength = rates[head],
                           .decay = rates[layout.value_heads + head]};
      if (!is_new) delta_step<true, false>(in, from, to, nullptr);
      else if (to) delta_step<true, true>(in, from, to, op.out.row(visit.row) + value_at);
      else delta_step<false, true>(in, from, to, op.out.row(visit.row) + value_at);
    });
  }
  for (int index = walk.first; index < walk.first + walk.count; ++index) {
    if (op.visits[index].row >= 0) normalise_and_gate(op, op.visits[index].row, head);
  }
}

// A thread takes its heads or channels for every request, so that a long prompt is shared evenly.
inline void walk_all(const Recurrence& shared, ThreadScratch scratch, Work& work) {
  const StateLayout& layout = shared.layout;
  work.each((layout.taps ? layout.strips() : layout.value_heads) * shared.walk_count, [=](int item, int thread) {
    const Recurrence op = scratch.lend(shared, thread);
    (op.layout.taps ? convolve_strip : delta_head)(op, op.walks[item % op.walk_count], item / op.walk_count);
  });
}

inline void fold_in(const Recurrence& op, Work& work) { walk_all(op, {}, work); }

inline void recur(const Recurrence& op, ThreadScratch scratch, Work& work) {
  if (!op.layout.taps) {
    work.split(op.visit_count, [=](Range visits, int) {
      for (int index = visits.begin; index < visits.end; ++index) {
        if (op.visits[index].row >= 0) prepare_delta(op, op.visits[index]);
      }
    });
  }
  walk_all(op, scratch, work);
}

}  // namespace sooner::SOONER_VARIANT
