#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "chain_table.h"

namespace sooner::suffix {

using Token = int32_t;
using Tokens = std::span<const Token>;

// The context lengths that have a table. Lengths between and beyond them are found by comparing tokens.
inline constexpr std::array<size_t, 5> kOrders = {1, 2, 4, 8, 16};
inline constexpr size_t kMaxMatch = 128;

using ContextKeys = std::array<uint32_t, kOrders.size()>;

// A hash of the end of `context` for each order. A context shorter than an order is hashed whole, so that it
// meets only contexts that begin their text in the same way.
inline ContextKeys context_keys(Tokens context, uint64_t partition) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  ContextKeys keys;
  uint64_t hash = partition ^ kGoldenRatio;
  size_t hashed = 0;
  for (size_t level = 0; level < kOrders.size(); ++level) {
    for (; hashed < std::min(kOrders[level], context.size()); ++hashed) {
      hash = (std::rotl(hash, 29) ^ static_cast<uint32_t>(context[context.size() - 1 - hashed])) * kGoldenRatio;
    }
    keys[level] = static_cast<uint32_t>(((hash ^ (hash >> 32)) * kGoldenRatio) >> 32);
  }
  return keys;
}

// How many tokens the two texts share at their ends, up to kMaxMatch.
inline size_t match_length(Tokens a, Tokens b) {
  const size_t limit = std::min({a.size(), b.size(), kMaxMatch});
  size_t length = 0;
#ifdef __SSE2__
  // Eight at a time: most matches end within the first eight, and then no branch depends on where.
  for (; length + 8 <= limit; length += 8) {
    const auto* from_a = reinterpret_cast<const __m128i*>(a.last(length + 8).data());
    const auto* from_b = reinterpret_cast<const __m128i*>(b.last(length + 8).data());
    const __m128i earlier = _mm_cmpeq_epi32(_mm_loadu_si128(from_a), _mm_loadu_si128(from_b));
    const __m128i later = _mm_cmpeq_epi32(_mm_loadu_si128(from_a + 1), _mm_loadu_si128(from_b + 1));
    const auto two_bits_each = static_cast<uint16_t>(_mm_movemask_epi8(_mm_packs_epi32(earlier, later)));
    if (two_bits_each != UINT16_MAX) return length + std::countl_one(two_bits_each) / 2;
  }
#endif
  return std::mismatch(a.rbegin() + length, a.rbegin() + limit, b.rbegin() + length).first - a.rbegin();
}

// Files each token of a text under the contexts that precede it. Keys can collide: callers compare the tokens.
class ContextTables {
 public:
  explicit ContextTables(std::pmr::memory_resource* memory)
      : tables_{ChainTable(memory), ChainTable(memory), ChainTable(memory), ChainTable(memory), ChainTable(memory)} {}

  size_t size() const { return tables_.front().size(); }
  const ChainTable& operator[](size_t level) const { return tables_[level]; }

  // A look-up's keys are mostly recent, and so lead their buckets: two stages reach them.
  void prefetch_look_up(const ContextKeys& keys) const { prefetch({&keys, 1}, 2); }

  // Runs each stage for many contexts before the next, so that no stage waits for the one before it.
  void prefetch(std::span<const ContextKeys> run, int stages = ChainTable::kPrefetchStages) const {
    for (int stage = 0; stage < stages; ++stage) {
      for (const ContextKeys& keys : run) {
        for (size_t level = 0; level < keys.size(); ++level) tables_[level].prefetch(keys[level], stage);
      }
    }
  }

  void push_back(const ContextKeys& keys) {
    for (size_t level = 0; level < keys.size(); ++level) tables_[level].push_back(keys[level]);
  }

  void pop_front() {
    for (ChainTable& table : tables_) table.pop_front();
  }

 private:
  std::array<ChainTable, kOrders.size()> tables_;
};

}  // namespace sooner::suffix
