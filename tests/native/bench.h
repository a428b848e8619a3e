// What the checks of the kernels share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>

#include "program.h"

namespace sooner {

using Floats = std::vector<float>;

inline std::mt19937 generator(0);

// Nearly normal. The standard library's distributions differ between its makers.
inline Floats random_floats(std::size_t count) {
  Floats values(count);
  for (float& value : values) {
    std::int32_t total = 0;
    for (int term = 0; term < 3; ++term) total += std::int32_t(generator() >> 9) - (1 << 22);
    value = float(total) * 0x1p-22f;
  }
  return values;
}

inline std::unique_ptr<std::byte, void (*)(void*)> zeros(std::size_t bytes) {
  bytes += -bytes % 64;
  return {static_cast<std::byte*>(std::memset(std::aligned_alloc(64, bytes), 0, bytes)), std::free};
}

constexpr int kPages = 5;
constexpr Gate kNoGate{Activation::none, 0, 0};
constexpr Gate kGates[] = {{Activation::silu, 0, 0},
                           {Activation::gelu, 0, 0},
                           {Activation::clamped_silu, 1.7f, 1.5f},
                           {Activation::sigmoid, 0, 0},
                           {Activation::identity, 0, 0}};

// Rows beyond what the pages hold go in further segments on the same pages, which will do without attention.
inline std::vector<Segment> chain(int start, int count) {
  std::vector<Segment> segments;
  for (; count > 0; count -= kPages * kPageTokens) {
    const int size = std::min(count, kPages * kPageTokens);
    const std::vector<std::int32_t> zeros(size);
    segments.push_back({{3, 0, 4, 2, 1}, start, zeros, zeros, size, {1, 4, 2, 0, 3}, false});
    std::iota(segments.back().parents.begin(), segments.back().parents.end(), -1);
  }
  return segments;
}

// Value 0 is the input, and value 1 the result.
struct Bench {
  Bench(const Kernels& kernels, int in_width, int out_width, const std::vector<KvStore::Layer>& layers = {},
        const StateStore* states = nullptr)
      : in_width(in_width), out_width(out_width), store(layers), program(kernels, store, states) {
    for (const bool windowed : {false, true}) {
      const std::size_t bytes = kPages * store.page_bytes(windowed);
      if (bytes) store.attach(memory.emplace_back(zeros(bytes)).get(), bytes, windowed);
    }
    program.add_value(in_width, false), program.add_value(out_width, false);
  }

  // Neither the rows that it takes nor those that it gives are padded.
  Floats run(const std::vector<Segment>& segments, const float* in, int threads) {
    const int in_stride = round_up(in_width, kGroup), out_stride = round_up(out_width, kGroup);
    int rows = 0;
    for (const Segment& segment : segments) rows += int(segment.tokens.size());
    Floats given(rows * in_stride, NAN), padded(rows * out_stride), out(rows * out_width);
    for (int row = 0; row < rows; ++row) std::copy_n(in + row * in_width, in_width, &given[row * in_stride]);
    program.run(segments, {{0, given.data(), given.size()}, {1, padded.data(), padded.size()}}, threads, {});
    for (int row = 0; row < rows; ++row) std::copy_n(&padded[row * out_stride], out_width, &out[row * out_width]);
    return out;
  }

  // A new value, with some columns of the input.
  int columns(int first, int width) {
    const int value = program.add_value(width, false);
    program.place(0, value, width, first, 0, {}, 1.0f, false);
    return value;
  }

  int in_width, out_width;
  KvStore store;
  std::vector<decltype(zeros(0))> memory;
  Program program;
};

}  // namespace sooner
