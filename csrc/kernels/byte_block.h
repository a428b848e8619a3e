// What a few queries do with one block of a cache in int8. They score its keys, round their weights to bytes with one
// scale, and add the values' exact integer sum to their floats.
#pragma once

#include "attention.h"
#include "byte_rounding.h"

namespace sooner::SOONER_VARIANT {

constexpr int kByteTileQueries = ByteDot::kIsWide ? 6 : 4;  // narrow sums need twice the keys or values in registers

// A bit for each position of a block.
using Seen = std::uint64_t;
constexpr Seen kAllSeen = ~Seen{};

SOONER_INLINE Seen seen_before(int end, int block) {
  const int count = end - block * kBlockTokens;
  return count >= kBlockTokens ? kAllSeen : (Seen{1} << larger(count, 0)) - 1;
}
SOONER_INLINE Seen seen_within(Range positions, int block) {
  return seen_before(positions.end, block) & ~seen_before(positions.begin, block);
}

// Those of a block's pages in which something is seen. The last one stands for any past the end.
struct PageBlock {
  std::byte* pages[kBlockPages];
  int firsts[kBlockPages];  // the positions at which they begin, within the block
  int count = 0, width;

  PageBlock(const HeadCache<std::byte>& cache, int block, Seen seen) : width(cache.value_width) {
    for (int first = 0; first < kBlockTokens; first += kPageTokens) {
      if (std::uint16_t(seen >> first))
        firsts[count] = first, pages[count++] = cache.page(block * kBlockTokens + first);
    }
    for (int page = count; page < kBlockPages; ++page) pages[page] = count ? pages[count - 1] : cache.first_page;
  }
  BytePage operator[](int page) const { return {pages[page], width}; }
};

// Fetches the next block at the pace of the work on this one, which is counted in products of 16 by 16.
class BlockFetcher {
 public:
  BlockFetcher(const PageBlock& next, int page_bytes, int pace)
      : next_(next), page_bytes_(next.count ? page_bytes : 0), pace_(pace) {}

  static int pace_for(int page_bytes, int work) { return divide_up(page_bytes * kFraction, work); }
  SOONER_INLINE void advance(int work) { fetch_until(smaller((due_ += work * pace_) / kFraction, page_bytes_)); }
  void finish() { fetch_until(page_bytes_); }

 private:
  static constexpr int kFraction = 16;

  SOONER_INLINE void fetch_until(int end) {
    int done = done_;
    for (; done < end; done += 64) {
      SOONER_UNROLL for (int page = 0; page < kBlockPages; ++page) __builtin_prefetch(next_.pages[page] + done, 0, 2);
    }
    done_ = done;
  }

