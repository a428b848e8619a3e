// Operations on each row by itself: norms, sums, gates and caps.
#pragma once

#include "functions.h"

namespace sooner::SOONER_VARIANT {

inline void place(const Placement& op, Worker& worker) {
  const Range mine = worker.part(op.rows);
  for (int row = mine.begin; row < mine.end; ++row) {
    const float* from = op.in.row(row) + op.from_column;
    float* to = op.out.row(row) + op.to_column;
    const float scale = op.norm ? inverse_rms(from, op.width, op.epsilon) : 1.0f, factor = op.factor;
    const auto transfer = [&, width = op.width](auto value_at) {
      if (op.accumulate) {
        for (int i = 0; i < width; ++i) to[i] += value_at(i) * factor;
      } else {
        for (int i = 0; i < width; ++i) to[i] = value_at(i) * factor;
      }
    };
    if (const float* norm = op.norm) transfer([=](int i) { return from[i] * scale * norm[i]; });
    else transfer([=](int i) { return from[i]; });
  }
  worker.barrier();
}

// Calls `body` with the offset of each vector in this thread's part of the rows, their padding included.
template <class Body>
SOONER_INLINE void for_each_vector(Activations x, int rows, Worker& worker, Body body) {
  const Range mine = worker.part(rows * (x.stride() / kGroup));
  for (std::ptrdiff_t at = std::ptrdiff_t{mine.begin} * kGroup; at < std::ptrdiff_t{mine.end} * kGroup; at += kLanes) {
    body(at);
  }
  worker.barrier();
}

inline void multiply(Activations x, Activations up, int rows, Gate gate, Worker& worker) {
  for_each_vector(x, rows, worker,
                  [&](std::ptrdiff_t at) { store(x.data + at, apply_gate(gate, load(x.data + at), load(up.data + at))); });
}

inline void weigh_rows(Activations x, Activations scores, int rows, Worker& worker) {
  const Range mine = worker.part(rows);
  for (int row = mine.begin; row < mine.end; ++row) {
    const Floats weight = sigmoid(splat(scores.row(row)[0]));
    for (int k = 0; k < x.width; k += kLanes) store(x.row(row) + k, load(x.row(row) + k) * weight);
  }
  worker.barrier();
}

inline void cap(Activations x, int rows, float limit, Worker& worker) {
  for_each_vector(x, rows, worker,
                  [&](std::ptrdiff_t at) { store(x.data + at, tanh(load(x.data + at) / limit) * limit); });
}

}  // namespace sooner::SOONER_VARIANT
