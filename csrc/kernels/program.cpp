#include "program.h"

#include <algorithm>

#include "require.h"
#include "sine.h"

namespace sooner {
namespace {

const float* data_or_null(const std::vector<float>& values) { return values.empty() ? nullptr : values.data(); }

void require_norm(const std::vector<float>& norm, int width) {
  require(norm.empty() || norm.size() == std::size_t(width), "norm weights have the wrong length");
}

}  // namespace

Program::Program(const Kernels& kernels, const KvStore& store, const StateStore* states)
    : kernels_(kernels), store_(store), states_(states), vocabulary_(kMaxDimension) {}

int Program::add_value(int width, bool per_output) {
  require_dimension(width);
  values_.push_back({{nullptr, width}, per_output, {}});
  return int(values_.size()) - 1;
}

const Program::Value& Program::checked(int value, int width) const {
  require(value >= 0 && std::size_t(value) < values_.size(), "no such value");
  require(width == 0 || values_[value].rows.width == width, "a value has the wrong width");
  return values_[value];
}

const Program::Value& Program::checked_per_token(int value, int width) const {
  require(!checked(value, width).per_output, "a value lacks a row for each token");
  return values_[value];
}

void Program::require_same_rows(int value, int width, int other, int other_width) const {
  require(checked(value, width).per_output == checked(other, other_width).per_output, "values differ in rows");
}

int Program::row_count(int value, const Batch& batch) const {
  return int(values_[value].per_output ? batch.output_rows.size() : batch.rows.size());
}

void Program::embed(const Matrix& table, int out) {
  require(!table.gated(), "an embedding table cannot be gated");
  require(!table.bands, "an embedding table cannot mix formats");
  checked_per_token(out, table.inputs);
  vocabulary_ = std::min(vocabulary_, table.outputs);
  operations_.push_back([=, this](const Pass& pass, Work& work) {
    kernels_.embed(table, pass.batch.rows.data(), row_count(out, pass.batch), values_[out].rows, work);
  });
}

void Program::rotations(std::vector<float> inverse_frequencies, std::vector<float> long_frequencies, float scale,
                        int out, int shift) {
  const int half = int(inverse_frequencies.size());
  require_dimension(half);
  require(long_frequencies.size() == inverse_frequencies.size(), "the sets of frequencies differ in length");
  checked_per_token(out, 2 * half);
  operations_.push_back([=, this](const Pass& pass, Work& work) {
    work.each(row_count(out, pass.batch), [&](int row, int) {
      float* rotation = values_[out].rows.row(row);
      const Row& token = pass.batch.rows[row];
      const float position = float(std::int64_t{token.position} + shift);
      for (int i = 0; i < half; ++i) {
        const Turn turn = turn_by(position * (token.is_long ? long_frequencies : inverse_frequencies)[i]);
        rotation[i] = turn.cosine * scale;
        rotation[half + i] = turn.sine * scale;
      }
    });
  });
}

void Program::linear(const Matrix& matrix, int in, int out, Norm norm, bool accumulate) {
  require_same_rows(in, matrix.inputs, out, matrix.outputs);
  require_norm(norm.weights, matrix.inputs);
  staged_bytes_per_row_ = std::max(staged_bytes_per_row_, kernels_.staged_bytes(matrix, 1));
  operations_.push_back([=, this](const Pass& pass, Work& work) {
    const int rows = row_count(in, pass.batch);
    if (rows == 0) return;
    kernels_.linear({&matrix, values_[in].rows, values_[out].rows, rows, data_or_null(norm.weights), norm.epsilon,
                     accumulate, pass.staged},
                    work);
  });
}

void Program::experts(const Matrix& gate_up, const Matrix& down, int in, int scores, int out, Norm norm, int chosen,
                      bool renormalises, std::vector<float> scales, bool accumulate) {
  require(gate_up.experts == down.experts && gate_up.outputs == down.inputs, "the experts' matrices do not match");
  require(chosen > 0 && chosen <= std::min(kMaxChosen, down.experts), "too many or too few experts are chosen");
  require(scales.empty() || scales.size() == std::size_t(down.experts), "each expert needs a scale");
  require_same_rows(in, gate_up.inputs, out, down.outputs);
  require_same_rows(in, 0, scores, down.experts);
  require_norm(norm.weights, gate_up.inputs);
  Experts shape{};
  shape.gate_up = &gate_up, shape.down = &down, shape.chosen = chosen;
  mixtures_.push_back(shape);
  operations_.push_back([=, this, &gate_up, &down](const Pass& pass, Work& work) {
    const int rows = row_count(in, pass.batch);
    if (rows == 0) return;
    kernels_.experts({&gate_up, &down, values_[in].rows, values_[scores].rows, values_[out].rows, rows, chosen,
                      renormalises, data_or_null(scales), data_or_null(norm.weights), norm.epsilon, accumulate,
                      pass.staged},
                     work);
  });
}

void Program::place(int in, int out, int width, int from_column, int to_column, Norm norm, float factor,
                    bool accumulate) {
  require_same_rows(in, 0, out, 0);
  require_dimension(width);
  for (const auto& [value, column] : {std::pair{in, from_column}, {out, to_column}}) {
    require(column >= 0 && column <= values_[value].rows.width - width, "the columns do not fit");
  }
  require_norm(norm.weights, width);
  operations_.push_back([=, this](const Pass& pass, Work& work) {
    kernels_.place({values_[in].rows, values_[out].rows, row_count(in, pass.batch), width, from_column, to_column,
                    data_or_null(norm.weights), norm.epsilon, factor, accumulate},
                   work);
  });
}

void Program::place_streams(int in, int out, int streams, Norm norm, float factor) {
  require_same_rows(in, 0, out, 0);
  const int from = values_[in].rows.width, to = values_[out].rows.width, total = std::max(from, to);
  require(streams > 0 && total % streams == 0, "the streams do not fit");
  const int width = total / streams;
  require(from == to || std::min(from, to) == width, "the streams do not fit");
  require_norm(norm.weights, total);
  operations_.push_back([=, this](const Pass& pass, Work& work) {
    kernels_.place({values_[in].rows, values_[out].rows, row_count(in, pass.batch), width, 0, 0,
                    data_or_null(norm.weights), norm.epsilon, factor, false, streams, from == total ? width : 0,
                    to == total ? width : 0},
                   work);
  });
}

void Program::compare(int x, int y, int out) {
  require_same_rows(x, 0, y, checked(x, 0).rows.width);
  require_same_rows(x, 0, out, 0);
  require(values_[x].rows.width % values_[out].rows.width == 0, "the streams do not fit");
  require(out != x && out != y, "the result needs a value of its own");
  operations_.push_back([=, this](const Pass& pass, Work& work) {
    kernels_.compare(values_[x].rows, values_[y].rows, values_[out].rows, row_count(x, pass.batch), work);
  });
}

void Program::convolve_blocks(int in, int own_weights, int out, int block_rows, std::vector<float> weights) {
  const int channels = checked(in, 0).rows.width, taps = int(weights.size() / channels);
  require_same_rows(in, 0, out, channels);
  require_same_rows(in, 0, own_weights, 0);
  require(out != in && out != own_weights, "the result needs a value of its own");
  require(block_rows > 0 && taps > 0 && weights.size() % channels == 0, "each tap of each channel needs a weight");
  const int own = values_[own_weights].rows.width;
  require(own % taps == 0 && channels % (own / taps) == 0, "the groups do not fit the channels");
  operations_.push_back([=, this](const Pass& pass, Work& work) {
    kernels_.convolve_blocks({values_[in].rows, values_[own_weights].rows, values_[out].rows, row_count(in, pass.batch),
                              block_rows, taps, channels / (own / taps), weights.data()},
                             work);
  });
}

void Program::multiply(int x, int up, Gate gate) {
  require_same_rows(x, 0, up, checked(x, 0).rows.width);
  require(gate.activation != Activation::none, "a gate needs an activation");
  operations_.push_back([=, this](const Pass& pass, Work& work) {
    kernels_.multiply(values_[x].rows, values_[up].rows, row_count(x, pass.batch), gate, work);
  });
}

void Program::cap(int x, float limit) {
  checked(x, 0);
  require(limit > 0, "a cap must be positive");
  operations_.push_back([=, this](const Pass& pass, Work& work) {
    kernels_.cap(values_[x].rows, row_count(x, pass.batch), limit, work);
  });
}

const KvLayout& Program::checked_cache(int layer) {
  require(layer >= 0 && std::size_t(layer) < store_.layers().size(), "no such layer");
  widest_head_ = std::max(widest_head_, store_.layers()[layer].value_width());
  return store_.layers()[layer];
}

void Program::attention(int qkv, int rotations, int out, AttentionSpec spec) {
  const int kv_heads = checked_cache(spec.layer).heads, head_dim = store_.layers()[spec.layer].head_dim;
  require(spec.heads >= 0 && spec.heads <= 4096 && spec.heads % kv_heads == 0, "KV heads must divide the query heads");
  require(spec.reach.window >= 0 && spec.reach.first_position >= 0, "a window or first position cannot be negative");
  spec.reach.window = std::min<int>(spec.reach.window, kMaxDimension);
  require(!spec.scales.empty() && spec.scale_period > 0, "queries need a scale");
  require(spec.sinks.empty() || spec.sinks.size() == std::size_t(spec.heads), "each head needs a sink");
  for (const auto* norm : {&spec.query_norm, &spec.key_norm, &spec.value_norm}) require_norm(*norm, head_dim);

  const bool writes = spec.projections != Projections::none;
  const int projections = writes + (spec.projections == Projections::keys_and_values);
  require(writes || spec.heads, "attention needs queries or keys");
  const bool of_outputs = checked(qkv, (spec.heads + projections * kv_heads) * head_dim).per_output;
  require(!(of_outputs && writes), "a value lacks a row for each token");
  if (spec.heads) require_same_rows(qkv, 0, out, spec.heads * head_dim);
  if (rotations != -1) {
    require_same_rows(qkv, 0, rotations, 0);
    require(values_[rotations].rows.width <= head_dim, "rotations have the wrong width");
  }

  if (spec.chosen != -1) {
    require_same_rows(qkv, 0, spec.chosen, 0);
    require(spec.group_tokens > 0 && !spec.reach.window && !spec.reach.looks_ahead, "these groups cannot be chosen");
  }

  const QueryShape wanted{std::max(spec.heads / kv_heads, 1), kv_heads, of_outputs};
  const std::size_t shape = std::find(query_shapes_.begin(), query_shapes_.end(), wanted) - query_shapes_.begin();
  if (shape == query_shapes_.size()) query_shapes_.push_back(wanted);
  operations_.push_back([=, this](const Pass& pass, Work& work) {
    const std::vector<Row>& rows = of_outputs ? pass.batch.outputs : pass.batch.rows;
    if (rows.empty()) return;
    kernels_.attention({.cache = store_.layers()[spec.layer],
                        .heads = spec.heads,
                        .projections = spec.projections,
                        .reach = spec.reach,
                        .query_norm = data_or_null(spec.query_norm),
                        .key_norm = data_or_null(spec.key_norm),
                        .value_norm = data_or_null(spec.value_norm),
                        .epsilon = spec.epsilon,
                        .scales = spec.scales.data(),
                        .scale_count = int(spec.scales.size()),
                        .scale_period = spec.scale_period,
                        .sinks = data_or_null(spec.sinks),
                        .qkv = values_[qkv].rows,
                        .rotations = rotations == -1 ? Activations{} : values_[rotations].rows,
                        .out = spec.heads ? values_[out].rows : Activations{},
                        .rows = rows.data(),
                        .row_count = int(rows.size()),
                        .blocks = pass.blocks[shape].data(),
                        .block_count = spec.heads ? int(pass.blocks[shape].size()) : 0,
                        .score_stride = pass.score_stride,
                        .chosen = spec.chosen == -1 ? Activations{} : values_[spec.chosen].rows,
                        .group_tokens = spec.group_tokens},
                       pass.scores, work);
  });
}

void Program::choose_groups(int qk, int rotations, int group_rotations, int out, Indexer indexer) {
  const int head_dim = checked_cache(indexer.layer).head_dim;
  require(!is_quantised(store_.layers()[indexer.layer].format), "an indexer needs a floating-point cache");
  require(indexer.heads > 0 && indexer.heads <= 4096, "the number of heads is out of range");
  require(indexer.group_tokens > 0 && indexer.first_position >= 0, "these groups cannot be chosen");
  checked_per_token(qk, (indexer.heads + 1) * head_dim);
  for (const int value : {rotations, group_rotations}) {
    require(checked_per_token(value, 0).rows.width <= head_dim, "rotations have the wrong width");
  }
  checked_per_token(out, 0);
  for (const Norm* norm : {&indexer.query_norm, &indexer.key_norm}) require_norm(norm->weights, head_dim);
  operations_.push_back([=, this](const Pass& pass, Work& work) {
    kernels_.choose_groups({store_.layers()[indexer.layer], indexer.heads, indexer.group_tokens, indexer.first_position,
                            data_or_null(indexer.query_norm.weights), data_or_null(indexer.key_norm.weights),
                            indexer.query_norm.epsilon, values_[qk].rows, values_[rotations].rows,
                            values_[group_rotations].rows, values_[out].rows, pass.batch.rows.data(),
                            row_count(qk, pass.batch)},
                           pass.scores, work);
  });
}

void Program::weigh(int x, int scores) {
  require_same_rows(x, 0, scores, 0);
  require(values_[x].rows.width % values_[scores].rows.width == 0, "a value has the wrong width");
  operations_.push_back([=, this](const Pass& pass, Work& work) {
    kernels_.weigh(values_[x].rows, values_[scores].rows, row_count(x, pass.batch), work);
  });
}

const StateLayout& Program::checked_state(int layer, bool is_convolution) {
  require(states_ && layer >= 0 && std::size_t(layer) < states_->layers().size(), "no such layer");
  const StateLayout& layout = states_->layers()[layer];
  require((layout.taps > 0) == is_convolution, "the state is of another kind");
  largest_strip_ = std::max(largest_strip_, layout.strip_floats());
  return layout;
}

Recurrence Program::recurrence(int layer, int x, const Pass& pass) const {
  Recurrence op = pass.walks->of_layer(layer);
  op.x = values_[x].rows;
  return op;
}

void Program::convolve(int x, int layer, const std::vector<float>& weights, std::vector<float> bias, bool activates) {
  const StateLayout& layout = checked_state(layer, true);
  const std::size_t channels = layout.channels, padded = round_up(layout.channels, kStripChannels);
  require(checked_per_token(x, 0).rows.width >= layout.channels, "a value has the wrong width");
  require(weights.size() == layout.taps * channels, "each tap of each channel needs a weight");
  require(bias.empty() || bias.size() == channels, "the bias has the wrong length");
  std::vector<float> taps(layout.taps * padded);
  for (int tap = 0; tap < layout.taps; ++tap) std::copy_n(&weights[tap * channels], channels, &taps[tap * padded]);
  bias.resize(padded);
  operations_.push_back([=, this](const Pass& pass, Work& work) {
    Recurrence op = recurrence(layer, x, pass);
    op.weights = taps.data(), op.bias = bias.data(), op.activates = activates;
    kernels_.recur(op, pass.buffers, work);
  });
}

void Program::delta_rule(int x, int rates, int out, DeltaRule rule) {
  const StateLayout& layout = checked_state(rule.layer, false);
  const std::size_t heads = layout.value_heads;
  checked_per_token(x, 2 * (layout.keys_width() + layout.values_width()));
  checked_per_token(rates, 2 * layout.value_heads);
  checked_per_token(out, layout.values_width());
  require(out != rates, "the result needs a value of its own");
  require(rule.decay_rates.size() == heads && rule.step_biases.size() == heads, "each head needs its rates");
  require(rule.norm.weights.size() == std::size_t(layout.value_dim), "norm weights have the wrong length");
  require(rule.gate.activation != Activation::none, "a gate needs an activation");
  operations_.push_back([=, this](const Pass& pass, Work& work) {
    Recurrence op = recurrence(rule.layer, x, pass);
    op.rates = values_[rates].rows, op.out = values_[out].rows;
    op.decay_rates = rule.decay_rates.data(), op.step_biases = rule.step_biases.data();
    op.norm = rule.norm.weights.data(), op.epsilon = rule.norm.epsilon, op.gate = rule.gate;
    kernels_.recur(op, pass.buffers, work);
  });
}

void Program::select_outputs(int in, int out) {
  const int width = checked_per_token(in, 0).rows.width;
  require(checked(out, width).per_output, "outputs go to a value with a row for each");
  operations_.push_back([=, this](const Pass& pass, Work& work) {
    work.each(row_count(out, pass.batch), [&](int row, int) {
      std::copy_n(values_[in].rows.row(pass.batch.output_rows[row]), width, values_[out].rows.row(row));
    });
  });
}

void Program::run(const std::vector<Segment>& segments, const std::vector<Binding>& bindings, int threads,
                  const std::function<void(int)>& on_pause) {
  const std::lock_guard lock(running_);
  require_threads(threads);
  require(on_pause || pauses_.empty(), "a program that pauses needs something to call");
  const Batch batch(segments, vocabulary_, store_);
  const auto floats_of = [&](int value) { return std::size_t(row_count(value, batch)) * values_[value].rows.stride(); };
  for (Value& value : values_) value.rows.data = nullptr;
  for (const auto& [value, memory, floats] : bindings) {
    checked(value, 0);
    require(floats >= floats_of(value), "an input or result array is too small");
    values_[value].rows.data = memory;
  }
  for (int value = 0; value < int(values_.size()); ++value) {
    if (!values_[value].rows.data) values_[value].rows.data = values_[value].memory.reserve<float>(floats_of(value));
  }

  std::size_t staged_bytes = staged_bytes_per_row_ * batch.rows.size();
  for (Experts& mixture : mixtures_) {
    mixture.rows = int(batch.rows.size());
    staged_bytes = std::max(staged_bytes, kernels_.experts_scratch(mixture));
  }
  const int score_stride = round_up(batch.longest, kScorePadding) + kScorePadding;
  const std::size_t scores_per_thread = attention_scratch(score_stride, widest_head_);
  std::optional<Walks> walks;
  if (largest_strip_) {
    walks.emplace(*states_);
    int first_row = 0;
    for (const Segment& segment : segments) {
      require(segment.state.has_value(), "a segment lacks its state");
      walks->add_segment(*segment.state, segment.parents, int(segment.tokens.size()), first_row);
      first_row += int(segment.tokens.size());
    }
  }
  const std::size_t buffers_per_thread = walks ? std::size_t(walks->buffers) * largest_strip_ : 0;
  Pass pass{batch,
            {},
            staged_.reserve<std::byte>(staged_bytes),
            {scores_.reserve<float>(scores_per_thread * threads), scores_per_thread},
            score_stride,
            walks ? &*walks : nullptr,
            {buffers_.reserve<float>(buffers_per_thread * threads), buffers_per_thread}};
  for (const auto& [group, kv_heads, of_outputs] : query_shapes_) {
    pass.blocks.push_back(batch.query_blocks(group, kv_heads, of_outputs, threads));
  }

  Work work(threads);
  std::size_t done = 0;
  const auto run_until = [&](std::size_t end) {
    for (; done < end; ++done) operations_[done](pass, work);
    work.run();
  };
  for (int pause = 0; pause < int(pauses_.size()); ++pause) {
    run_until(pauses_[pause]);
    on_pause(pause);
  }
  run_until(operations_.size());
}

}  // namespace sooner
