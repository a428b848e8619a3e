// Checks a batch from Python, and works out what each of its rows attends to.
#pragma once

#include <optional>
#include <vector>

#include "kv_store.h"
#include "state_store.h"

namespace sooner {

// As backends/base.py describes it.
struct Segment {
  std::vector<std::int32_t> pages;
  int start;
  std::vector<std::int32_t> tokens, parents;
  int outputs;
  std::vector<std::int32_t> window_pages;
  bool is_long;
  std::optional<StateUse> state = {};
};

struct Batch {
  // Rows point into `segments`, which must outlive the batch.
  Batch(const std::vector<Segment>& segments, int vocabulary, const KvStore& store);
  Batch(const Batch&) = delete;

  // Cuts each segment's queries into blocks, small enough to give every thread work.
  std::vector<QueryBlock> query_blocks(int group, int kv_heads, bool of_outputs, int threads) const;

  std::vector<Row> rows, outputs;
  std::vector<int> output_rows;
  int longest = 0;  // the most slots that any segment uses

 private:
  void add(const Segment& segment, std::vector<std::size_t>& scattered_offsets);

  std::vector<int> segment_rows_, segment_outputs_;
  std::vector<std::int32_t> scattered_;
};

}  // namespace sooner
