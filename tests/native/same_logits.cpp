// Runs a tiny model of each kind in each layout of weights, on every variant that this processor has, and compares the
// hashes of their logits and draws with those in a file. Without a file, it prints the first variant's.
//
// Each call that draws random numbers is a statement of its own, since compilers evaluate arguments in different
// orders.
#include <cstdio>
#include <deque>
#include <fstream>
#include <string>

#include "bench.h"
#include "dispatch.h"
#include "repack.h"

using namespace sooner;

namespace {

// A row is a whole chunk and a short one, and no other width fills its vectors.
constexpr int kWidth = 320, kUnits = 75, kVocabulary = 203, kHeads = 4, kKvHeads = 2, kHeadDim = 24;
constexpr int kKeyDim = 20, kValueDim = 40, kKeysWidth = kKvHeads * kKeyDim, kValuesWidth = kHeads * kValueDim;
constexpr int kChannels = 2 * kKeysWidth + kValuesWidth, kTaps = 4;

struct Layout {
  const char* name;
  Format format;
  BlockLayout blocks = {};
  int spread = 0;  // of a level times its subscale, as a power of two
};

constexpr Plane kNone{Entry::none, 8}, kHalf32{Entry::float16, 5}, kHalf256{Entry::float16, 8};
constexpr Plane kByte16{Entry::int8, 4}, kByte32{Entry::int8, 5}, kByte128{Entry::int8, 7};

constexpr Layout coded(const char* name, Codes codes, int spread, Plane scales, Plane subscales = kNone,
                       bool has_minimums = false, Plane zeros = kNone) {
  Layout layout{name, Format::blocks, {}, spread};
  layout.blocks = {
      codes, {scales, subscales, has_minimums ? scales : kNone, has_minimums ? subscales : kNone, zeros}, {}};
  for (int code = 0; code < 16; ++code) {
    const int levels = 1 << (has_table(codes) ? bits_of(codes) : 4), most = is_small(codes) ? kSmallLevel : 127;
    layout.blocks.table[code] = std::int8_t(code % levels * 2 * most / (levels - 1) - most);
  }
  return layout;
}

constexpr Layout kLayouts[] = {
    {"float32", Format::float32},
    {"float16", Format::float16},
    {"exact_bfloat16", Format::exact_bfloat16},
    {"int16", Format::int16},
    {"int8", Format::int8},
    {"int4", Format::int4},
    coded("bits4", Codes::bits4, 2, kHalf32),
    coded("bits4+minimums", Codes::bits4, 5, kHalf256, kByte32, true),
    coded("bits4+zeros", Codes::bits4, 2, {Entry::bfloat16, 7}, kNone, false, kByte128),
    coded("bits5", Codes::bits5, 3, kHalf32),
    coded("bits5+minimums", Codes::bits5, 6, kHalf256, kByte32, true),
    coded("bits6", Codes::bits6, 6, kHalf256, kByte16),
    coded("bits8", Codes::bits8, 6, kHalf32),
    coded("bits8+zeros", Codes::bits8, 6, {Entry::float32, 7}, kNone, false, kByte128),
    coded("table4", Codes::table4, 8, kHalf256, kByte32),
    coded("table4+exponents", Codes::table4, 6, {Entry::exponent, 5}),
    coded("small2+minimums", Codes::small2, 7, kHalf256, kByte16, true),
    coded("small3", Codes::small3, 7, kHalf256, kByte16),
    coded("small4", Codes::small4, 7, kHalf256, kByte16),
    coded("fp8", Codes::fp8, 7, {Entry::float32, 7}),
};

// A scale is near 2^exponent, and a byte from -8 to 7.
std::uint32_t random_entry(Entry type, int exponent) {
  const std::uint32_t bits = generator(), single = (127 + exponent) << 23 | (bits & 0x807fffff);
  if (type == Entry::int8) return bits % 16 - 8;
  if (type == Entry::exponent) return 128 + exponent + bits % 2;
  if (type == Entry::float16) return (15 + exponent) << 10 | (bits & 0x83ff);
  return type == Entry::bfloat16 ? single >> 16 : single;
}

class Model {
 public:
  Model(const Kernels& kernels, const Layout& layout)
      : kernels_(kernels),
        layout_(layout),
        states_({{kChannels, kTaps, 0, 0, 0, 0, nullptr, nullptr, 0, 0},
                 {0, 0, kKvHeads, kHeads, kKeyDim, kValueDim, nullptr, nullptr, 0, 0}}),
        slots_(states_.slot_floats()),
        trail_(8 * states_.trail_floats()),
        bench_(kernels, 1, kVocabulary,
               {{Format::float16, kKvHeads, kHeadDim, true},
                {Format::int8, kKvHeads, kHeadDim, false},
                {Format::bfloat16, kKvHeads, kHeadDim, false},
                {Format::float32, 1, kHeadDim, false}},
               &states_),
        program_(bench_.program),
        x_(value(kWidth)),
        rotations_(value(16)) {
    generator.seed(0);
    states_.attach_states(slots_.data(), slots_.size()), states_.attach_trail(trail_.data(), trail_.size());
    program_.embed(matrix(kVocabulary, kWidth), x_);
    const Floats frequencies{977.3f, 1, 0.31f, 0.1f, 0.031f, 0.01f, 0.0031f, 0.001f};
    program_.rotations(frequencies, frequencies, 1.1f, rotations_);
  }

