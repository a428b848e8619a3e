// What every instruction-set variant implements, in plain data.
//
// The rule behind all kernels: a row's result is a fixed sequence of roundings that depends on that row alone.
// Tiles, blocks, threads and the width of a vector only choose which rows and columns advance together.
#pragma once

#include <cstddef>
#include <cstdint>

#include "team.h"

namespace sooner {

constexpr int kGroup = 32;         // inputs that share a quantisation scale; all widths are padded to it
constexpr int kPageTokens = 16;    // slots in a KV page
constexpr int kChunkGroups = 8;    // groups of a panel that stay in L1 while every row tile uses them
constexpr int kBlockQueries = 24;  // (row, head) pairs that share one read of the keys and values
constexpr int kScorePadding = 64;  // the widest tile of scores
constexpr int kBlockPages = 4;     // of a cache in int8, whose weights share a scale
constexpr int kBlockTokens = kBlockPages * kPageTokens;
constexpr int kMaxRanked = 128;
constexpr int kMaxChosen = 64;  // experts for one row
constexpr int kStripChannels = 128;  // of a convolution, which advance together

constexpr int divide_up(int value, int step) { return (value + step - 1) / step; }
constexpr int round_up(int value, int step) { return divide_up(value, step) * step; }

// A matrix in bfloat16 is multiplied in the variant's fastest way, and one in exact_bfloat16 as float32 would be.
enum class Format { float32, bfloat16, exact_bfloat16, float16, int8, int4, int16, blocks, mixed };

constexpr bool is_quantised(Format format) { return format >= Format::int8; }

enum class Activation { none, silu, gelu, clamped_silu, sigmoid, identity };

// What turns a gate and its partner into one value, as backends/base.py describes it.
struct Gate {
  Activation activation;
  float sharpness, limit;
};

struct BlockLayout;

// Weights packed into panels of output columns, in the layout of one variant.
struct Matrix {
  Format format;
  int outputs, inputs;
  Gate gate;
  int experts;  // matrices of this shape, one after another
  std::byte* panels;
  const float* bias;  // null, or padded to kGroup; a gated matrix has the gate's, then the up's
  const BlockLayout* layout = nullptr;  // of blocks
  // A mixed matrix has no panels, but bands of other formats, without gates: side by side, or the gate and its partner.
  const Matrix* bands = nullptr;
  int band_count = 0;

  // Each panel then holds gate columns, followed by their up columns.
  bool gated() const { return gate.activation != Activation::none; }
  int bias_stride() const { return (1 + gated()) * round_up(outputs, kGroup); }
};

// Rows of a checkpoint tensor, and where they go in a Matrix.
struct MatrixPart {
  Format format;
  const void* data;
  int rows, expert, first_output;
  bool is_up;
};

struct Activations {
  float* data;
  int width;
  int stride() const { return round_up(width, kGroup); }
  float* row(int index) const { return data + std::ptrdiff_t{index} * stride(); }
};

struct Linear {
  const Matrix* matrix;
  Activations in, out;
  int rows;
  const float* norm;  // null, or RMSNorm weights to apply to the input first
  float epsilon;
  bool accumulate;
  std::byte* staged;  // room for the input in the form that the product reads
};

// Each row goes to its `chosen` best experts, and their weighted results are added, best first.
struct Experts {
  const Matrix *gate_up, *down;
  Activations in, scores, out;
  int rows, chosen;
  bool renormalises;    // whether the softmax is over the chosen alone
  const float* scales;  // null, or a further factor for each expert
  const float* norm;    // null, or RMSNorm weights to apply to the input first
  float epsilon;
  bool accumulate;
  std::byte* scratch;  // shared by the threads
};

// Copies or adds `width` columns of each row to columns of another, or of the same.
struct Placement {
  Activations in, out;
  int rows, width, from_column, to_column;
  const float* norm;  // null, or RMSNorm weights to apply on the way
  float epsilon, factor;
  bool accumulate;
  // It is done for each of several streams, which lie so far apart. Those that go to one place are added up.
  int streams = 1, from_step = 0, to_step = 0;
};

// A causal convolution within each block of rows. Each row adds weights of its own, one for each group of channels.
struct BlockConvolution {
  Activations in, own_weights, out;  // own weights are [tap][group]
  int rows, block_rows, taps, group_channels;
  const float* weights;  // [tap][channel], the first tap for the row itself
};

// One layer's cache. Keys and values of one (page, head) lie together: keys as [dimension][slot], so that a vector
// spans slots, then values as [slot][dimension]. In int8, they lie as byte_page.h describes.
struct KvLayout {
  Format format;
  int heads, head_dim;
  bool is_windowed;  // whether it lies in the window pages
  std::byte* data;   // its place in page 0
  std::size_t page_bytes;

