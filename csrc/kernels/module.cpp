// sooner._kernels: the Python face of the kernels. src/sooner/_kernels.pyi documents it.
#include <algorithm>
#include <cmath>

#include "bindings.h"
#include "dispatch.h"
#include "program.h"

using namespace sooner;

namespace {

using Logits = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

using NormFields = std::pair<std::vector<float>, float>;

Norm to_norm(NormFields fields) { return {std::move(fields.first), fields.second}; }

struct BoundProgram : Program {
  BoundProgram(const Kernels& kernels, const KvStore& store, const StateStore* states)
      : Program(kernels, store, states), kernels(&kernels) {}
  const Kernels* kernels;
};

using Integers = std::vector<std::int32_t>;
using StateFields = std::tuple<int, int, std::vector<std::pair<int, int>>, int, Integers>;
using SegmentFields = std::tuple<Integers, int, Integers, Integers, int, Integers, bool, std::optional<StateFields>>;

StateUse to_use(StateFields fields) {
  auto& [slot, committed, snapshots, source, trail] = fields;  // Python restores from the source.
  return {slot, committed, std::move(snapshots), std::move(trail)};
}

struct BoundStates : StateStore {
  using StateStore::StateStore;
  Vector<float> states, trail;
};

void bind_states(nb::module_& module) {
  nb::class_<BoundStates>(module, "StateStore")
      .def("__init__",
           [](BoundStates* self, const std::vector<std::array<int, 6>>& shapes) {
             std::vector<StateLayout> layers;
             for (const auto& [channels, taps, key_heads, value_heads, key_dim, value_dim] : shapes) {
               layers.push_back({channels, taps, key_heads, value_heads, key_dim, value_dim, nullptr, nullptr, 0, 0});
             }
             new (self) BoundStates(std::move(layers));
           })
      .def_prop_ro("slot_floats", [](const BoundStates& self) { return self.slot_floats(); })
      .def_prop_ro("trail_floats", [](const BoundStates& self) { return self.trail_floats(); })
      .def(
          "attach_states",
          [](BoundStates& self, Vector<float> memory) {
            self.attach_states(memory.data(), memory.size());
            self.states = memory;
          },
          "memory"_a.noconvert())
      .def(
          "attach_trail",
          [](BoundStates& self, Vector<float> memory) {
            self.attach_trail(memory.data(), memory.size());
            self.trail = memory;
          },
          "memory"_a.noconvert())
      .def("fold", [](const BoundStates& self, const Kernels& kernels, std::vector<StateFields> fields, int threads) {
        const nb::gil_scoped_release release;
        std::vector<StateUse> uses;
        for (StateFields& one : fields) uses.push_back(to_use(std::move(one)));
        self.fold(kernels, uses, threads);
      });
}

void bind_store(nb::module_& module) {
  nb::class_<KvStore>(module, "KvStore")
      .def("__init__",
           [](KvStore* self, const std::vector<std::tuple<Format, int, int, bool>>& fields) {
             std::vector<KvStore::Layer> layers;
             for (const auto& [format, heads, size, windowed] : fields)
               layers.push_back({format, heads, size, windowed});
             new (self) KvStore(layers);
           })
      .def("page_bytes", &KvStore::page_bytes)
      .def(
          "attach",
          [](KvStore& self, nb::handle owner, bool windowed) {
            Vector<std::uint8_t> memory;
            require(nb::try_cast(owner, memory, false), "KV memory must be a writable, contiguous array of bytes");
            self.attach(reinterpret_cast<std::byte*>(memory.data()), memory.size(), windowed);
          },
          nb::keep_alive<1, 2>())
      .def("move", &KvStore::move, WithoutGil());
}

void bind_program(nb::module_& module) {
  nb::class_<BoundProgram>(module, "Program")
      .def(nb::init<const Kernels&, const KvStore&, const BoundStates*>(), "variant"_a, "store"_a,
           "states"_a = nb::none(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
      .def("add_value", &Program::add_value)
      .def(
          "embed",
          [](BoundProgram& self, const PackedMatrix& table, int out) {
            self.embed(table.for_use_by(self.kernels), out);
          },
          nb::keep_alive<1, 2>())
      .def("rotations", &Program::rotations, "frequencies"_a, "long_frequencies"_a, "scale"_a, "out"_a, "shift"_a = 0)
      .def(
          "linear",
          [](BoundProgram& self, const PackedMatrix& matrix, int in, int out, NormFields norm, bool accumulate) {
            self.linear(matrix.for_use_by(self.kernels), in, out, to_norm(norm), accumulate);
          },
          nb::keep_alive<1, 2>())
      .def(
          "experts",
          [](BoundProgram& self, const PackedMatrix& gate_up, const PackedMatrix& down, int in, int scores, int out,
             NormFields norm, int chosen, bool renormalises, std::vector<float> scales, bool accumulate) {
            self.experts(gate_up.for_use_by(self.kernels), down.for_use_by(self.kernels), in, scores, out,
                         to_norm(norm), chosen, renormalises, std::move(scales), accumulate);
          },
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("place",
           [](BoundProgram& self, int in, int out, int width, int from_column, int to_column, NormFields norm,
              float factor, bool accumulate) {
             self.place(in, out, width, from_column, to_column, to_norm(norm), factor, accumulate);
           })
      .def("place_streams",
           [](BoundProgram& self, int in, int out, int streams, NormFields norm, float factor) {
             self.place_streams(in, out, streams, to_norm(norm), factor);
           })
      .def("compare", &Program::compare)
      .def("convolve_blocks", &Program::convolve_blocks)
      .def("multiply", [](BoundProgram& self, int x, int up, GateFields gate) { self.multiply(x, up, to_gate(gate)); })
      .def("cap", &Program::cap)
      .def(
          "attention",
          [](BoundProgram& self, int qkv, int rotations, int out, int layer, int heads, Projections projections,
             std::tuple<int, int, bool> reach, const std::array<std::vector<float>, 3>& norms, float epsilon,
             const std::vector<float>& scales, int scale_period, const std::vector<float>& sinks, int chosen,
             int group_tokens) {
            const auto [window, first_position, looks_ahead] = reach;
            self.attention(qkv, rotations, out,
                           {layer, heads, projections, {window, first_position, looks_ahead}, norms[0], norms[1],
                            norms[2], epsilon, scales, scale_period, sinks, chosen, group_tokens});
          },
          "qkv"_a, "rotations"_a, "out"_a, "layer"_a, "heads"_a, "projections"_a, "reach"_a, "norms"_a, "epsilon"_a,
          "scales"_a, "scale_period"_a, "sinks"_a, "chosen"_a = -1, "group_tokens"_a = 0)
      .def("choose_groups",
           [](BoundProgram& self, int qk, int rotations, int group_rotations, int out, int layer, int heads,
              int group_tokens, int first_position, NormFields query_norm, NormFields key_norm) {
             self.choose_groups(qk, rotations, group_rotations, out,
                                {layer, heads, group_tokens, first_position, to_norm(query_norm), to_norm(key_norm)});
           })
      .def("weigh", &Program::weigh)
      .def("convolve", &Program::convolve)
      .def("delta_rule",
           [](BoundProgram& self, int x, int rates, int out, int layer, const std::vector<float>& decay_rates,
              const std::vector<float>& step_biases, NormFields norm, GateFields gate) {
             self.delta_rule(x, rates, out, {layer, decay_rates, step_biases, to_norm(norm), to_gate(gate)});
           })
      .def("select_outputs", &Program::select_outputs)
      .def("pause", &Program::pause)
      .def(
          "run",
          [](BoundProgram& self, std::vector<SegmentFields> fields,
             const std::vector<std::pair<int, Vector<float>>>& arrays, int threads,
             const std::function<void(int)>& on_pause) {
            std::vector<Program::Binding> bindings;
            for (const auto& [value, array] : arrays) bindings.push_back({value, array.data(), array.size()});
            const nb::gil_scoped_release release;
            std::vector<Segment> segments;
            for (auto& [pages, start, tokens, parents, outputs, window_pages, is_long, state] : fields) {
              segments.push_back({std::move(pages), start, std::move(tokens), std::move(parents), outputs,
                                  std::move(window_pages), is_long});
              if (state) segments.back().state = to_use(std::move(*state));
            }
            self.run(segments, bindings, threads, on_pause);
          },
          "segments"_a, "bindings"_a.noconvert(), "threads"_a, "on_pause"_a = nb::none());
}

// (row, temperature, top_k, top_p, min_p, key)
using DrawFields = std::tuple<int, double, std::int64_t, float, float, std::uint64_t>;

// Checks the draws, then calls `body(index, draw)` for each.
template <class Body>
void for_each_draw(const Logits& logits, const std::vector<DrawFields>& fields, int threads, Body body) {
  require_threads(threads);
  require(logits.shape(1) > 0 && logits.shape(1) <= kMaxDimension, "the vocabulary's size is out of range");
  require(logits.stride(1) == 1 || logits.shape(1) == 1, "each row of logits must be contiguous");
  const int vocabulary = int(logits.shape(1));
  std::vector<Draw> draws;
  for (const auto& [row, temperature, top_k, top_p, min_p, key] : fields) {
    require(row >= 0 && std::size_t(row) < logits.shape(0), "no such row of logits");
    require(temperature >= 0 && top_p >= 0 && top_p <= 1 && min_p >= 0 && min_p <= 1,
            "a sampling option is out of range");
    // Beyond these bounds nothing changes but the risk of overflow.
    const float bounded = temperature == 0 ? 0.0f : float(std::clamp(temperature, 1e-10, 1e10));
    draws.push_back({logits.data() + row * logits.stride(0), vocabulary, bounded,
                     int(std::clamp<std::int64_t>(top_k, 0, vocabulary)), top_p, min_p, key, nullptr});
  }
  const nb::gil_scoped_release release;
  thread_local std::vector<float> kept_scratch;
  kept_scratch.resize(std::max(kept_scratch.size(), draw_scratch(vocabulary) * threads));
  float* scratch = kept_scratch.data();
  Work work(threads);
  work.each(int(draws.size()), [&](int index, int thread) {
    draws[index].scratch = scratch + draw_scratch(vocabulary) * thread;
    body(index, draws[index]);
  });
  work.run();
}

void bind_variant(nb::module_& module) {
  nb::class_<Kernels>(module, "Variant")
      .def_ro("name", &Kernels::name)
      .def(
          "draw",
          [](const Kernels& self, Logits logits, const std::vector<DrawFields>& draws, int threads) {
            std::vector<int> tokens(draws.size());
            for_each_draw(logits, draws, threads,
                          [&](int index, const Draw& draw) { tokens[index] = self.draw(draw); });
            return tokens;
          },
          "logits"_a.noconvert(), "draws"_a, "threads"_a)
      .def(
          "rank",
          [](const Kernels& self, Logits logits, const std::vector<DrawFields>& draws, int count, float sharpness,
             int threads) {
            require(count > 0 && count <= kMaxRanked && std::size_t(count) <= logits.shape(1), "count is out of range");
            require(sharpness > 0 && std::isfinite(sharpness), "sharpness must be positive");
            std::vector<std::pair<std::vector<std::int32_t>, std::vector<float>>> ranked(draws.size());
            for (auto& [tokens, probs] : ranked) tokens.resize(count), probs.resize(count);
            for_each_draw(logits, draws, threads, [&](int index, const Draw& draw) {
              auto& [tokens, probs] = ranked[index];
              if (!self.rank(draw, count, sharpness, tokens.data(), probs.data())) tokens.clear(), probs.clear();
            });
            return ranked;
          },
          "logits"_a.noconvert(), "draws"_a, "count"_a, "sharpness"_a, "threads"_a)
      .def(
          "filter",
          [](const Kernels& self, Logits logits, const std::vector<DrawFields>& draws,
             nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu> out, int threads) {
            require(out.shape(0) == draws.size() && out.shape(1) == logits.shape(1), "out needs a row for each draw");
            for_each_draw(logits, draws, threads,
                          [&](int index, const Draw& draw) { self.filter(draw, out.data() + index * out.shape(1)); });
          },
          "logits"_a.noconvert(), "draws"_a, "out"_a.noconvert(), "threads"_a)
      .def(
          "noise",
          [](const Kernels& self, std::uint64_t key, Vector<std::uint32_t> bits, Vector<float> gumbel) {
            require(bits.size() == gumbel.size() && bits.size() <= kMaxDimension, "the arrays must have one size");
            self.noise(key, int(bits.size()), bits.data(), gumbel.data());
          },
          "key"_a, "bits"_a.noconvert(), "gumbel"_a.noconvert())
      .def(
          "read",
          [](const Kernels& self, Vector<const float> data, int streams, int prefetch_bytes, int threads) {
            require_threads(threads);
            require(streams > 0 && prefetch_bytes >= 0, "streams must be positive");
            const nb::gil_scoped_release release;
            const std::size_t share = data.size() / threads;
            Work work(threads);
            work.each(threads, [&](int part, int) { self.read(data.data() + share * part, share, streams, prefetch_bytes); });
            work.run();
          },
          "data"_a.noconvert(), "streams"_a, "prefetch_bytes"_a, "threads"_a);
  module.def("supported_variants", &supported_variants, nb::rv_policy::reference);
}

}  // namespace

NB_MODULE(_kernels, module) {
  nb::set_leak_warnings(false);  // an engine that is still open at exit is no fault
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("ROW_PADDING") = kGroup;
  nb::enum_<Format>(module, "Format")
      .value("float32", Format::float32)
      .value("bfloat16", Format::bfloat16)
      .value("exact_bfloat16", Format::exact_bfloat16)
      .value("float16", Format::float16)
      .value("int8", Format::int8)
      .value("int4", Format::int4)
      .value("int16", Format::int16);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("clamped_silu", Activation::clamped_silu)
      .value("sigmoid", Activation::sigmoid)
      .value("identity", Activation::identity);
  nb::enum_<Projections>(module, "Projections")
      .value("keys_and_values", Projections::keys_and_values)
      .value("keys_as_values", Projections::keys_as_values)
      .value("none", Projections::none);
  bind_variant(module);
  bind_matrices(module);
  bind_store(module);
  bind_states(module);
  bind_program(module);
}
