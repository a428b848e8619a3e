// The kernels against scalar arithmetic and against themselves, without Python, so that an emulator can run it.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>

#include "dispatch.h"
#include "program.h"

using namespace sooner;
using Floats = std::vector<float>;

namespace {

int failures = 0;
std::mt19937 generator(0);

void expect(bool holds, const char* what, Format format = Format::float32) {
  if (!holds) ++failures, std::printf("FAILED: %s, format %d\n", what, int(format));
}

Floats random_floats(std::size_t count) {
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  return values;
}

std::unique_ptr<std::byte, void (*)(void*)> zeros(std::size_t bytes) {
  bytes += -bytes % 64;
  return {static_cast<std::byte*>(std::memset(std::aligned_alloc(64, bytes), 0, bytes)), std::free};
}

Segment chain(int start, int count) {
  Segment segment{{3, 0, 2, 1}, start, std::vector<std::int32_t>(count), std::vector<std::int32_t>(count), count};
  std::iota(segment.parents.begin(), segment.parents.end(), -1);
  return segment;
}

struct Bench {
  Bench(const Kernels& kernels, Format format, int heads, int head_dim)
      : store(format, 1, 1, head_dim), memory(zeros(4 * store.layout().page_bytes())), program(kernels, store, heads) {
    store.attach(memory.get(), 4 * store.layout().page_bytes());
  }

  // Value 0 is the input and value 1 the result. Rows are padded to kGroup.
  Floats run(const Segment& segment, const float* in, int in_width, int out_width, int threads) {
    const std::size_t rows = segment.tokens.size();
    Floats given(in, in + rows * round_up(in_width, kGroup)), out(rows * round_up(out_width, kGroup));
    program.run({segment}, {{0, given.data(), given.size()}, {1, out.data(), out.size()}}, threads, {});
    return out;
  }