  int value_width() const { return round_up(head_dim, 16); }
  std::size_t element_bytes() const { return format == Format::float32 ? 4 : 2; }
  std::size_t head_bytes() const {
    if (format == Format::int8) return 2 * kPageTokens * (value_width() + sizeof(float));
    return kPageTokens * (head_dim + value_width()) * element_bytes();
  }

  template <class T>
  T* keys(int page, int head) const {
    return reinterpret_cast<T*>(data + page * page_bytes + head * head_bytes());
  }
  template <class T>
  T* values(int page, int head) const {
    return keys<T>(page, head) + kPageTokens * head_dim;
  }
};

// One token of a batch. It sees the first `in_order` slots, whose index is their position, and then
// `position + 1 - in_order` scattered ones: its ancestors in a tree, ending with itself.
struct Row {
  int token, position, slot, in_order;
  int last_slot;  // of its segment
  const std::int32_t* scattered;
  const std::int32_t *pages, *window_pages;
  bool is_long;
};

// Consecutive (row, query head of the group) pairs of one request, numbered row * group + head.
struct QueryBlock {
  int first, count;
};

// Which positions a row attends to, as backends/base.py describes it.
struct Reach {
  int window;  // 0 sees everything
  int first_position;
  bool looks_ahead;
};

// What follows the queries in a row.
enum class Projections { keys_and_values, keys_as_values, none };

// Each thread's own floats.
struct ThreadScratch {
  float* data;
  std::size_t floats;

  // `op`, as this thread runs it.
  template <class Op>
  Op lend(Op op, int thread) const {
    return op.scratch = data + thread * floats, op;
  }
};

struct Attention {
  KvLayout cache;
  int heads;  // without heads, keys and values are only cached
  Projections projections;
  Reach reach;
  const float *query_norm, *key_norm, *value_norm;  // null, or RMSNorm weights for each head
  float epsilon;
  const float* scales;  // of the queries: one for each `scale_period` positions, and the last for all later ones
  int scale_count, scale_period;
  const float* sinks;               // null, or a score for each head that joins the softmax, and has no value
  Activations qkv, rotations, out;  // a row of rotations is cosines, then sines, for a head's first dimensions
  const Row* rows;
  int row_count;
  const QueryBlock* blocks;
  int block_count;
  int score_stride;
  float* scratch = nullptr;  // this thread's attention_scratch() floats
  Activations chosen = {};  // if it has a width: what a GroupChoice gave
  int group_tokens = 0;
};

// Each query's sums and scores, and two lists of slots. Or in int8, each query's sums and bytes, a block of pages, and
// a bit for each position.
constexpr std::size_t attention_scratch(std::size_t score_stride, std::size_t value_width) {
  return kBlockQueries * (2 * value_width + score_stride) + kBlockTokens * (value_width / 2 + 2) + 2 * score_stride;
}

// Chooses the groups of tokens that each row attends to, as backends/base.py describes it.
// A slot's key is its token's own. The value of a group's last slot is the key of the whole group.
struct GroupChoice {
  KvLayout cache;
  int heads, group_tokens, first_position;
  const float *query_norm, *key_norm;
  float epsilon;
  Activations qk, rotations, group_rotations;
  Activations out;  // 32-bit numbers of groups, rising; left alone where a row has no more groups than that
  const Row* rows;
  int row_count;
  float* scratch = nullptr;  // as for attention
};

// A layer that remembers a text in a state of fixed size: a causal convolution if it has taps, or else a delta rule.
// The state is cut into strips that advance independently. A convolution's are [tap][channel], for kStripChannels.
// A delta rule's are [key dimension][value dimension], for kGroup of one head's value dimensions.
struct StateLayout {
  int channels, taps;
  int key_heads, value_heads, key_dim, value_dim;
  float *states, *trail;  // its places in slot 0, and in the trail's row 0
  std::size_t slot_floats, trail_floats;