  void dense() {
    attend(0, 21), feed(kGates[0]);
    attend(1, 0), feed(kGates[1]);
  }

  void experts() {
    attend(2, 0);
    const int scores = product(x_, kWidth, 5);
    const Matrix& gate_up = matrix(kUnits, kWidth, kGates[2], 5);
    const Matrix& down = matrix(kWidth, kUnits, kNoGate, 5);
    program_.experts(gate_up, down, x_, scores, x_, norm(kWidth), 2, false, {}, true);
  }

  // With what else such families have: gated streams, and attention to chosen groups.
  void recurrent() {
    const int mixed = product(x_, kWidth, kChannels + kValuesWidth), rates = product(x_, kWidth, 2 * kHeads);
    program_.convolve(mixed, 0, random_floats(kTaps * kChannels), {}, true);
    const int out = value(kValuesWidth), likeness = value(2);
    program_.delta_rule(mixed, rates, out, {1, {0.01f, 0.1f, 0.5f, 2}, {0, 1, -1, 0}, norm(kValueDim), kGates[0]});
    program_.compare(out, product(x_, kWidth, kValuesWidth), likeness);
    program_.weigh(out, likeness);
    add(out, kValuesWidth);

    const int chosen = value(6), qk = product(x_, kWidth, 3 * kHeadDim);
    const Norm head = norm(kHeadDim);
    program_.choose_groups(qk, rotations_, rotations_, chosen, {3, 2, 4, 0, head, head});
    attend(2, 0, chosen);
  }

  // Of chunks of every height of tile, and then of a tree.
  std::string hash() {
    const Matrix& head = matrix(kVocabulary, kWidth);
    program_.linear(head, x_, 1, norm(kWidth), false);
    program_.cap(1, 20.0f);
    int start = 0;
    for (const int count : {37, 1, 2, 3, 4, 5, 6, 8, 7}) {
      std::vector<Segment> segments = chain(start, count);
      for (std::int32_t& token : segments[0].tokens) token = generator() % kVocabulary;
      segments[0].state = {0, count, {}, {}};
      if (count == 7)
        segments[0].parents = {-1, -1, 1, 1, 2, 3, 0}, segments[0].state = {0, 0, {}, {0, 1, 2, 3, 4, 5, 6}};
      const Floats logits = bench_.run(segments, Floats(count).data(), 1);
      if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) return "not-finite";
      absorb(logits.data(), logits.size());
      draw(logits.data(), start += count);
    }
    char text[17];
    std::snprintf(text, sizeof text, "%016llx", static_cast<unsigned long long>(hash_));
    return text;
  }

 private:
  int value(int width) { return program_.add_value(width, false); }

  static Norm norm(int width) {
    Floats weights = random_floats(width);
    for (float& weight : weights) weight = 1 + weight / 4;
    return {weights, 1e-6f};
  }

  const Matrix& matrix(int outputs, int inputs, Gate gate = kNoGate, int experts = 1) {
    const BlockLayout* blocks = layout_.format == Format::blocks ? &layout_.blocks : nullptr;
    Matrix& made =
        matrices_.emplace_back(Matrix{layout_.format, outputs, inputs, gate, experts, nullptr, nullptr, blocks});
    made.panels = bench_.memory.emplace_back(zeros(kernels_.packed_bytes(made))).get();
    for (int expert = 0; expert < experts; ++expert) {
      for (int is_up = 0; is_up <= made.gated(); ++is_up)
        (this->*(blocks ? &Model::fill_codes : &Model::fill))(made, expert, is_up);
    }
    return made;
  }

  void fill(const Matrix& matrix, int expert, bool is_up) {
    Floats weights = random_floats(matrix.outputs * matrix.inputs);
    for (float& weight : weights) weight /= 12;
    const MatrixPart rows{Format::float32, weights.data(), matrix.outputs, expert, 0, is_up};
    Work work(1);
    kernels_.pack(matrix, rows, work);
    work.run();
  }