  PageBlock next_;
  int page_bytes_, pace_, due_ = 0, done_ = 0;
};

// One query on its way through the blocks. Scores are in powers of two.
struct alignas(64) Reader {
  float scores[kBlockTokens];  // of this block's pages, and then their weights
  std::uint8_t weights[kBlockTokens];
  float totals[kPageTokens];  // of the chances, by position modulo 16
  Ints quartets;              // the largest sums of weights that meet in 16 bits
  ByteQuery query;
  float* sums;
  float top;   // the highest score so far, which has a chance of 1
  float step;  // of `weights`
  std::int32_t correction;  // for the values' offset
  Seen seen;
};

// Adds 16 products to each lane: `column(word, v)` has four factors for each lane, and `row(word, q)` four for all.
template <bool RowsAreSigned, int Queries, int Vectors, class ColumnAt, class RowAt>
SOONER_INLINE void add_products(Ints (&dots)[Queries][Vectors], ColumnAt column, RowAt row) {
  constexpr int kTogether = ByteDot::kIsWide ? 1 : 2;  // words, which then lie two apart
  SOONER_UNROLL for (int word = 0; word < 4 / kTogether; ++word) {
    Ints columns[kTogether][Vectors];
    SOONER_UNROLL for (int i = 0; i < kTogether * Vectors; ++i) {
      columns[i / Vectors][i % Vectors] = read<Ints>(column(word + i / Vectors * 2, i % Vectors));
    }
    SOONER_UNROLL for (int q = 0; q < Queries; ++q) {
      Ints rows[kTogether];
      SOONER_UNROLL for (int i = 0; i < kTogether; ++i) rows[i] = ByteDot::word(row(word + 2 * i, q));
      SOONER_UNROLL for (int v = 0; v < Vectors; ++v) {
        Ints sum = ByteDot::kIsWide ? dots[q][v] : Ints{};
        SOONER_UNROLL for (int i = 0; i < kTogether; ++i) {
          sum = (RowsAreSigned ? ByteDot::add : ByteDot::add_unsigned)(sum, columns[i][v], rows[i]);
        }
        dots[q][v] = ByteDot::kIsWide ? sum : dots[q][v] + ByteDot::widen(sum);
        pin(dots[q][v]);
      }
    }
  }
}

template <int Queries>
[[gnu::noinline]] void score_block(const PageBlock& block, Reader* readers, BlockFetcher& fetcher) {
  constexpr int kPages = kTileVectors / kPageVectors;
  for (int first = 0; first < block.count; first += kPages) {
    fetcher.advance(Queries * kPages * block.width / 16);
    Ints dots[Queries][kTileVectors];
    SOONER_UNROLL for (int q = 0; q < Queries; ++q) {
      SOONER_UNROLL for (int v = 0; v < kTileVectors; ++v) dots[q][v] = Ints{} + readers[q].query.correction;
    }
    std::ptrdiff_t d = 0;
    do {
      add_products<true>(
          dots,
          [&](int word, int v) {
            return block[first + v / kPageVectors].key_word(word, v % kPageVectors * kLanes) + d * kPageTokens;
          },
          [&](int word, int q) { return readers[q].query.bytes + d + 4 * word; });
    } while ((d += 16) < block.width);
    SOONER_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Floats scales = load(block[first + v / kPageVectors].key_scales() + v % kPageVectors * kLanes);
      SOONER_UNROLL for (int q = 0; q < Queries; ++q) {
        store(readers[q].scores + first * kPageTokens + v * kLanes,
              to_floats(dots[q][v]) * scales * readers[q].query.scale);
      }
    }
  }
}

// Right to three parts in a million, for x up to 0. It stops at 2^-60, short of slow subnormals. NaN stays NaN.
SOONER_INLINE Floats power_of_two(Floats x) {
  Ints lowest = Ints(splat(-60.0f));
  pin(lowest);  // Against a constant, GCC 12 compares and blends.
  x = larger(x, Floats(lowest));
  const Floats shifted = x + (kRoundingShift + 127.0f), rest = x - (shifted - (kRoundingShift + 127.0f));
  Floats series = splat(0.00957010f);
  for (const float term : {0.05591786f, 0.24024745f, 0.69312181f, 0.99999925f}) series = series * rest + term;
  return series * Floats(Bits(shifted) << 23);
}

inline void raise_top(Reader& reader, float top, int width) {
  const Floats factor = power_of_two(splat(reader.top - top));
  for (int i = 0; i < kPageTokens; i += kLanes) store(reader.totals + i, load(reader.totals + i) * factor);
  for (int d = 0; d < width; d += kLanes) store(reader.sums + d, load(reader.sums + d) * factor);
  reader.top = top;
}

