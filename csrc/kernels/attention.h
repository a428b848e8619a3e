// Paged attention for chunks, chains and trees.
//
// A score depends on one query and one key, so it is computed wherever the key is stored and then moved to the
// key's position. Every sum over keys then runs in position order, as it would in plain decoding.
#pragma once

#include "functions.h"

namespace sooner::SOONER_VARIANT {

constexpr int kTileQueries = 6;
constexpr int kTileVectors = kLanes == 8 ? 2 : 4;
constexpr int kValueRun = 64;  // slots whose values stay in L1 while every tile of queries uses them
constexpr int kKeyLead = 64;   // slots by which fetching runs ahead of scoring

// Few queries take a wider tile, so that there are enough sums to keep the multipliers busy.
constexpr int tile_vectors(int queries) { return kLanes != 8 ? kTileVectors : queries == 1 ? 8 : queries <= 3 ? 4 : 2; }

// `to` may be `from`. Without `norm`, it only copies.
inline void normalise(float* to, const float* from, int head_dim, const float* norm, float epsilon) {
  if (!norm && to == from) return;
  const float scale = norm ? inverse_rms(from, head_dim, epsilon) : 1.0f;
  for (int d = 0; d < head_dim; ++d) to[d] = norm ? from[d] * scale * norm[d] : from[d];
}

inline void rotate(float* head, Activations rotations, int row) {
  const int half = rotations.width / 2;
  const float* rotation = rotations.row(row);
  for (int d = 0; d < half; ++d) {
    const float first = head[d], second = head[half + d], cosine = rotation[d], sine = rotation[half + d];
    head[d] = first * cosine - second * sine;
    head[half + d] = second * cosine + first * sine;
  }
}

// One KV head of one layer, through one request's page table.
template <class Element>
struct HeadCache {
  Element* first_page;
  std::ptrdiff_t page_stride;
  const std::int32_t* pages;
  int head_dim, value_width;

  HeadCache(const KvLayout& layout, int head, const Row& row)
      : first_page(layout.keys<Element>(0, head)),
        page_stride(layout.page_bytes / sizeof(Element)),
        pages(layout.is_windowed ? row.window_pages : row.pages),
        head_dim(layout.head_dim),
        value_width(layout.value_width()) {}

  Element* page(unsigned slot) const { return first_page + pages[slot / kPageTokens] * page_stride; }
  // Successive dimensions of a key are kPageTokens apart.
  Element* key(unsigned slot) const { return page(slot) + slot % kPageTokens; }
  Element* value(unsigned slot) const { return page(slot) + kPageTokens * head_dim + slot % kPageTokens * value_width; }

  void set_key(int slot, const float* from) const {
    for (int d = 0; d < head_dim; d += kLanes) {
      Element rounded[kLanes], *to = key(slot) + d * kPageTokens;
      store(rounded, load_some(from + d, head_dim - d, 0.0f));
      for (int lane = 0; lane < smaller(kLanes, head_dim - d); ++lane) to[lane * kPageTokens] = rounded[lane];
    }
  }
  void set_value(int slot, const float* from) const {
    for (int d = 0; d < head_dim; d += kLanes) store(value(slot) + d, load_some(from + d, head_dim - d, 0.0f));
  }
};

inline int slot_of(const Row& row, int position) {
  return position < row.in_order ? position : row.scattered[position - row.in_order];
}

// Readies the queries in place, and puts keys and values in the cache, from where every reader takes them.
template <class Put>
void write_cache(const Attention& op, Range items, Put put) {
  const int head_dim = op.cache.head_dim, kv_heads = op.cache.heads, group = op.heads / kv_heads;
  for (int item = items.begin; item < items.end; ++item) {
    const int head = item / op.row_count, index = item % op.row_count;
    float* qkv = op.qkv.row(index);
    const float query_scale = op.scales[smaller(op.rows[index].position / op.scale_period, op.scale_count - 1)];
    for (int member = 0; member < group; ++member) {
      float* query = qkv + (head * group + member) * head_dim;
      normalise(query, query, head_dim, op.query_norm, op.epsilon);
      rotate(query, op.rotations, index);
      for (int d = 0; d < head_dim; ++d) query[d] *= query_scale;
    }
    if (op.projections == Projections::none) continue;

    float* key = qkv + (op.heads + head) * head_dim;
    const bool has_values = op.projections == Projections::keys_and_values;
    float* value = has_values ? key + kv_heads * head_dim : op.scratch;
    normalise(value, has_values ? value : key, head_dim, op.value_norm, op.epsilon);
    normalise(key, key, head_dim, op.key_norm, op.epsilon);
    rotate(key, op.rotations, index);
    put(head, op.rows[index], key, value);
  }
}

template <class Element>
void write_float_cache(const Attention& op, Range items) {
  write_cache(op, items, [&](int head, const Row& row, const float* key, const float* value) {
    const HeadCache<Element> cache(op.cache, head, row);
    cache.set_key(row.slot, key);
    cache.set_value(row.slot, value);
  });
}

struct Query {
  Row row;  // as far as it sees
  const float* vector;
  float* scores;  // by slot at first, then weights by position
  float* sums;
  int first_position;
  const float* sink;
  float total;  // of the weights
};

// Pages, by their first slots: those on a list, or else a run of them. The last one stands for any past the end.
struct Pages {
  int first, last;
  const std::int32_t* listed;

