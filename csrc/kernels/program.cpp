#include "program.h"

#include <algorithm>
#include <cmath>

#include "require.h"

namespace sooner {
namespace {

const float* data_or_null(const std::vector<float>& values) { return values.empty() ? nullptr : values.data(); }

void require_norm(const std::vector<float>& norm, int width) {
  require(norm.empty() || norm.size() == std::size_t(width), "norm weights have the wrong length");
}

}  // namespace

Program::Program(const Kernels& kernels, const KvStore& store, int heads)
    : kernels_(kernels), store_(store), heads_(heads), vocabulary_(kMaxDimension) {
  require(heads > 0 && heads <= 4096 && heads % store.layout().heads == 0, "KV heads must divide the query heads");
}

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

int Program::row_count(int value, const Batch& batch) const {
  return int(values_[value].per_output ? batch.output_rows.size() : batch.rows.size());
}

void Program::embed(const Matrix& table, int out) {
  require(!table.gated, "an embedding table cannot be gated");
  checked_per_token(out, table.inputs);
  vocabulary_ = std::min(vocabulary_, table.outputs);
  operations_.push_back([=, this](const Pass& pass, Worker& worker) {
    kernels_.embed(table, pass.batch.rows.data(), row_count(out, pass.batch), values_[out].rows, worker);
  });
}

void Program::rotations(std::vector<float> inverse_frequencies, float scale, int out) {
  const int half = int(inverse_frequencies.size());
  require_dimension(half);
  checked_per_token(out, 2 * half);
  operations_.push_back([=, this](const Pass& pass, Worker& worker) {
    const Range mine = worker.part(row_count(out, pass.batch));
    for (int row = mine.begin; row < mine.end; ++row) {
      float* rotation = values_[out].rows.row(row);
      for (int i = 0; i < half; ++i) {
        const float angle = float(pass.batch.rows[row].position) * inverse_frequencies[i];
        rotation[i] = std::cos(angle) * scale;
        rotation[half + i] = std::sin(angle) * scale;
      }
    }
    worker.barrier();
  });
}

void Program::linear(const Matrix& matrix, int in, int out, std::vector<float> norm, float epsilon, bool accumulate) {
  require(checked(in, matrix.inputs).per_output == checked(out, matrix.outputs).per_output, "values differ in rows");
  require_norm(norm, matrix.inputs);
  staged_bytes_per_row_ = std::max(staged_bytes_per_row_, kernels_.staged_bytes(matrix, 1));
  operations_.push_back([=, this](const Pass& pass, Worker& worker) {
    const int rows = row_count(in, pass.batch);
    if (rows == 0) return;
    kernels_.linear(
        {&matrix, values_[in].rows, values_[out].rows, rows, data_or_null(norm), epsilon, accumulate, pass.staged},
        worker);
  });
}

void Program::place(int in, int out, int first_column, std::vector<float> norm, float epsilon) {
  const int width = checked(in, 0).rows.width;
  require(checked(out, 0).per_output == values_[in].per_output, "values differ in rows");
  require(first_column >= 0 && first_column <= values_[out].rows.width - width, "the columns do not fit");
  require_norm(norm, width);
  operations_.push_back([=, this](const Pass& pass, Worker& worker) {
    const int rows = row_count(in, pass.batch);
    kernels_.place({values_[in].rows, values_[out].rows, rows, first_column, data_or_null(norm), epsilon}, worker);
  });
}

void Program::attention(int layer, int qkv, int rotations, int out, Reach reach, std::vector<float> query_norm,
                        std::vector<float> key_norm, float epsilon) {
  const KvLayout& cache = store_.layout();
  require(layer >= 0 && layer < cache.layers, "no such layer");
  require(reach.window >= 0 && reach.first_position >= 0, "a window or first position cannot be negative");
  reach.window = std::min<int>(reach.window, kMaxDimension);
  const int heads = out == -1 ? 0 : heads_;
  checked_per_token(qkv, (heads + 2 * cache.heads) * cache.head_dim);
  checked_per_token(rotations, cache.head_dim);
  if (heads) checked_per_token(out, heads * cache.head_dim);
  require_norm(query_norm, cache.head_dim);
  require_norm(key_norm, cache.head_dim);
  operations_.push_back([=, this](const Pass& pass, Worker& worker) {
    kernels_.attention({.cache = store_.layout(),
                        .layer = layer,
                        .heads = heads,
                        .reach = reach,
                        .query_norm = data_or_null(query_norm),
                        .key_norm = data_or_null(key_norm),
                        .epsilon = epsilon,
                        .qkv = values_[qkv].rows,
                        .rotations = values_[rotations].rows,
                        .out = heads ? values_[out].rows : Activations{},
                        .rows = pass.batch.rows.data(),
                        .row_count = int(pass.batch.rows.size()),
                        .blocks = pass.blocks.data(),
                        .block_count = heads ? int(pass.blocks.size()) : 0,
                        .score_stride = pass.score_stride,
                        .scratch = pass.scores + worker.index * pass.scores_per_thread},
                       worker);
  });
}

void Program::select_outputs(int in, int out) {
  const int width = checked_per_token(in, 0).rows.width;
  require(checked(out, width).per_output, "outputs go to a value with a row for each");
  operations_.push_back([=, this](const Pass& pass, Worker& worker) {
    const Range mine = worker.part(row_count(out, pass.batch));
    for (int row = mine.begin; row < mine.end; ++row) {
      std::copy_n(values_[in].rows.row(pass.batch.output_rows[row]), width, values_[out].rows.row(row));
    }
    worker.barrier();
  });
}

void Program::run(const std::vector<Segment>& segments, const std::vector<Binding>& bindings, int threads,
                  const std::function<void(int)>& on_pause) {
  const std::lock_guard lock(running_);
  require_threads(threads);
  require(on_pause || pauses_.empty(), "a program that pauses needs something to call");
  const Batch batch(segments, vocabulary_, store_.page_count());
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

  const KvLayout& cache = store_.layout();
  const int score_stride = round_up(batch.longest, kScorePadding) + kScorePadding;
  const std::size_t scores_per_thread = std::size_t(kBlockQueries) * (score_stride + cache.value_width());
  const Pass pass{batch,
                  batch.query_blocks(heads_ / cache.heads, cache.heads, threads),
                  staged_.reserve<std::byte>(staged_bytes_per_row_ * batch.rows.size()),
                  scores_.reserve<float>(scores_per_thread * threads),
                  score_stride,
                  scores_per_thread};
  std::size_t done = 0;
  const auto run_until = [&](std::size_t end) {
    run_team(threads, [&](Worker& worker) {
      for (std::size_t next = done; next < end; ++next) operations_[next](pass, worker);
    });
    done = end;
  };
  for (int pause = 0; pause < int(pauses_.size()); ++pause) {
    run_until(pauses_[pause]);
    on_pause(pause);
  }
  run_until(operations_.size());
}

}  // namespace sooner
