#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <stdexcept>

#include "index.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace sooner::suffix;

namespace {

template <typename T>
using Array = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using FlatSequences = std::pair<Array<Token>, Array<int64_t>>;

// Arguments are copied before they are checked, so that no other thread can change them in between.
template <typename T>
std::vector<T> copy(const Array<T>& array) {
  return {array.data(), array.data() + array.size()};
}

Sequences copy(const FlatSequences& flat) { return {copy(flat.first), copy(flat.second)}; }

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

void start(Index& index, int64_t id, const Array<Token>& prompt, uint64_t partition, bool lazy, bool removable) {
  without_gil([&] { index.start(id, copy(prompt), {partition, lazy, removable}); });
}

void extend(Index& index, const Array<int64_t>& ids, const FlatSequences& tokens) {
  without_gil([&] { index.extend(copy(ids), copy(tokens)); });
}

void add_responses(Index& index, const FlatSequences& tokens, const Array<uint64_t>& partitions) {
  without_gil([&] { index.add_responses({copy(tokens), copy(partitions)}); });
}

nb::tuple draft(Index& index, const Array<int64_t>& ids, const Array<int32_t>& max_nodes,
                const Array<int32_t>& max_depth, const Array<double>& min_prob, const Array<double>& node_cost,
                bool branch, const std::optional<FlatSequences>& new_tokens,
                const std::optional<FlatSequences>& contexts) {
  for (const size_t count : {max_nodes.size(), max_depth.size(), min_prob.size(), node_cost.size()}) {
    if (count != ids.size()) throw std::invalid_argument("each request needs its limits");
  }
  Drafts drafts = without_gil([&] {
    DraftQuery query{copy(ids), {}, {}, {}};
    for (size_t i = 0; i < ids.size(); ++i) {
      query.limits.push_back({max_nodes(i), max_depth(i), min_prob(i), node_cost(i), branch});
    }
    if (new_tokens) query.new_tokens = copy(*new_tokens);
    if (contexts) query.contexts = copy(*contexts);
    return index.draft(std::move(query));
  });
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
      .def("start", &start, "id"_a, "prompt"_a.noconvert(), "partition"_a, "lazy"_a, "removable"_a)
      .def("extend", &extend, "ids"_a.noconvert(), "tokens"_a.noconvert())
      .def("stop", &Index::stop, "id"_a, ReleaseGil())
      .def("forget", &Index::forget, "id"_a, ReleaseGil())
      .def("add_responses", &add_responses, "tokens"_a.noconvert(), "partitions"_a.noconvert())
      .def("draft", &draft, "ids"_a.noconvert(), "max_nodes"_a.noconvert(), "max_depth"_a.noconvert(),
           "min_prob"_a.noconvert(), "node_cost"_a.noconvert(), "branch"_a,
           "new_tokens"_a.noconvert().none(), "contexts"_a.noconvert().none())
      .def("responses", &responses)
      .def("shared_tokens", &Index::shared_tokens, ReleaseGil())
      .def("run_in_background", &Index::run_in_background, ReleaseGil())
      .def("flush", &Index::flush, ReleaseGil())
      .def("close", &Index::close, ReleaseGil());
}