  int operator()(int index) const {
    const int place = smaller(first + index, last);
    return listed ? listed[place] : place * kPageTokens;
  }
};

// Scores against the Vectors * kLanes slots that begin these pages.
template <int Queries, int Vectors, class Element>
void score_tile(const HeadCache<Element>& cache, const Query* queries, Pages page_at) {
  constexpr int kPerPage = kPageTokens / kLanes, kPages = Vectors / kPerPage;
  const Element *keys[kPages], *later_keys[kPages];
  SOONER_UNROLL for (int page = 0; page < kPages; ++page) {
    keys[page] = cache.key(page_at(page));
    later_keys[page] = cache.key(page_at(page + kKeyLead / kPageTokens));
  }
  Floats sums[Queries][Vectors] = {};
  for (int d = 0; d < cache.head_dim; ++d) {
    SOONER_UNROLL for (int page = 0; page < kPages; ++page)
        __builtin_prefetch(later_keys[page] + d * kPageTokens, 0, 2);
    Floats columns[Vectors];
    SOONER_UNROLL for (int v = 0; v < Vectors; ++v) {
      columns[v] = load(keys[v / kPerPage] + d * kPageTokens + v % kPerPage * kLanes);
    }
    SOONER_UNROLL for (int q = 0; q < Queries; ++q) {
      const Floats query = splat(queries[q].vector[d]);
      SOONER_UNROLL for (int v = 0; v < Vectors; ++v) sums[q][v] = multiply_add(query, columns[v], sums[q][v]);
    }
  }
  SOONER_UNROLL for (int q = 0; q < Queries; ++q) {
    SOONER_UNROLL for (int v = 0; v < Vectors; ++v) {
      store(queries[q].scores + page_at(v / kPerPage) + v % kPerPage * kLanes, sums[q][v]);
    }
  }
}

// Turns scores by slot into unnormalised weights by position, and returns their sum.
inline float weigh(const Query& query) {
  const Row& row = query.row;
  const float* sink = query.sink;
  float* scores = query.scores;
  // A slot is never before its position, so this overwrites nothing that is still needed.
  for (int position = larger(row.in_order, query.first_position); position <= row.position; ++position) {
    scores[position] = scores[row.scattered[position - row.in_order]];
  }
  const int begin = query.first_position - query.first_position % kSumLanes, end = row.position + 1;
  for (int position = begin; position < query.first_position; ++position) scores[position] = -kInfinity;
  store(scores + end, splat(-kInfinity));

  Floats largest = splat(sink ? *sink : -kInfinity);
  for (int i = begin; i < end; i += kLanes) largest = larger(largest, load(scores + i));
  const float top = largest_of(largest);
  const float total = sum_over(begin, end, [&](Floats& sum, int i) SOONER_INLINE_LAMBDA {
    const Floats weights = exp(load(scores + i) - top);
    store(scores + i, weights);
    sum += weights;
  });
  return sink ? total + exp(splat(*sink - top))[0] : total;
}

// The sums of a few queries over Vectors * kLanes dimensions, while they are in registers.
template <int Queries, int Vectors>
struct ValueTile {
  Floats sums[Queries][Vectors];
  const Query* queries;
  int d;

