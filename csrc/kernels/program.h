// A forward pass, recorded once as a list of operations and replayed natively for each batch.
#pragma once

#include <functional>
#include <mutex>
#include <vector>

#include "batch.h"
#include "kv_store.h"

namespace sooner {

class Program {
 public:
  // The store, and every matrix given later, must outlive the program.
  Program(const Kernels& kernels, const KvStore& store, int heads);

  // Values are numbered buffers of activations, with a row for each token or only for each output.
  int add_value(int width, bool per_output);
  void embed(const Matrix& table, int out);
  void rotations(std::vector<float> inverse_frequencies, float scale, int out);
  void linear(const Matrix& matrix, int in, int out, std::vector<float> norm, float epsilon, bool accumulate);
  void place(int in, int out, int first_column, std::vector<float> norm, float epsilon);
  // Without `out`, which is then -1, `qkv` holds no queries and is only cached.
  void attention(int layer, int qkv, int rotations, int out, Reach reach, std::vector<float> query_norm,
                 std::vector<float> key_norm, float epsilon);
  void select_outputs(int in, int out);
  // Here a run's threads rest, while it calls `on_pause` with the number of earlier pauses.
  void pause() { pauses_.push_back(operations_.size()); }

  // An input or a result: a value that lies in the caller's memory, which holds `floats` of them.
  struct Binding {
    int value;
    float* memory;
    std::size_t floats;
  };
  void run(const std::vector<Segment>& segments, const std::vector<Binding>& bindings, int threads,
           const std::function<void(int)>& on_pause);

 private:
  // Aligned, uninitialised memory that grows when a batch needs more.
  class Scratch {
   public:
    template <class T>
    T* reserve(std::size_t count) {
      if (count * sizeof(T) > lines_.size() * sizeof(Line))
        lines_ = std::vector<Line>(count * sizeof(T) * 5 / 4 / sizeof(Line) + 1);
      return reinterpret_cast<T*>(lines_.data());
    }

   private:
    struct alignas(64) Line {
      Line() {}
      std::byte bytes[64];
    };
    std::vector<Line> lines_;
  };

  struct Value {
    Activations rows;
    bool per_output;
    Scratch memory;
  };

  // What the operations of one run share.
  struct Pass {
    const Batch& batch;
    std::vector<QueryBlock> blocks;
    std::byte* staged;
    float* scores;
    int score_stride;
    std::size_t scores_per_thread;
  };

  const Value& checked(int value, int width) const;
  const Value& checked_per_token(int value, int width) const;
  int row_count(int value, const Batch& batch) const;

  const Kernels& kernels_;
  const KvStore& store_;
  const int heads_;
  int vocabulary_;
  std::vector<Value> values_;
  std::vector<std::function<void(const Pass&, Worker&)>> operations_;
  std::vector<std::size_t> pauses_;
  std::size_t staged_bytes_per_row_ = 0;
  Scratch staged_, scores_;
  std::mutex running_;
};

}  // namespace sooner
