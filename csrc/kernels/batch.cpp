#include "batch.h"

#include <algorithm>

#include "require.h"

namespace sooner {
namespace {

constexpr std::size_t kMaxRows = 1 << 16;

bool all_below(const std::vector<std::int32_t>& values, int limit) {
  return std::all_of(values.begin(), values.end(), [&](int value) { return value >= 0 && value < limit; });
}

const std::vector<std::int32_t>& pages_of(const Segment& segment, bool windowed) {
  return windowed && !segment.window_pages.empty() ? segment.window_pages : segment.pages;
}

void check(const Segment& segment, int vocabulary, const KvStore& store) {
  const std::size_t tail = segment.parents.size();
  require(!segment.tokens.empty() && segment.tokens.size() <= tail, "a segment needs tokens, and a parent for each");
  require(segment.outputs >= 0 && std::size_t(segment.outputs) <= segment.tokens.size(), "outputs exceed the tokens");
  require(segment.start >= 0 && segment.start + tail <= kMaxDimension, "a segment's start is out of range");
  require(all_below(segment.tokens, vocabulary), "a token id is outside the vocabulary");
  for (const bool windowed : {false, true}) {
    const auto& pages = pages_of(segment, windowed);
    require(segment.start + tail <= pages.size() * kPageTokens, "a segment has too few pages");
    require(all_below(pages, store.page_count(windowed)), "a page is outside the cache");
  }
  for (std::size_t node = 0; node < tail; ++node) {
    require(segment.parents[node] >= -1 && segment.parents[node] < int(node), "a parent does not precede its child");
  }
}

}  // namespace

Batch::Batch(const std::vector<Segment>& segments, int vocabulary, const KvStore& store) {
  require(!segments.empty(), "the batch is empty");
  std::vector<std::size_t> scattered_offsets;
  for (const Segment& segment : segments) {
    check(segment, vocabulary, store);
    require(rows.size() + segment.tokens.size() <= kMaxRows, "the batch has too many rows");
    add(segment, scattered_offsets);
  }
  for (std::size_t row = 0; row < rows.size(); ++row) rows[row].scattered = scattered_.data() + scattered_offsets[row];
  for (const int row : output_rows) outputs.push_back(rows[row]);
}

void Batch::add(const Segment& segment, std::vector<std::size_t>& scattered_offsets) {
  const auto& parents = segment.parents;
  const int tail = int(parents.size()), count = int(segment.tokens.size());
  int chained = 0;  // nodes that simply continue the cached text
  while (chained < tail && parents[chained] == chained - 1) ++chained;

  for (int node = tail - count; node < tail; ++node) {
    const std::size_t offset = scattered_.size();
    int ancestor = node;
    for (; ancestor >= chained; ancestor = parents[ancestor]) scattered_.push_back(segment.start + ancestor);
    std::reverse(scattered_.begin() + offset, scattered_.end());
    const int in_order = segment.start + ancestor + 1;
    const int position = in_order + int(scattered_.size() - offset) - 1;
    if (node >= tail - segment.outputs) output_rows.push_back(int(rows.size()));
    rows.push_back({segment.tokens[node - (tail - count)], position, segment.start + node, in_order,
                    segment.start + tail - 1, nullptr, segment.pages.data(), pages_of(segment, true).data(),
                    segment.is_long});
    scattered_offsets.push_back(offset);
  }
  segment_rows_.push_back(count);
  if (segment.outputs) segment_outputs_.push_back(segment.outputs);
  longest = std::max(longest, segment.start + tail);
}

std::vector<QueryBlock> Batch::query_blocks(int group, int kv_heads, bool of_outputs, int threads) const {
  const int most = std::clamp(int((of_outputs ? outputs : rows).size()) * group * kv_heads / threads, 1, kBlockQueries);
  std::vector<QueryBlock> blocks;
  int first = 0;
  for (const int row_count : of_outputs ? segment_outputs_ : segment_rows_) {
    const int queries = row_count * group, size = divide_up(queries, divide_up(queries, most));
    for (int done = 0; done < queries; done += size) blocks.push_back({first + done, std::min(size, queries - done)});
    first += queries;
  }
  return blocks;
}

}  // namespace sooner