  SOONER_INLINE ValueTile(const Query* queries, int d) : queries(queries), d(d) {
    SOONER_UNROLL for (int q = 0; q < Queries; ++q) {
      SOONER_UNROLL for (int v = 0; v < Vectors; ++v) sums[q][v] = load(queries[q].sums + d + v * kLanes);
    }
  }
  template <class Element>
  SOONER_INLINE void add(const Element* value, int position) {
    Floats columns[Vectors];
    SOONER_UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = load(value + d + v * kLanes);
    SOONER_UNROLL for (int q = 0; q < Queries; ++q) {
      const Floats weight = splat(queries[q].scores[position]);
      SOONER_UNROLL for (int v = 0; v < Vectors; ++v) sums[q][v] = multiply_add(weight, columns[v], sums[q][v]);
    }
  }
  SOONER_INLINE void save() const {
    SOONER_UNROLL for (int q = 0; q < Queries; ++q) {
      SOONER_UNROLL for (int v = 0; v < Vectors; ++v) store(queries[q].sums + d + v * kLanes, sums[q][v]);
    }
  }
};

// Calls `body` with a number of vectors, as a compile-time constant, and the dimension at which they begin.
template <int Queries, class Body>
SOONER_INLINE void for_each_span(int value_width, Body body) {
  constexpr int kWide = tile_vectors(Queries), kNarrow = kPageTokens / kLanes;  // widths are multiples of 16
  int d = 0;
  for (; d + kWide * kLanes <= value_width; d += kWide * kLanes) body(std::integral_constant<int, kWide>{}, d);
  for (; d < value_width; d += kNarrow * kLanes) body(std::integral_constant<int, kNarrow>{}, d);
}

// Adds one query's weighted values, wherever they are stored.
template <class Element>
void add_own_values(const HeadCache<Element>& cache, const Query& query, Range positions) {
  if (positions.begin >= positions.end) return;
  const Row& row = query.row;
  for_each_span<1>(cache.value_width, [&](auto vectors, int d) {
    ValueTile<1, vectors> tile(&query, d);
    for (int position = positions.begin; position < positions.end; ++position) {
      tile.add(cache.value(slot_of(row, position)), position);
    }
    tile.save();
  });
}

// Adds the weighted values of a run of slots. Meanwhile it fetches part `part` of `parts` of each page of the next
// run, so that memory is busy during all the passes over this one.
template <int Queries, int Vectors, class Element>
[[gnu::noinline]] void add_value_run(const HeadCache<Element>& cache, const Query* queries, int d, Range run,
                                     int last_slot, int part, int parts) {
  constexpr int kLines = divide_up(Vectors * kLanes * sizeof(Element), 64);
  const int width = cache.value_width, share = width * sizeof(Element) / parts;
  ValueTile<Queries, Vectors> tile(queries, d);
  for (int position = run.begin; position < run.end;) {
    const Element* value = cache.value(position);
    const Element* later = cache.value(smaller(position + kValueRun, last_slot) / kPageTokens * kPageTokens);
    const std::byte* ahead = reinterpret_cast<const std::byte*>(later) + part * share * kPageTokens;
    for (const int end = smaller(round_up(position + 1, kPageTokens), run.end); position < end; ++position) {
      SOONER_UNROLL for (int line = 0; line < kLines; ++line) __builtin_prefetch(ahead + 64 * line, 0, 2);
      tile.add(value, position);
      value += width, ahead += share;
    }
  }
  tile.save();
}

template <int Most = kTileQueries, class Item, class Body>
SOONER_INLINE void for_each_tile(Item* queries, int count, Body body) {
  const int height = divide_up(count, divide_up(count, Most));
  for (int first = 0; first < count; first += height) {
    with_constant<Most>(smaller(height, count - first), [&](auto size) { body(size, queries + first); });
  }
}

// The positions that all queries see in the same slots are read once for all; the rest, query by query.
template <class Element>
void sum_values(const HeadCache<Element>& cache, const Query* queries, int count) {
  Range shared{0, queries[0].row.in_order};
  for (int q = 0; q < count; ++q) {
    shared = {larger(shared.begin, queries[q].first_position), smaller(shared.end, queries[q].row.in_order)};
  }
  if (shared.begin >= shared.end) shared = {0, 0};

  for (int q = 0; q < count; ++q) add_own_values(cache, queries[q], {queries[q].first_position, shared.begin});
  int parts = 0;
  for_each_tile(queries, count,
                [&](auto size, const Query*) { for_each_span<size>(cache.value_width, [&](auto, int) { ++parts; }); });
  for (int begin = shared.begin; begin < shared.end; begin += kValueRun) {
    const Range run{begin, smaller(begin + kValueRun, shared.end)};
    int part = 0;
    for_each_tile(queries, count, [&](auto size, const Query* tile) {
      for_each_span<size>(cache.value_width, [&](auto vectors, int d) {
        add_value_run<size, vectors>(cache, tile, d, run, shared.end - 1, part++, parts);
      });
    });
  }
  for (int q = 0; q < count; ++q) {
    add_own_values(cache, queries[q], {larger(shared.end, queries[q].first_position), queries[q].row.position + 1});
  }
}

template <class Element>
void score(const HeadCache<Element>& cache, const Query* queries, int count, Pages pages) {
  if (count <= 3) {
    return with_constant<3>(count, [&](auto size) {
      for (; pages.first <= pages.last; pages.first += tile_vectors(size) * kLanes / kPageTokens) {
        score_tile<size, tile_vectors(size)>(cache, queries, pages);
      }
    });
  }
  for (; pages.first <= pages.last; pages.first += kTileVectors * kLanes / kPageTokens) {
    for_each_tile(queries, count,
                  [&](auto size, const Query* tile) { score_tile<size, kTileVectors>(cache, tile, pages); });
  }
}

// Sets up a block's queries with `room` floats each for scores, has `sum` weigh the values for them, and writes the
// results.
template <class Sum>
SOONER_INLINE void with_queries(const Attention& op, int head, QueryBlock block, int room, Sum sum) {
  const int head_dim = op.cache.head_dim, value_width = op.cache.value_width(), group = op.heads / op.cache.heads;
  Query queries[kBlockQueries];
  float* outputs[kBlockQueries];
  for (int q = 0; q < block.count; ++q) {
    const int index = (block.first + q) / group, own_head = head * group + (block.first + q) % group;
    Row row = op.rows[index];
    float* scratch = op.scratch + std::ptrdiff_t{q} * (value_width + room);
    std::memset(scratch, 0, value_width * sizeof(float));
    const auto [window, lowest, looks_ahead] = op.reach;
    const int first_position = larger(window ? row.position + 1 - window : 0, smaller(lowest, row.position));
    if (looks_ahead) {
      row.position = row.slot = window ? smaller(row.last_slot, row.slot + window - 1) : row.last_slot;
      row.in_order = row.position + 1;
    }
    const float* sink = op.sinks ? op.sinks + own_head : nullptr;
    queries[q] = {row, op.qkv.row(index) + own_head * head_dim, scratch + value_width, scratch, first_position, sink, 0};
    outputs[q] = op.out.row(index) + own_head * head_dim;
  }
  sum(queries);
  for (int q = 0; q < block.count; ++q) {
    const float inverse = 1.0f / queries[q].total;
    for (int d = 0; d < head_dim; ++d) outputs[q][d] = queries[q].sums[d] * inverse;
  }
}

template <class Element>
void attend(const Attention& op, int head, QueryBlock block) {
  with_queries(op, head, block, op.score_stride, [&](Query* queries) {
    const HeadCache<Element> cache(op.cache, head, queries[0].row);
    int first_slot = queries[0].first_position;
    for (int q = 0; q < block.count; ++q) first_slot = smaller(first_slot, queries[q].first_position);
    score(cache, queries, block.count, {first_slot / kPageTokens, queries[block.count - 1].row.slot / kPageTokens, nullptr});
    for (int q = 0; q < block.count; ++q) queries[q].total = weigh(queries[q]);
    sum_values(cache, queries, block.count);
  });
}

}  // namespace sooner::SOONER_VARIANT
