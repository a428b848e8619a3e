// Checks a batch from Python, and works out what each of its rows attends to.
#pragma once

#include <vector>

#include "kernels.h"

namespace sooner {

// As backends/base.py describes it.
struct Segment {
  std::vector<std::int32_t> pages;
  int start;
  std::vector<std::int32_t> tokens, parents;
  int outputs;
};

struct Batch {
  // Rows point into `segments`, which must outlive the batch.
  Batch(const std::vector<Segment>& segments, int vocabulary, int page_count);
  Batch(const Batch&) = delete;

  // Cuts each segment's queries into blocks, small enough to give every thread work.
  std::vector<QueryBlock> query_blocks(int group, int kv_heads, int threads) const;

  std::vector<Row> rows;
  std::vector<int> output_rows;
  int longest = 0;  // the most slots that any segment uses

 private:
  void add(const Segment& segment, std::vector<std::size_t>& scattered_offsets);

  std::vector<int> segment_rows_;
  std::vector<std::int32_t> scattered_;
};

}  // namespace sooner
