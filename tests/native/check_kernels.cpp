// The kernels against scalar arithmetic and against themselves, without Python, so that an emulator can run it.
#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <complex>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <thread>

#include "bench.h"
#include "dispatch.h"
#include "repack.h"
#include "sine.h"
#undef SOONER_VARIANT
#define SOONER_VARIANT checked
#include "simd.h"

using namespace sooner;
using Doubles = std::vector<double>;

namespace {

int failures = 0;

void expect(bool holds, const std::string& what, Format format = Format::float32) {
  if (!holds) ++failures, std::printf("FAILED: %s, format %d\n", what.c_str(), int(format));
}

struct Error {
  void add(double found, double exact) { wrong += (found - exact) * (found - exact), size += exact * exact; }
  double relative() const { return std::sqrt(wrong / size); }
  double wrong = 0, size = 0;
};

Doubles normalised(const float* x, const Floats& norm) {
  const double rms = std::sqrt(std::inner_product(x, x + norm.size(), x, 0.0) / norm.size());
  Doubles result(norm.size());
  for (std::size_t i = 0; i < norm.size(); ++i) result[i] = x[i] / rms * norm[i];
  return result;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double gated(Gate gate, double x, double up) {
  if (gate.activation == Activation::identity) return x * up;
  if (gate.activation == Activation::sigmoid) return sigmoid(x) * up;
  if (gate.activation == Activation::silu) return x / (1 + std::exp(-x)) * up;
  if (gate.activation == Activation::gelu) {
    return x / 2 * (1 + std::tanh(0.7978845608 * x * (1 + 0.044715 * x * x))) * up;
  }
  x = std::min<double>(x, gate.limit);
  return x / (1 + std::exp(-gate.sharpness * x)) * (std::clamp<double>(up, -gate.limit, gate.limit) + 1);
}

struct RandomMatrix {
  RandomMatrix(const Kernels& kernels, Format format, int outputs, int inputs, Gate gate, int experts)
      : matrix{format, outputs, inputs, gate, experts, nullptr, nullptr},
        panels(zeros(kernels.packed_bytes(matrix))),
        parts(1 + matrix.gated()),
        weights(random_floats(experts * parts * outputs * inputs)),
        bias(random_floats(experts * matrix.bias_stride())) {
    matrix.panels = panels.get(), matrix.bias = bias.data();
    for (float& weight : weights) weight /= std::sqrt(inputs);
    for (int part = 0; part < experts * parts; ++part) {
      const float* first = &weights[part * outputs * inputs];
      const MatrixPart rows{Format::float32, first, outputs, part / parts, 0, part % parts == 1};
      Work work(2);
      kernels.pack(matrix, rows, work);
      work.run();
    }
  }

  Doubles times(const Doubles& x, int expert) const {
    Doubles result(matrix.outputs);
    for (int output = 0; output < matrix.outputs; ++output) {
      const auto sum = [&](int part) {
        return std::inner_product(x.begin(), x.end(), &weights[(part * matrix.outputs + output) * matrix.inputs],
                                  double(bias[part * round_up(matrix.outputs, kGroup) + output]));
      };
      result[output] = matrix.gated() ? gated(matrix.gate, sum(2 * expert), sum(2 * expert + 1)) : sum(expert);
    }
    return result;
  }

  Matrix matrix;
  decltype(zeros(0)) panels;
  int parts;
  Floats weights, bias;
};

// Compares a batch on three threads with `exact` of each row, and with the bits of some rows alone.
template <class Exact>
void check_rows(Bench& bench, const Floats& x, const char* what, Format format, double tolerance, Exact exact) {
  const int rows = int(x.size()) / bench.in_width;
  const Floats together = bench.run(chain(0, rows), &x[0], 3);
  Error error;
  bool varies = false;
  for (int row = 0; row < rows; ++row) {
    const float *input = &x[row * bench.in_width], *found = &together[row * bench.out_width];
    const Doubles expected = exact(input);
    for (int i = 0; i < bench.out_width; ++i) error.add(found[i], expected[i]);
    if (row % 6) continue;
    const Floats alone = bench.run(chain(0, 1), input, row == 0 ? 2 : 1);
    varies |= !std::equal(alone.begin(), alone.end(), found);
  }
  expect(error.relative() < tolerance, std::string(what) + " is wrong", format);
  expect(!varies, std::string(what) + " depends on the batch", format);
}

void check_product(const Kernels& kernels, Format format, Gate gate, double tolerance) {
  constexpr int kRows = 19, kInputs = 300, kOutputs = 45;
  const RandomMatrix weights(kernels, format, kOutputs, kInputs, gate, 1);
  const Floats norm = random_floats(kInputs);
  Bench bench(kernels, kInputs, kOutputs);
  bench.program.linear(weights.matrix, 0, 1, {norm, 0.0f}, false);
  check_rows(bench, random_floats(kRows * kInputs), "a product", format, tolerance,
             [&](const float* x) { return weights.times(normalised(x, norm), 0); });
}

// Random codes, with every plane that they can take.
struct RandomBlocks {
  RandomBlocks(const Kernels& kernels, Codes codes, int outputs, int inputs)
      : layout{codes, {}, {}}, matrix{Format::blocks, outputs, inputs, kNoGate, 1, nullptr, nullptr, &layout} {
    const bool is_shifted = codes != Codes::fp8 && codes != Codes::bits6;
    const Plane coarse{Entry::float32, 7}, fine{Entry::int8, 6 - parts_of(codes)}, none{Entry::none, 8};
    std::ranges::copy(
        std::array{coarse, fine, is_shifted ? coarse : none, is_shifted ? fine : none, is_shifted ? fine : none},
        layout.planes);
    for (auto& level : layout.table) level = is_small(codes) ? generator() % 87 - 43 : generator();
    require_layout(layout);
    matrix.panels = (panels = zeros(kernels.packed_bytes(matrix))).get();

    const int width = round_up(inputs, 128), count = outputs * width;
    const Floats scales = random_floats(count >> coarse.shift);
    std::vector<std::uint8_t> stored(count), small(count >> fine.shift);
    for (auto& code : stored) code = generator() % (1 << bits_of(codes));
    for (auto& factor : small) factor = generator() % 8;
    std::vector<std::int64_t> groups(divide_up(inputs, kGroup));
    std::iota(groups.begin(), groups.end(), 0);
    const PlaneRows floats{{reinterpret_cast<const std::uint8_t*>(scales.data()), scales.size() / outputs * 4}, 7};
    const PlaneRows bytes{{small.data(), small.size() / outputs}, fine.shift};
    const BlockRows rows{Source::planes,
                         {stored.data(), std::size_t(width)},
                         {floats, bytes, floats, bytes, bytes},
                         groups,
                         outputs,
                         0,
                         0,
                         false};
    require_readable(matrix, rows);
    Work work(2);
    repack(matrix, kernels.panel, rows, work);
    work.run();

    for (int index = 0; index < count; ++index) {
      const int code = stored[index], exponent = code >> 3 & 15, factor = small[index >> fine.shift];
      double level = has_table(codes) ? layout.table[code] : codes == Codes::bits6 ? code - 32 : code;
      if (codes == Codes::fp8) level = std::ldexp(code % 8 + 8 * (exponent > 0), std::max(exponent, 1) - 10);
      if (codes == Codes::fp8 && code >= 128) level = -level;
      if (index % width < inputs) weights.push_back((level - is_shifted * (factor + 1)) * scales[index >> 7] * factor);
    }
  }

  BlockLayout layout;
  Matrix matrix;
  decltype(zeros(0)) panels{nullptr, std::free};
  Doubles weights;
};

// Two bands, whose boundary lies within a vector.
void check_blocks(const Kernels& kernels, Codes codes) {
  constexpr int kRows = 19, kInputs = 300, kFirst = 45, kOutputs = kFirst + 7;
  const RandomBlocks first(kernels, codes, kFirst, kInputs), second(kernels, codes, kOutputs - kFirst, kInputs);
  const Matrix bands[] = {first.matrix, second.matrix};
  const std::string what = "codes " + std::to_string(int(codes));
  Bench bench(kernels, kInputs, kOutputs), table(kernels, 1, kInputs);
  bench.program.linear({Format::mixed, kOutputs, kInputs, kNoGate, 1, nullptr, nullptr, nullptr, bands, 2}, 0, 1, {},
                       false);
  check_rows(bench, random_floats(kRows * kInputs), what.c_str(), Format::blocks, 2e-2, [&](const float* x) {
    Doubles result;
    for (const Doubles* weights : {&first.weights, &second.weights}) {
      for (auto row = weights->begin(); row != weights->end(); row += kInputs) {
        result.push_back(std::inner_product(x, x + kInputs, row, 0.0));
      }
    }
    return result;
  });
  table.program.embed(first.matrix, 1);
  check_rows(table, {0.0f}, what.c_str(), Format::blocks, 1e-6, [&](const float*) { return first.weights; });
}

// A row holds the input, which is also the residual, and then the scores.
void check_experts(const Kernels& kernels, Format format, Gate gate, bool renormalises, double tolerance) {
  constexpr int kRows = 121, kWidth = 45, kUnits = 37, kExperts = 7, kChosen = 3;
  const RandomMatrix gate_up(kernels, format, kUnits, kWidth, gate, kExperts);
  const RandomMatrix down(kernels, format, kWidth, kUnits, kNoGate, kExperts);
  const Floats norm = random_floats(kWidth), scales = random_floats(kExperts);
  Bench bench(kernels, kWidth + kExperts, kWidth);
  bench.program.place(0, 1, kWidth, 0, 0, {}, 1.0f, false);
  bench.program.experts(gate_up.matrix, down.matrix, 1, bench.columns(kWidth, kExperts), 1, {norm, 0.0f}, kChosen,
                        renormalises, scales, true);

  // Whole scores make ties, and every row chooses the last expert, which so has more than one block.
  Floats x = random_floats(kRows * bench.in_width);
  for (int row = 0; row < kRows; ++row) {
    float* scores = &x[row * bench.in_width + kWidth];
    for (int expert = 0; expert < kExperts; ++expert) scores[expert] = std::min(std::round(scores[expert]), 1.0f);
    scores[kExperts - 1] = 1.5f;
  }
  check_rows(bench, x, "a mixture", format, tolerance, [&](const float* input) {
    const float* scores = input + kWidth;
    int order[kExperts];
    std::iota(order, order + kExperts, 0);
    std::stable_sort(order, order + kExperts, [&](int a, int b) { return scores[a] > scores[b]; });
    double total = 0;
    for (int rank = 0; rank < (renormalises ? kChosen : kExperts); ++rank) total += std::exp(scores[order[rank]]);
    Doubles sums(input, input + kWidth);
    for (const int expert : std::span(order, kChosen)) {
      const Doubles result = down.times(gate_up.times(normalised(input, norm), expert), expert);
      for (int i = 0; i < kWidth; ++i) sums[i] += std::exp(scores[expert]) / total * scales[expert] * result[i];
    }
    return sums;
  });
}

// cap(gate(3 * x, y) + norm(y) / 2), of the two halves of a row.
void check_row_operations(const Kernels& kernels, Gate gate) {
  constexpr int kWidth = 45;
  const Floats norm = random_floats(kWidth);
  Bench bench(kernels, 2 * kWidth, kWidth);
  bench.program.place(0, 1, kWidth, 0, 0, {}, 3.0f, false);
  bench.program.multiply(1, bench.columns(kWidth, kWidth), gate);
  bench.program.place(0, 1, kWidth, kWidth, 0, {norm, 0.0f}, 0.5f, true);
  bench.program.cap(1, 2.0f);
  check_rows(bench, random_floats(7 * 2 * kWidth), "a row operation", Format::float32, 1e-5, [&](const float* x) {
    Doubles result = normalised(x + kWidth, norm);
    for (int i = 0; i < kWidth; ++i) {
      result[i] = 2 * std::tanh((gated(gate, 3 * x[i], x[kWidth + i]) + result[i] / 2) / 2);
    }
    return result;
  });
}

void check_weighing(const Kernels& kernels) {
  constexpr int kWidth = 45;
  Bench bench(kernels, kWidth + 1, kWidth);
  bench.program.place(0, 1, kWidth, 0, 0, {}, 1.0f, false);
  bench.program.weigh(1, bench.columns(kWidth, 1));
  check_rows(bench, random_floats(7 * (kWidth + 1)), "weighing", Format::float32, 1e-5, [&](const float* x) {
    Doubles result(x, x + kWidth);
    for (double& value : result) value *= sigmoid(x[kWidth]);
    return result;
  });
}

struct AttentionCase {
  Projections projections;  // With none, a call without heads caches keys and values first.
  int turned, window;
  bool has_extras;  // norms, sinks, scales by position, and long frequencies
};

// Gives its results. The tree at the end crosses from one block of a cache in int8 into the next.
void check_attention(const Kernels& kernels, Format format, AttentionCase how, double tolerance) {
  constexpr int kLength = 66, kHeads = 2, kDim = 24, kOut = kHeads * kDim, kPeriod = 15;
  const int value_head = kHeads + (how.projections != Projections::keys_as_values), width = (value_head + 1) * kDim;
  const int half = how.turned / 2;
  const auto extra = [&](int count) { return random_floats(how.has_extras ? count : 0); };
  const AttentionSpec spec{.layer = 1,
                           .heads = kHeads,
                           .projections = how.projections,
                           .reach = {how.window, 0, false},
                           .query_norm = extra(kDim),
                           .key_norm = extra(kDim),
                           .value_norm = extra(kDim),
                           .epsilon = 0.0f,
                           .scales = how.has_extras ? Floats{0.1f, 0.2f, 0.3f} : Floats{0.2f},
                           .scale_period = kPeriod,
                           .sinks = extra(kHeads)};
  Bench bench(kernels, width, kOut, {{Format::float16, 3, 10, false}, {format, 1, kDim, how.window > 0}});
  const Floats short_frequencies = random_floats(half), long_frequencies = random_floats(half);
  const int rotations = half ? bench.program.add_value(how.turned, false) : -1;
  if (half) bench.program.rotations(short_frequencies, long_frequencies, 1.0f, rotations);
  if (how.projections == Projections::none) {
    AttentionSpec writing = spec;
    writing.heads = 0, writing.projections = Projections::keys_and_values, writing.sinks = {};
    bench.program.attention(bench.columns(kOut, 2 * kDim), rotations, -1, writing);
  }
  bench.program.attention(how.projections == Projections::none ? bench.columns(0, kOut) : 0, rotations, 1, spec);
  const auto run = [&](std::vector<Segment> segments, const float* rows, int threads) {
    segments[0].is_long = how.has_extras;
    return bench.run(segments, rows, threads);
  };

  const Floats x = random_floats(kLength * width), together = run(chain(0, kLength), &x[0], 3);
  const auto head_of = [&](int row, int head, const Floats& norm) {
    const float* vector = &x[row * width + head * kDim];
    return norm.empty() ? Doubles(vector, vector + kDim) : normalised(vector, norm);
  };
  const auto rotated = [&](int row, Doubles head) {
    for (int d = 0; d < half; ++d) {
      const double angle = float(row) * (how.has_extras ? long_frequencies : short_frequencies)[d];
      const auto turned = std::complex(head[d], head[half + d]) * std::polar(1.0, angle);
      head[d] = turned.real(), head[half + d] = turned.imag();
    }
    return head;
  };
  Error error;
  for (int number = 0; number < kLength * kHeads; ++number) {
    const int row = number / kHeads, head = number % kHeads;
    const Doubles query = rotated(row, head_of(row, head, spec.query_norm));
    const double scale = spec.scales[std::min<int>(row / kPeriod, spec.scales.size() - 1)];
    double total = how.has_extras ? std::exp(spec.sinks[head]) : 0, mixed[kDim] = {};
    for (int seen = how.window ? std::max(row + 1 - how.window, 0) : 0; seen <= row; ++seen) {
      const Doubles key = rotated(seen, head_of(seen, kHeads, spec.key_norm));
      const Doubles value = head_of(seen, value_head, spec.value_norm);
      const double weight = std::exp(std::inner_product(query.begin(), query.end(), key.begin(), 0.0) * scale);
      total += weight;
      for (int d = 0; d < kDim; ++d) mixed[d] += weight * value[d];
    }
    for (int d = 0; d < kDim; ++d) error.add(together[row * kOut + head * kDim + d], mixed[d] / total);
  }
  expect(error.relative() < tolerance, "attention is wrong", format);

  // Three rows again, as the path 1, 2, 4 of a tree whose other nodes are wrong guesses.
  constexpr int kStart = kLength - 4, kPath[] = {1, 2, 4};
  std::vector<Segment> tree = chain(kStart, 5);
  tree[0].parents = {-1, -1, 1, 1, 2};
  Floats nodes = random_floats(5 * width);
  for (int i = 0; i < 3; ++i) std::copy_n(&x[(kStart + i) * width], width, &nodes[kPath[i] * width]);
  const Floats verified = run(tree, &nodes[0], 1);
  const auto& pages = how.window ? tree[0].window_pages : tree[0].pages;
  const auto slot = [&](int node) {
    return pages[(kStart + node) / kPageTokens] * kPageTokens + (kStart + node) % kPageTokens;
  };
  for (int i = 0; i < 3; ++i) {
    const float* found = &verified[kPath[i] * kOut];
    expect(std::equal(found, found + kOut, &together[(kStart + i) * kOut]), "a tree differs", format);
    bench.store.move({slot(kPath[i])}, {slot(i)}, how.window > 0, 2);
  }
  const Floats next = run(chain(kLength - 1, 1), &x[(kLength - 1) * width], 2);
  expect(std::equal(next.begin(), next.end(), &together[(kLength - 1) * kOut]), "a kept path differs", format);
}

// `record` appends an operation on layer 1, and `exact` takes a text's rows in order.
template <class Record, class Exact>
void check_recurrence(const Kernels& kernels, const std::string& what, StateLayout layout, int in_width, int out_width,
                      Record record, Exact exact) {
  constexpr int kLength = 14, kStart = kLength - 4, kPath[] = {1, 2, 4};
  StateStore states({{3, 2, 0, 0, 0, 0, nullptr, nullptr, 0, 0}, layout});
  Floats slots(4 * states.slot_floats()), trail(7 * states.trail_floats(), NAN);
  states.attach_states(slots.data(), slots.size()), states.attach_trail(trail.data(), trail.size());
  const auto state_in = [&](int slot) {
    const float* first = states.layers()[1].states + slot * states.slot_floats();  // Layer 0 only shifts it.
    return Floats(first, first + layout.strips() * layout.strip_floats());
  };
  Bench bench(kernels, in_width, out_width, {}, &states);
  record(bench);
  const auto run = [&](const StateUse& use, std::vector<int> parents, int count, const float* in, int threads) {
    std::vector<Segment> segments = chain(0, count);
    segments[0].state = use;
    if (!parents.empty()) segments[0].parents = parents;
    return bench.run(segments, in, threads);
  };

  const Floats x = random_floats(kLength * in_width);
  const Floats text = run({0, kLength, {{kStart, 3}, {kStart + 1, 2}}, {}}, {}, kLength, &x[0], 3);
  Error error;
  for (int row = 0; row < kLength; ++row) {
    const Doubles expected = exact(&x[row * in_width]);
    for (int i = 0; i < out_width; ++i) error.add(text[row * out_width + i], expected[i]);
  }
  expect(error.relative() < 1e-5, what + " is wrong");

  // Three rows again from the first snapshot, as a path of a tree that comes in two passes.
  const Floats snapshot = state_in(3);
  Floats nodes = random_floats(7 * in_width);
  for (int i = 0; i < 3; ++i) std::copy_n(&x[(kStart + i) * in_width], in_width, &nodes[kPath[i] * in_width]);
  Floats tree = run({3, 0, {}, {6, 5, 4}}, {-1, -1, 1}, 3, &nodes[0], 2);
  const Floats rest = run({3, 0, {}, {6, 5, 4, 3, 2, 1, 0}}, {-1, -1, 1, 1, 2, 3, 0}, 4, &nodes[3 * in_width], 3);
  tree.insert(tree.end(), rest.begin(), rest.end());
  for (int i = 0; i < 3; ++i) {
    const float* found = &tree[kPath[i] * out_width];
    expect(std::equal(found, found + out_width, &text[(kStart + i) * out_width]), what + " differs in a tree");
  }
  expect(state_in(3) == snapshot, what + " lets guesses change the state");

  states.fold(kernels, {{3, 0, {{1, 1}}, {5, 4, 2}}}, 3);
  const Floats next = run({3, 1, {}, {}}, {}, 1, &x[(kLength - 1) * in_width], 1);
  expect(std::equal(next.begin(), next.end(), &text[(kLength - 1) * out_width]), what + " differs after a fold");
  expect(state_in(3) == state_in(0) && state_in(1) == state_in(2), what + " folds into another state");
}

void check_convolution(const Kernels& kernels, int channels, int taps, bool activates) {
  const int width = channels + 5;
  const Floats weights = random_floats(taps * channels), bias = random_floats(channels);
  std::vector<const float*> rows;
  check_recurrence(
      kernels, "a convolution", {channels, taps, 0, 0, 0, 0, nullptr, nullptr, 0, 0}, width, width,
      [&](Bench& bench) {
        bench.program.place(0, 1, width, 0, 0, {}, 1.0f, false);
        bench.program.convolve(1, 1, weights, bias, activates);
      },
      [&](const float* x) {
        rows.insert(rows.begin(), x);
        Doubles result(x, x + width);
        for (int i = 0; i < channels; ++i) {
          double sum = bias[i];
          for (int age = 0; age < std::min<int>(taps, rows.size()); ++age) {
            sum += rows[age][i] * weights[(taps - 1 - age) * channels + i];
          }
          result[i] = activates ? sum * sigmoid(sum) : sum;
        }
        return result;
      });
}

void check_delta_rule(const Kernels& kernels, int key_dim, int value_dim, Gate gate) {
  constexpr int kKeyHeads = 2, kHeads = 4;
  const int keys = kKeyHeads * key_dim, values = kHeads * value_dim, width = 2 * (keys + values);
  const DeltaRule rule{1, {0.01f, 0.1f, 0.5f, 4.0f}, random_floats(kHeads), {random_floats(value_dim), 0.0f}, gate};
  Doubles state(values * key_dim);
  check_recurrence(
      kernels, "the delta rule", {0, 0, kKeyHeads, kHeads, key_dim, value_dim, nullptr, nullptr, 0, 0},
      width + 2 * kHeads, values,
      [&](Bench& bench) {
        bench.program.delta_rule(bench.columns(0, width), bench.columns(width, 2 * kHeads), 1, rule);
      },
      [&](const float* x) {
        const Floats to_unit(key_dim, 1 / std::sqrt(key_dim));
        Doubles result;
        for (int head = 0; head < kHeads; ++head) {
          const float* pair = x + head / (kHeads / kKeyHeads) * key_dim;
          const Doubles query = normalised(pair, to_unit), key = normalised(pair + keys, to_unit);
          const double step = std::log1p(std::exp(x[width + kHeads + head] + rule.step_biases[head]));
          Floats out;
          for (int column = head * value_dim; column < (head + 1) * value_dim; ++column) {
            double* own = &state[column * key_dim];
            for (int d = 0; d < key_dim; ++d) own[d] *= std::exp(-rule.decay_rates[head] * step);
            const double change = x[2 * keys + column] - std::inner_product(key.begin(), key.end(), own, 0.0);
            for (int d = 0; d < key_dim; ++d) own[d] += key[d] * sigmoid(x[width + head]) * change;
            out.push_back(std::inner_product(query.begin(), query.end(), own, 0.0));
          }
          for (const double normed : normalised(&out[0], rule.norm.weights)) {
            result.push_back(gated(gate, x[2 * keys + values + result.size()], normed));
          }
        }
        return result;
      });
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

// Half a last place, give or take a sliver, is where rounding twice goes wrong. Some sums are subnormal.
void check_multiply_add() {
  int wrong = 0, hard = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const Floats drawn = random_floats(3);
    const int exponent = int(generator() % 170) - 140, half_place = std::max(exponent, -126) - 24;
    const float sliver = float(generator() % 200) * 0x1p-23f, sum = std::ldexp(1 + std::abs(drawn[0]) / 4, exponent);
    const float a = trial % 4 ? std::copysign(std::ldexp(1 + sliver, half_place / 2), drawn[1]) : drawn[1];
    const float b = trial % 4 ? std::ldexp(1 - sliver, half_place - half_place / 2) : drawn[2];
    const float addend = trial % 3 ? sum : -sum, exact = std::fma(a, b, addend);
    hard += float(double(a) * b + addend) != exact;
    using checked::splat;
    wrong += checked::multiply_add(splat(a), splat(b), splat(addend))[trial % checked::kLanes] != exact;
  }
  expect(hard > 1000 && !wrong, "a multiply-add rounds twice");
}

void check_turns() {
  double worst = 0;
  for (const float drawn : random_floats(20000)) {
    const float angle = std::ldexp(drawn, int(generator() % 45) - 20);
    const auto [cosine, sine] = turn_by(angle);
    for (const auto& [found, exact] : {std::pair{cosine, std::cos(double(angle))}, {sine, std::sin(double(angle))}}) {
      worst = std::max(worst, std::abs(found - exact) / std::ldexp(1.0, std::ilogb(exact) - 23));
    }
  }
  expect(worst < 0.501, "a sine is not the nearest float");
}

// Each phase reads what the one before wrote. Some items stall, so that threads fall asleep and come back late.
bool keeps_phases_in_order(int threads, unsigned seed) {
  std::mt19937 random(seed);
  for (int run = 0; run < 30; ++run) {
    constexpr int kPhases = 20;
    std::vector<int> marks[kPhases], is_busy(threads);
    Work work(threads);
    for (int phase = 0; phase < kPhases; ++phase) {
      marks[phase].resize(random() % 4 ? random() % 40 : 1);
      const int stalled = random() % 300;
      work.each(int(marks[phase].size()), [&, phase, stalled](int item, int thread) {
        const bool is_ready = !phase || std::ranges::all_of(marks[phase - 1], [](int mark) { return mark == 1; });
        marks[phase][item] += is_ready && !is_busy[thread]++ ? 1 : 2;
        if (item == stalled) std::this_thread::sleep_for(std::chrono::milliseconds(1));
        --is_busy[thread];
      });
    }
    work.run();
    for (const auto& phase : marks) {
      if (std::ranges::count(phase, 1) != std::ssize(phase)) return false;
    }
  }
  return true;
}

// While one thread is stuck in an item, the others do the rest of its part.
bool takes_over_from_a_stuck_thread() {
  std::atomic<int> done = 0;
  bool was_relieved = false;
  Work work(2);
  work.each(100, [&](int item, int) {
    for (int looks = 0; item == 0 && looks < 20000 && !(was_relieved = done == 99); ++looks) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    ++done;
  });
  work.run();
  return was_relieved;
}

void check_team() {
  bool beside = false;
  std::thread other([&] { beside = keeps_phases_in_order(3, 0); });
  for (const int threads : {1, 2, 3, 9}) expect(keeps_phases_in_order(threads, threads), "phases in order");
  other.join();
  expect(beside, "two callers at once");
  expect(takes_over_from_a_stuck_thread(), "a stuck thread's part");
}

}  // namespace

int main() {
  check_team();
  check_multiply_add();
  check_turns();
  for (const Kernels* kernels : supported_variants()) {
    std::printf("%s\n", kernels->name);
    for (const auto& [format, tolerance] : {std::pair{Format::float32, 1e-5}, {Format::float16, 2e-3},
                                            {Format::bfloat16, 1e-2}, {Format::exact_bfloat16, 1e-2},
                                            {Format::int16, 1e-3}, {Format::int8, 5e-2}, {Format::int4, 0.2}}) {
      check_product(*kernels, format, kNoGate, tolerance);
      for (const Gate& gate : kGates) {
        check_product(*kernels, format, gate, tolerance);
        check_experts(*kernels, format, gate, gate.activation != Activation::gelu, tolerance);
      }
      if (format == Format::int4 || format == Format::int16 || format == Format::exact_bfloat16) continue;
      for (const AttentionCase& how : {AttentionCase{Projections::keys_and_values, 24, 0, false},
                                       {Projections::keys_and_values, 0, 21, true},
                                       {Projections::keys_as_values, 10, 0, true},
                                       {Projections::none, 24, 21, true}}) {
        check_attention(*kernels, format, how, tolerance);
      }
    }
    for (int codes = 0; codes <= int(Codes::fp8); ++codes) check_blocks(*kernels, Codes(codes));
    for (const Gate& gate : kGates) check_row_operations(*kernels, gate);
    check_weighing(*kernels);
    check_convolution(*kernels, 300, 4, true);
    check_convolution(*kernels, 128, 2, false);
    check_delta_rule(*kernels, 10, 45, kGates[3]);
    check_delta_rule(*kernels, 128, 128, kGates[0]);
    check_draws(*kernels);
  }
  std::printf("%d failures\n", failures);
  return failures > 0;
}
