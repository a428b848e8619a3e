// Attention to a cache in int8, with integer products.
//
// A query takes its text in blocks of 64 positions. Where a tree has scattered a block's slots, they are first copied
// to their positions, so every sum is that of plain decoding.
#pragma once

#include "byte_block.h"

namespace sooner::SOONER_VARIANT {

// Replaces the pages that lack some of a row's ancestors by copies in `room` that have them.
inline void gather(PageBlock& block, int first_position, const HeadCache<std::byte>& cache, const Row& row,
                   std::byte* room, int page_bytes) {
  for (int page = 0; page < block.count; ++page) {
    const int begin = first_position + block.firsts[page], end = smaller(begin + kPageTokens, row.position + 1);
    if (end <= row.in_order) continue;
    block.pages[page] = static_cast<std::byte*>(std::memcpy(room + page * page_bytes, block.pages[page], page_bytes));
    for (int position = larger(begin, row.in_order); position < end; ++position) {
      const int slot = slot_of(row, position);
      block[page].copy_slot(position - begin, {cache.page(slot), block.width}, slot % kPageTokens);
    }
  }
}

inline void write_byte_cache(const Attention& op, Range items) {
  write_cache(op, items, [&](int head, const Row& row, const float* key, const float* value) {
    const HeadCache<std::byte> cache(op.cache, head, row);
    write_slot({cache.page(row.slot), cache.value_width}, row.slot % kPageTokens, key, value, cache.head_dim,
               op.scratch + cache.value_width);
  });
}

// With `chosen`, which has an entry for each block, the queries see nothing else.
inline void attend_to_bytes(const Attention& op, int head, QueryBlock own, const Seen* chosen) {
  constexpr float kLog2E = 1.44269504f;
  const int width = op.cache.value_width(), page_bytes = int(op.cache.head_bytes()), count = own.count;
  with_queries(op, head, own, width, [&](Query* queries) {
    const HeadCache<std::byte> cache(op.cache, head, queries[0].row);
    const auto range_of = [&](int q) { return Range{queries[q].first_position, queries[q].row.position + 1}; };
    Range all = range_of(0);
    for (int q = 1; q < count; ++q) all = {smaller(all.begin, range_of(q).begin), larger(all.end, range_of(q).end)};
    const int end = divide_up(all.end, kBlockTokens);
    const auto wanted = [&](int block) { return block < end && chosen ? chosen[block] : seen_within(all, block); };
    const auto first_from = [&](int block) {
      while (block < end && !wanted(block)) ++block;
      return block;
    };
    int block = first_from(all.begin / kBlockTokens);
    BlockFetcher({cache, block, wanted(block)}, page_bytes, 0).finish();

    Reader readers[kBlockQueries];
    for (int q = 0; q < count; ++q) {
      Reader& reader = readers[q];
      reader.query = round_query(queries[q].scores, queries[q].vector, cache.head_dim, width);
      reader.query.scale *= kLog2E;
      reader.sums = queries[q].sums;
      reader.top = queries[q].sink ? *queries[q].sink * kLog2E : -kInfinity;
      std::memset(reader.totals, 0, sizeof reader.totals);
      reader.totals[0] = queries[q].sink ? 1.0f : 0.0f;
    }

    auto* room = reinterpret_cast<std::byte*>(op.scratch + kBlockQueries * 2 * width);
    const int pace = BlockFetcher::pace_for(page_bytes, 3 * count * kBlockPages * width / 16);
    for (int next; block < end; block = next) {
      next = first_from(block + 1);
      BlockFetcher fetcher({cache, next, wanted(next)}, page_bytes, pace);
      for (int q = 0; q < count; ++q) readers[q].seen = seen_within(range_of(q), block) & wanted(block);
      // Neighbours go together if they find the block in the same slots.
      const auto path_of = [&](int q) {
        return readers[q].seen & ~seen_before(queries[q].row.in_order, block) ? queries[q].row.scattered : nullptr;
      };
      for (int first = 0, last; first < count; first = last) {
        last = first + 1;
        Seen seen = readers[first].seen;
        if (!seen) continue;
        while (last < count && readers[last].seen && path_of(last) == path_of(first)) seen |= readers[last++].seen;
        PageBlock pages(cache, block, seen);
        if (path_of(first)) gather(pages, block * kBlockTokens, cache, queries[first].row, room, page_bytes);
        read_block(pages, readers + first, last - first, fetcher);
      }
      fetcher.finish();
    }

    for (int q = 0; q < count; ++q) {
      float* totals = readers[q].totals;
      for (int half = kPageTokens / 2; half; half /= 2) {
        for (int i = 0; i < half; ++i) totals[i] += totals[i + half];
      }
      mix_channels(queries[q].sums, queries[q].sums, width, width);
      queries[q].total = totals[0] * float(mixing_span(width));
    }
  });
}

}  // namespace sooner::SOONER_VARIANT
