// The states of one model's recurrent layers, and the trail of its guesses' inputs, in memory that the caller owns.
#pragma once

#include <utility>
#include <vector>

#include "kernels.h"

namespace sooner {

// As cache/paging.py describes it.
struct StateUse {
  int slot, committed;
  std::vector<std::pair<int, int>> snapshots;
  std::vector<std::int32_t> trail;
};

class StateStore {
 public:
  // Only the layouts' shapes are read.
  explicit StateStore(std::vector<StateLayout> layers);

  void attach_states(float* memory, std::size_t floats);
  void attach_trail(float* memory, std::size_t floats);
  // Advances each state by the tokens on its trail.
  void fold(const Kernels& kernels, const std::vector<StateUse>& uses, int threads) const;

  const std::vector<StateLayout>& layers() const { return layers_; }
  std::size_t slot_floats() const { return slot_floats_; }
  std::size_t trail_floats() const { return trail_floats_; }
  int slot_count() const { return slot_count_; }
  int trail_rows() const { return trail_rows_; }

 private:
  std::vector<StateLayout> layers_;
  std::size_t slot_floats_ = 0, trail_floats_ = 0;
  int slot_count_ = 0, trail_rows_ = 0;
};

// Checks what requests ask of their states, and puts their tokens in the order in which the kernels visit them.
class Walks {
 public:
  explicit Walks(const StateStore& store) : store_(store) {}

  // The last `count` of the nodes are the batch's rows from `first_row` on.
  void add_segment(const StateUse& use, const std::vector<std::int32_t>& parents, int count, int first_row);
  void add_fold(const StateUse& use);
  Recurrence of_layer(int layer) const;

  int buffers = 0;  // the most that a walk needs

 private:
  void add_text(const StateUse& use, int count, int first_row);
  void add_guesses(const StateUse& use, const std::vector<std::int32_t>& parents, int first_new, int first_row);
  void claim(int slot);

  const StateStore& store_;
  std::vector<Walk> walks_;
  std::vector<Visit> visits_;
  std::vector<int> slots_, trail_rows_;  // those taken, sorted: threads would race for one that is shared
};

}  // namespace sooner