  KvStore store;
  decltype(zeros(0)) memory;
  Program program;
};

struct Error {
  void add(double found, double exact) { wrong += (found - exact) * (found - exact), size += exact * exact; }
  double relative() const { return std::sqrt(wrong / size); }
  double wrong = 0, size = 0;
};

void check_product(const Kernels& kernels, Format format, bool gated, double tolerance) {
  constexpr int kRows = 19, kInputs = 300, kOutputs = 45;
  constexpr int kInStride = round_up(kInputs, kGroup), kOutStride = round_up(kOutputs, kGroup);
  Matrix matrix{format, kOutputs, kInputs, gated, nullptr, nullptr};
  const auto panels = zeros(kernels.packed_bytes(matrix));
  matrix.panels = panels.get();
  const Floats weights = random_floats(2 * kOutputs * kInputs), norm = random_floats(kInputs);
  for (int part = 0; part <= gated; ++part) {
    const MatrixPart rows{Format::float32, &weights[part * kOutputs * kInputs], kOutputs, 0, part == 1};
    run_team(2, [&](Worker& worker) { kernels.pack(matrix, rows, worker); });
  }
  Bench bench(kernels, Format::float32, 1, 2);
  const int in = bench.program.add_value(kInputs, false), out = bench.program.add_value(kOutputs, false);
  bench.program.linear(matrix, in, out, norm, 0.0f, false);

  const Floats x = random_floats(kRows * kInStride), together = bench.run(chain(0, kRows), &x[0], kInputs, kOutputs, 3);
  Error error;
  for (int row = 0; row < kRows; ++row) {
    const float* input = &x[row * kInStride];
    const Floats alone = bench.run(chain(0, 1), input, kInputs, kOutputs, 1);
    expect(std::equal(&alone[0], &alone[kOutputs], &together[row * kOutStride]), "a product's row varies", format);
    const double rms = std::sqrt(std::inner_product(input, input + kInputs, input, 0.0) / kInputs);
    const auto product = [&](int output) {
      double sum = 0;
      for (int k = 0; k < kInputs; ++k) sum += input[k] / rms * norm[k] * weights[output * kInputs + k];
      return sum;
    };
    for (int output = 0; output < kOutputs; ++output) {
      const double sum = product(output);
      error.add(alone[output], gated ? sum / (1 + std::exp(-sum)) * product(kOutputs + output) : sum);
    }
  }
  expect(error.relative() < tolerance, "a product is wrong", format);
}

void check_attention(const Kernels& kernels, Format format, double tolerance) {
  constexpr int kLength = 50, kHeads = 2, kDim = 24, kWidth = (kHeads + 2) * kDim, kOut = kHeads * kDim;
  constexpr int kStride = round_up(kWidth, kGroup), kOutStride = round_up(kOut, kGroup);
  Floats frequencies(kDim / 2);
  for (int i = 0; i < kDim / 2; ++i) frequencies[i] = std::pow(0.5f, float(i));
  Bench bench(kernels, format, kHeads, kDim);
  const int in = bench.program.add_value(kWidth, false), out = bench.program.add_value(kOut, false);
  const int rotations = bench.program.add_value(kDim, false);
  bench.program.rotations(frequencies, 1.0f, rotations);
  bench.program.attention(0, in, rotations, out, {0, 0, false}, {}, {}, 0.0f);

  const Floats x = random_floats(kLength * kStride), together = bench.run(chain(0, kLength), &x[0], kWidth, kOut, 3);
  const auto rotated = [&](int row, int head, int d) {
    const float* vector = &x[row * kStride + head * kDim];
    const double angle = row * double(frequencies[d % (kDim / 2)]);
    return vector[d] * std::cos(angle) + (d < kDim / 2 ? -vector[d + kDim / 2] : vector[d - kDim / 2]) * std::sin(angle);
  };
  Error error;
  for (int query = 0; query < kLength * kHeads; ++query) {
    const int row = query / kHeads, head = query % kHeads;
    double total = 0, mixed[kDim] = {};
    for (int key = 0; key <= row; ++key) {
      double score = 0;
      for (int d = 0; d < kDim; ++d) score += rotated(row, head, d) * rotated(key, kHeads, d);
      const double weight = std::exp(score / std::sqrt(kDim));
      total += weight;
      for (int d = 0; d < kDim; ++d) mixed[d] += weight * x[key * kStride + (kHeads + 1) * kDim + d];
    }
    for (int d = 0; d < kDim; ++d) error.add(together[row * kOutStride + head * kDim + d], mixed[d] / total);
  }
  expect(error.relative() < tolerance, "attention is wrong", format);

  // The last three rows again, as the path 1, 2, 4 of a tree whose other nodes are wrong guesses.
  Segment tree = chain(kLength - 3, 5);
  tree.parents = {-1, -1, 1, 1, 2};
  constexpr int kPath[] = {1, 2, 4};
  Floats nodes = random_floats(5 * kStride);
  for (int i = 0; i < 3; ++i) std::copy_n(&x[(tree.start + i) * kStride], kStride, &nodes[kPath[i] * kStride]);
  const Floats verified = bench.run(tree, &nodes[0], kWidth, kOut, 1);
  for (int i = 0; i < 3; ++i) {
    const float* found = &verified[kPath[i] * kOutStride];
    expect(std::equal(found, found + kOut, &together[(tree.start + i) * kOutStride]), "a tree differs", format);
  }
}

// As sampling/noise.py defines it.
std::uint32_t noise_bits(std::uint64_t key, std::uint32_t token) {
  const auto scramble = [](std::uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
  };
  return scramble(scramble(token * 0x9E3779B9 + std::uint32_t(key)) ^ std::uint32_t(key >> 32));
}

void check_draws(const Kernels& kernels) {
  constexpr int kVocabulary = 1003;
  Floats scratch(draw_scratch(kVocabulary));
  for (int trial = 0; trial < 60; ++trial) {
    const Floats logits = random_floats(kVocabulary);
    const int top_k = trial % 2 ? 20 : 0;
    const Draw draw{&logits[0], kVocabulary, 0.5f, top_k, 1.0f, 0.0f, trial * 0x9E3779B97F4A7C15, &scratch[0]};
    Floats sorted = logits;
    std::sort(sorted.rbegin(), sorted.rend());
    std::vector<double> noisy(kVocabulary, -INFINITY);
    for (int token = 0; token < kVocabulary; ++token) {
      const double uniform = (noise_bits(draw.key, token) + 0.5) / 0x1p32;
      if (!top_k || logits[token] >= sorted[top_k - 1]) noisy[token] = 2 * logits[token] - std::log(-std::log1p(-uniform));
    }
    const int expected = int(std::max_element(noisy.begin(), noisy.end()) - noisy.begin());
    std::int32_t ranked[4];
    float probs[4];
    expect(kernels.draw(draw) == expected, "another token is drawn");
    expect(kernels.rank(draw, 4, 1.0f, ranked, probs) && ranked[0] == expected, "another token ranks first");
  }
}

}  // namespace

int main() {
  for (const Kernels* kernels : supported_variants()) {
    std::printf("%s\n", kernels->name);
    for (const auto& [format, tolerance] : {std::pair{Format::float32, 1e-5}, {Format::float16, 2e-3},
                                            {Format::bfloat16, 1e-2}, {Format::int8, 5e-2}, {Format::int4, 0.2}}) {
      for (const bool gated : {false, true}) check_product(*kernels, format, gated, tolerance);
      if (!is_quantised(format)) check_attention(*kernels, format, tolerance);
    }
    check_draws(*kernels);
  }
  std::printf("%d failures\n", failures);
  return failures > 0;
}