// Turns scores into chances times the values' scales. Slots that are not seen may hold anything, and get 0.
template <bool SeesAll>
SOONER_INLINE void weigh_block(const PageBlock& block, Reader& reader) {
  const int count = SeesAll ? kBlockPages : block.count;
  const auto if_seen = [&](int page, int v, Floats value, float otherwise) {
    if constexpr (SeesAll) return value;
    const auto bits = std::int32_t(std::uint16_t(reader.seen >> (block.firsts[page] + v * kLanes)));
    return ((Ints{} + bits) >> lane_indices() & 1) != 0 ? value : splat(otherwise);
  };
  Floats highest = splat(-kInfinity);
  SOONER_UNROLL for (int page = 0; page < count; ++page) {
    SOONER_UNROLL for (int v = 0; v < kPageVectors; ++v) {
      highest = larger(highest, if_seen(page, v, load(reader.scores + page * kPageTokens + v * kLanes), -kInfinity));
    }
  }
  if (lanes_at_least(highest, splat(reader.top))) raise_top(reader, largest_of(highest), block.width);

  const Floats top = splat(reader.top);
  Floats totals[kPageVectors];
  SOONER_UNROLL for (int v = 0; v < kPageVectors; ++v) totals[v] = load(reader.totals + v * kLanes);
  Ints largest{};
  SOONER_UNROLL for (int page = 0; page < count; ++page) {
    Floats weights[kPageVectors];
    SOONER_UNROLL for (int v = 0; v < kPageVectors; ++v) {
      float* at = reader.scores + page * kPageTokens + v * kLanes;
      const Floats chances = power_of_two(load(at) - top);
      totals[v] += if_seen(page, v, chances, 0.0f);
      store(at, weights[v] = if_seen(page, v, chances * load(block[page].value_scales() + v * kLanes), 0.0f));
    }
    largest = larger(largest, quartet_sums(weights));
  }
  SOONER_UNROLL for (int v = 0; v < kPageVectors; ++v) store(reader.totals + v * kLanes, totals[v]);
  reader.quartets = largest;
}

template <int Queries>
[[gnu::noinline]] void add_block(const PageBlock& block, const Reader* readers, BlockFetcher& fetcher) {
  const auto add_span = [&]<int Vectors>(int d) {
    fetcher.advance(Queries * kBlockPages * Vectors / kPageVectors);
    Ints dots[Queries][Vectors];
    SOONER_UNROLL for (int q = 0; q < Queries; ++q) {
      SOONER_UNROLL for (Ints& dot : dots[q]) dot = Ints{} + (kValueOffset ? readers[q].correction : 0);
    }
    int page = 0;
    do {
      add_products<false>(
          dots, [&](int word, int v) { return block[page].value_word(word, d) + 4 * v * kLanes; },
          [&](int word, int q) { return readers[q].weights + page * kPageTokens + 4 * word; });
    } while (++page < block.count);
    SOONER_UNROLL for (int q = 0; q < Queries; ++q) {
      float* sums = readers[q].sums + d;
      const Floats step = splat(readers[q].step);
      SOONER_UNROLL for (int v = 0; v < Vectors; ++v) {
        store(sums + v * kLanes, load(sums + v * kLanes) + to_floats(dots[q][v]) * step);
      }
    }
  };
  constexpr int kSpan = kTileVectors * kLanes;
  int d = 0;
  for (; d + kSpan <= block.width; d += kSpan) add_span.template operator()<kTileVectors>(d);
  for (; kSpan > 16 && d < block.width; d += 16) add_span.template operator()<kPageVectors>(d);
}

inline void read_block(const PageBlock& block, Reader* readers, int count, BlockFetcher& fetcher) {
  for_each_tile<kByteTileQueries>(readers, count,
                                  [&](auto size, Reader* tile) { score_block<size>(block, tile, fetcher); });
  for (Reader* reader = readers; reader < readers + count; ++reader) {
    fetcher.advance(kBlockPages * block.width / 16);
    reader->seen == kAllSeen ? weigh_block<true>(block, *reader) : weigh_block<false>(block, *reader);
  }
  // Separate loops let one query's work fill another's waits. Rounded, a quartet sums to at most 257, so its products
  // with values fit 16 bits.
  for (int q = 0; q < count; ++q) readers[q].step = largest_lane(readers[q].quartets) * (1.0f / 255);
  for (Reader* reader = readers; reader < readers + count; ++reader) {
    const Floats inverse = splat(reciprocal_or_zero(reader->step));
    Bits total{};
    for (int i = 0, end = block.count * kPageTokens; i < end; i += kLanes) {
      const Floats weights = load(reader->scores + i) * inverse;
      store_rounded(reader->weights + i, weights);
      total += Bits(nearest_ints(weights));
    }
    if (kValueOffset) reader->correction = sum_of(total) * -kValueOffset;
  }
  for_each_tile<kByteTileQueries>(readers, count,
                                  [&](auto size, Reader* tile) { add_block<size>(block, tile, fetcher); });
}

}  // namespace sooner::SOONER_VARIANT