  void fill_codes(const Matrix& matrix, int expert, bool is_up) {
    const std::size_t width = round_up(matrix.inputs, 256);
    std::vector<std::uint8_t> codes(matrix.outputs * width), planes[kPlanes];
    for (std::uint8_t& code : codes) code = generator() % (1 << bits_of(layout_.blocks.codes));
    std::vector<std::int64_t> groups(divide_up(matrix.inputs, kGroup));
    std::iota(groups.begin(), groups.end(), 0);
    BlockRows rows{Source::planes, {codes.data(), width}, {}, groups, matrix.outputs, expert, 0, is_up};
    for (int name = 0; name < kPlanes; ++name) {
      const Plane plane = layout_.blocks.planes[name];
      for (std::size_t index = 0; plane.exists() && index < codes.size() >> plane.shift; ++index) {
        const std::uint32_t entry = random_entry(plane.type, -4 - layout_.spread);
        for (int byte = 0; byte < plane.entry_bytes(); ++byte) planes[name].push_back(entry >> 8 * byte);
      }
      rows.planes[name] = {{planes[name].data(), planes[name].size() / matrix.outputs}, plane.shift};
    }
    require_layout(layout_.blocks), require_readable(matrix, rows);
    Work work(1);
    repack(matrix, kernels_.panel, rows, work);
    work.run();
  }

  int product(int in, int inputs, int outputs, Gate gate = kNoGate) {
    const Matrix& weights = matrix(outputs, inputs, gate);
    const int out = value(outputs);
    program_.linear(weights, in, out, norm(inputs), false);
    return out;
  }

  void add(int in, int inputs) { program_.linear(matrix(kWidth, inputs), in, x_, {}, true); }
  void feed(Gate gate) { add(product(x_, kWidth, kUnits, gate), kUnits); }

  void attend(int layer, int window, int chosen = -1) {
    const int qkv = product(x_, kWidth, (kHeads + 2 * kKvHeads) * kHeadDim), out = value(kHeads * kHeadDim);
    const Floats head = norm(kHeadDim).weights, sinks = random_floats(kHeads);
    program_.attention(qkv, rotations_, out,
                       {layer,
                        kHeads,
                        Projections::keys_and_values,
                        {window, 0, false},
                        head,
                        head,
                        {},
                        1e-6f,
                        {0.3f},
                        1,
                        sinks,
                        chosen,
                        4});
    add(out, kHeads * kHeadDim);
  }

  void draw(const float* logits, std::uint64_t key) {
    Floats scratch(draw_scratch(kVocabulary)), kept(kVocabulary), probs(5);
    const Draw how{logits, kVocabulary, 0.8f, 150, 0.9f, 0.01f, key, scratch.data()};
    std::int32_t tokens[6] = {kernels_.draw(how)};
    kernels_.rank(how, 5, 1.0f, tokens + 1, probs.data());
    kernels_.filter(how, kept.data());
    absorb(tokens, 6), absorb(probs.data(), probs.size()), absorb(kept.data(), kept.size());
  }

  // FNV-1a.
  void absorb(const void* words, std::size_t count) {
    for (const std::uint8_t byte : std::span(static_cast<const std::uint8_t*>(words), 4 * count)) {
      hash_ = (hash_ ^ byte) * 0x100000001b3;
    }
  }

  const Kernels& kernels_;
  const Layout& layout_;
  StateStore states_;
  Floats slots_, trail_;
  std::deque<Matrix> matrices_;
  Bench bench_;
  Program& program_;
  int x_, rotations_;
  std::uint64_t hash_ = 0xcbf29ce484222325;
};

std::vector<std::string> hashes(const Kernels& kernels) {
  std::vector<std::string> lines;
  for (const auto& [kind, build] :
       {std::pair{"dense", &Model::dense}, {"experts", &Model::experts}, {"recurrent", &Model::recurrent}}) {
    for (const Layout& layout : kLayouts) {
      Model model(kernels, layout);
      (model.*build)();
      lines.push_back(model.hash() + ' ' + kind + ' ' + layout.name);
    }
  }
  return lines;
}

}  // namespace

// same_logits [FILE | --variants]
int main(int count, char** arguments) {
  if (count == 1) {
    for (const std::string& line : hashes(*supported_variants()[0])) std::puts(line.c_str());
    return 0;
  }
  if (arguments[1] == std::string("--variants")) {
    std::string names;
    for (const Kernels* kernels : supported_variants()) names += ' ', names += kernels->name;
    return std::puts(names.c_str() + 1) < 0;
  }
  int failures = 0;
  for (const Kernels* kernels : supported_variants()) {
    std::ifstream file(arguments[1]);
    int same = 0;
    for (const std::string& found : hashes(*kernels)) {
      std::string expected;
      std::getline(file, expected);
      if (found == expected && !found.starts_with("not")) ++same;
      else ++failures, std::printf("FAILED: %s gives %s, not %s\n", kernels->name, found.c_str(), expected.c_str());
    }
    std::printf("%s: %d models have the recorded logits\n", kernels->name, same);
  }
  return failures > 0;
}
