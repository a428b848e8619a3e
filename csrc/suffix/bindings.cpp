#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <memory>
#include <stdexcept>
#include <string_view>

#include "index.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace sooner::suffix;

namespace {

// A flat array of T, read through the buffer protocol: importing an ndarray costs more than a small update does.
// It is copied before it is checked, so that no other thread can change it in between.
template <typename T>
std::vector<T> copy(nb::handle array) {
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) throw nb::python_error();
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&view, PyBuffer_Release);
  const std::string_view formats = std::is_floating_point_v<T> ? "d" : std::is_signed_v<T> ? "ilq" : "ILQ";
  const char format = std::string_view(view.format).back();
  const bool is_of_type = view.itemsize == sizeof(T) && formats.find(format) != formats.npos;
  if (view.ndim != 1 || !is_of_type) throw nb::type_error("an array has the wrong shape or type");
  std::vector<T> values(view.len / sizeof(T));
  std::copy_n(static_cast<const char*>(view.buf), view.len, reinterpret_cast<char*>(values.data()));
  return values;
}

using FlatSequences = std::pair<nb::object, nb::object>;

Sequences copy(const FlatSequences& flat) { return {copy<Token>(flat.first), copy<int64_t>(flat.second)}; }

template <typename T>
nb::ndarray<nb::numpy, T> to_numpy(std::vector<T>&& values) {
  auto* kept = new std::vector<T>(std::move(values));
  const nb::capsule owner(kept, [](void* pointer) noexcept { delete static_cast<std::vector<T>*>(pointer); });
  return {kept->data(), {kept->size()}, owner};
}

template <typename Work>
auto without_gil(Work work) {
  const nb::gil_scoped_release released;
  return work();
}

void start(Index& index, int64_t id, nb::handle prompt, uint64_t partition, bool lazy, bool removable) {
  std::vector<Token> tokens = copy<Token>(prompt);
  without_gil([&] { index.start(id, std::move(tokens), {partition, lazy, removable}); });
}

void extend(Index& index, nb::handle ids, const FlatSequences& tokens) {
  std::vector<int64_t> requests = copy<int64_t>(ids);
  Sequences sequences = copy(tokens);
  without_gil([&] { index.extend(std::move(requests), std::move(sequences)); });
}

void add_responses(Index& index, const FlatSequences& tokens, nb::handle partitions) {
  Responses responses{copy(tokens), copy<uint64_t>(partitions)};
  without_gil([&] { index.add_responses(std::move(responses)); });
}

nb::tuple draft(Index& index, nb::handle ids, nb::handle max_nodes, nb::handle max_depth, nb::handle min_prob,
                nb::handle node_cost, bool branch, const std::optional<FlatSequences>& new_tokens,
                const std::optional<FlatSequences>& contexts) {
  DraftQuery query{copy<int64_t>(ids), {}, {}, {}};
  const auto nodes = copy<int32_t>(max_nodes), depths = copy<int32_t>(max_depth);
  const auto probs = copy<double>(min_prob), costs = copy<double>(node_cost);
  for (const size_t count : {nodes.size(), depths.size(), probs.size(), costs.size()}) {
    if (count != query.ids.size()) throw std::invalid_argument("each request needs its limits");
  }
  for (size_t i = 0; i < nodes.size(); ++i) query.limits.push_back({nodes[i], depths[i], probs[i], costs[i], branch});
  if (new_tokens) query.new_tokens = copy(*new_tokens);
  if (contexts) query.contexts = copy(*contexts);
  Drafts drafts = without_gil([&] { return index.draft(std::move(query)); });
  return nb::make_tuple(to_numpy(std::move(drafts.tokens)), to_numpy(std::move(drafts.parents)),
                        to_numpy(std::move(drafts.probs)), to_numpy(std::move(drafts.offsets)),
                        to_numpy(std::move(drafts.match_lengths)));
}

nb::tuple responses(Index& index) {
  Responses stored = without_gil([&] { return index.responses(); });
  return nb::make_tuple(to_numpy(std::move(stored.sequences.tokens)), to_numpy(std::move(stored.sequences.offsets)),
                        to_numpy(std::move(stored.partitions)));
}

}  // namespace

NB_MODULE(_suffix, module) {
  using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;
  module.attr("MAX_TOKENS") = ChainTable::kMaxSize;
  module.attr("MAX_NODES") = Index::kMaxNodes;
  module.attr("MAX_MATCH") = kMaxMatch;
  nb::class_<Index>(module, "Index")
      .def(nb::init<size_t>(), "max_tokens"_a)
      .def("start", &start, "id"_a, "prompt"_a, "partition"_a, "lazy"_a, "removable"_a)
      .def("extend", &extend, "ids"_a, "tokens"_a)
      .def("stop", &Index::stop, "id"_a, ReleaseGil())
      .def("forget", &Index::forget, "id"_a, ReleaseGil())
      .def("add_responses", &add_responses, "tokens"_a, "partitions"_a)
      .def("draft", &draft, "ids"_a, "max_nodes"_a, "max_depth"_a, "min_prob"_a, "node_cost"_a, "branch"_a,
           "new_tokens"_a.none(), "contexts"_a.none())
      .def("responses", &responses)
      .def("shared_tokens", &Index::shared_tokens, ReleaseGil())
      .def("run_in_background", &Index::run_in_background, ReleaseGil())
      .def("flush", &Index::flush, ReleaseGil())
      .def("close", &Index::close, ReleaseGil());
}