  int strips_per_head() const { return divide_up(value_dim, kGroup); }
  int strips() const { return taps ? divide_up(channels, kStripChannels) : value_heads * strips_per_head(); }
  int strip_floats() const { return taps ? (taps - 1) * kStripChannels : key_dim * kGroup; }
  int keys_width() const { return key_heads * key_dim; }
  int values_width() const { return value_heads * value_dim; }
  // What a guess leaves on the trail: the convolution's input, or keys, values, strengths and decays.
  int input_floats() const { return taps ? channels : keys_width() + values_width() + 2 * value_heads; }
};

// One token advances a strip from one buffer into another. Buffers from 0 on are the thread's scratch.
struct Visit {
  static constexpr int kOwnState = -1, kNowhere = -2;
  int row;    // of the batch, or -1 for a token of an earlier pass, which gives no output
  int trail;  // the row that holds its inputs, or is to hold them; -1 for text
  int from, to;
  int snapshot;  // a slot that gets a copy of the result, or -1
};

// One request's visits: its text in order, and then its guesses, depth first.
struct Walk {
  int slot, first, count;
};

struct Recurrence {
  StateLayout layout;
  const Walk* walks;
  int walk_count;
  const Visit* visits;
  int visit_count;
  Activations x;  // a convolution overwrites its first channels; a delta rule reads [queries, keys, values, gates]
  float* scratch;  // this thread's buffers

  const float *weights, *bias;  // of a convolution, [tap][channel] and [channel], padded to whole strips
  bool activates;               // with SiLU

  Activations rates, out;                   // a row of rates is each head's strength, then each head's time step
  const float *decay_rates, *step_biases;  // for each head
  const float* norm;                        // of each head's output
  float epsilon;
  Gate gate;
};

// How to draw from one row of logits. The noise is a function of `key` and the token id alone.
struct Draw {
  const float* logits;
  int vocabulary;
  float temperature;
  int top_k;
  float top_p, min_p;
  std::uint64_t key;
  float* scratch;  // draw_scratch(vocabulary) floats
};

constexpr std::size_t draw_scratch(int vocabulary) { return 2 * std::size_t(round_up(vocabulary, 16) + 16); }

// All that differs between the variants' layouts of quantised rows.
struct PanelShape {
  int width;
  bool pairs_lines;  // as paired_dots.h describes
  bool is_signed;    // whether whole bytes have their highest bit flipped
};

// Those that take `Work` only add their phases to it.
struct Kernels {
  const char* name;
  PanelShape panel;
  std::size_t (*packed_bytes)(const Matrix&);
  std::size_t (*staged_bytes)(const Matrix&, int rows);
  void (*pack)(const Matrix&, const MatrixPart&, Work&);
  void (*embed)(const Matrix&, const Row* rows, int count, Activations out, Work&);
  void (*linear)(const Linear&, Work&);
  std::size_t (*experts_scratch)(const Experts&);
  void (*experts)(const Experts&, Work&);
  void (*place)(const Placement&, Work&);
  // Both overwrite `x`: with its gated product with `up`, and with limit * tanh(x / limit).
  void (*multiply)(Activations x, Activations up, int rows, Gate, Work&);
  void (*cap)(Activations x, int rows, float limit, Work&);
  void (*attention)(const Attention&, ThreadScratch, Work&);
  void (*choose_groups)(const GroupChoice&, ThreadScratch, Work&);
  // Multiplies each of a row's equal parts by the sigmoid of its score.
  void (*weigh)(Activations x, Activations scores, int rows, Work&);
  // For each of the equal parts, the signed square root of the dot product.
  void (*compare)(Activations x, Activations y, Activations out, int rows, Work&);
  void (*convolve_blocks)(const BlockConvolution&, Work&);
  void (*recur)(const Recurrence&, ThreadScratch, Work&);
  // As recur, if no visit has a row. It needs only the layout and the walks.
  void (*fold)(const Recurrence&, Work&);
  // The token drawn, or -1 if the logits hold NaN or +inf, or nothing but -inf.
  int (*draw)(const Draw&);
  // The `count` tokens that come nearest to being drawn, with softmax(sharpness * noisy logit). False as above.
  bool (*rank)(const Draw&, int count, float sharpness, std::int32_t* tokens, float* probs);
  // Copies the logits, with -inf for the tokens that the filters drop.
  void (*filter)(const Draw&, float* out);
  void (*noise)(std::uint64_t key, int count, std::uint32_t* bits, float* gumbel);
  // Reads memory in `streams` interleaved runs, to measure bandwidth. The sum keeps the reads alive.
  float (*read)(const float* data, std::size_t count, int streams, int prefetch_bytes);
};

}  // namespace sooner
