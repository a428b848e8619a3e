// A mixture of experts. Rows are grouped by expert, so that each expert's weights are read once.
//
// A row's result depends on no other row: ties go to the lowest expert, no row is dropped, each product is that of
// linear.h, and a row's experts are added in the order of their scores.
#pragma once

#include "linear.h"

namespace sooner::SOONER_VARIANT {

// One of a row's experts.
struct Choice {
  int expert;
  float weight;
  int place, block;  // among all choices, once they are sorted by expert
};

// Consecutive places that one expert multiplies together.
struct ExpertBlock {
  int expert;
  Range places;
};

// The scratch memory of one call, cut into its arrays.
struct Routing {
  int count;
  std::size_t bytes = 0;
  Choice* choices;
  int *block_count, *next_places, *next_blocks;
  ExpertBlock* blocks;
  std::byte* staged;
  Activations inner, results;

  explicit Routing(const Experts& op) : count(op.rows * op.chosen), memory_(op.scratch) {
    const int experts = op.down->experts;
    choices = take<Choice>(count);
    block_count = take<int>(1);
    next_places = take<int>(experts);
    next_blocks = take<int>(experts);
    blocks = take<ExpertBlock>(experts + count / kBlockRows);
    staged = take<std::byte>(larger(staged_bytes(*op.gate_up, count), staged_bytes(*op.down, count)));
    inner = take_rows(op.down->inputs);
    results = take_rows(op.down->outputs);
  }

 private:
  template <class T>
  T* take(std::size_t items) {
    T* array = memory_ ? reinterpret_cast<T*>(memory_ + bytes) : nullptr;
    bytes += (items * sizeof(T) + 63) / 64 * 64;
    return array;
  }
  Activations take_rows(int width) { return {take<float>(std::size_t(count) * round_up(width, kGroup)), width}; }

  std::byte* memory_;
};

inline std::size_t experts_scratch(const Experts& op) { return Routing(op).bytes; }

// It takes the terms one at a time.
inline float sum_of_exponentials(const float* scores, int count, float top, float* terms) {
  float total = 0.0f;
  for (int first = 0; first < count; first += kLanes) {
    const Floats values = exp(load_some(scores + first, count - first, top) - top);
    for (int lane = 0; lane < smaller(kLanes, count - first); ++lane) {
      total += values[lane];
      if (terms) terms[first + lane] = values[lane];
    }
  }
  return total;
}

inline void choose(const Experts& op, int row, Choice* choices) {
  const float* scores = op.scores.row(row);
  float best[kMaxChosen];
  best[0] = scores[0];
  for (int expert = 0; expert < op.scores.width; ++expert) {
    int rank = smaller(expert, op.chosen);
    const bool is_nan = scores[expert] != scores[expert];  // It prevails, so that it reaches the logits.
    for (; rank > 0 && (is_nan || scores[expert] > best[rank - 1]); --rank) {
      if (rank < op.chosen) best[rank] = best[rank - 1], choices[rank].expert = choices[rank - 1].expert;
    }
    if (rank < op.chosen) best[rank] = scores[expert], choices[rank].expert = expert;
  }
  float terms[kMaxChosen];
  float total = sum_of_exponentials(best, op.chosen, best[0], terms);
  if (!op.renormalises) total = sum_of_exponentials(scores, op.scores.width, best[0], nullptr);
  for (int rank = 0; rank < op.chosen; ++rank) {
    choices[rank].weight = terms[rank] / total * (op.scales ? op.scales[choices[rank].expert] : 1.0f);
  }
}

// A counting sort, which also deals each expert's rows into blocks.
inline void group_by_expert(const Routing& routing, int experts) {
  int* places = routing.next_places;
  for (int expert = 0; expert < experts; ++expert) places[expert] = 0;
  for (int index = 0; index < routing.count; ++index) ++places[routing.choices[index].expert];
  int place = 0, block = 0;
  for (int expert = 0; expert < experts; ++expert) {
    const int rows = places[expert];
    if (rows == 0) continue;
    places[expert] = place, routing.next_blocks[expert] = block;
    const RowBlocks blocks(rows);
    for (int own = 0; own < blocks.count; ++own) {
      routing.blocks[block++] = {expert, {place + blocks[own].begin, place + blocks[own].end}};
    }
    place += rows;
  }
  *routing.block_count = block;
  for (int index = 0; index < routing.count; ++index) {
    Choice& choice = routing.choices[index];
    choice.place = places[choice.expert]++;
    choice.block = routing.next_blocks[choice.expert];
    if (choice.place + 1 == routing.blocks[choice.block].places.end) ++routing.next_blocks[choice.expert];
  }
}

// A row is normalised and rounded once, and then copied to each of its experts.
template <class Inputs>
void scatter_inputs(const Linear& op, const Routing& routing, int chosen, int part, int parts) {
  for_each_chunk(op, part, parts, [&](int row, float norm_scale, int g) {
    const auto target = [&](int rank) {
      const Choice& choice = routing.choices[row * chosen + rank];
      return staged_chunk<Inputs>(op, routing.blocks[choice.block].places, choice.place, g);
    };
    Inputs* first = target(0);
    stage_chunk(op, row, norm_scale, g, first);
    for (int rank = 1; rank < chosen; ++rank) std::memcpy(target(rank), first, kChunkGroups * sizeof *first);
  });
}

template <class Inputs>
void stage_places(const Linear& op, const Routing& routing, int part, int parts) {
  const Range mine = part_of(routing.count, part, parts);
  for (int block = 0; block < *routing.block_count; ++block) {
    const Range places = routing.blocks[block].places;
    for (int place = larger(places.begin, mine.begin); place < smaller(places.end, mine.end); ++place) {
      for (int g = 0; g < group_count(*op.matrix); g += kChunkGroups) {
        stage_chunk(op, place, 1.0f, g, staged_chunk<Inputs>(op, places, place, g));
      }
    }
  }
}

// Calls `stage` for each band, and then multiplies each block's rows by its expert's matrix.
template <class Stage>
void multiply_blocks(const Linear& op, const Routing& routing, Work& work, Stage stage) {
  const int panels = panel_count(*op.matrix), parts = work.threads;
  work.each(parts, [=](int part, int) {
    const int first = part_of(*routing.block_count * panels, part, parts).begin;
    const auto [expert, places] = routing.blocks[first / panels];
    fetch_start(*op.matrix, expert, first % panels, places.end - places.begin);
    for_each_band(op, routing.count, [&](const Linear& own, auto* inputs) { stage(own, inputs, part, parts); });
  });
  const auto multiply = [=](int item, int) {
    const auto [expert, places] = routing.blocks[item / panels];
    multiply_panel(op, routing.count, expert, item % panels, places);
  };
  work.each(panels, multiply, routing.block_count);
}

inline void add_results(const Experts& op, const Routing& routing, Range items) {
  const int groups = op.out.stride() / kGroup;
  for (int item = items.begin; item < items.end; ++item) {
    const int row = item / groups, column = item % groups * kGroup;
    Group sums = {};
    for (int rank = 0; rank < op.chosen; ++rank) {
      const Choice& choice = routing.choices[row * op.chosen + rank];
      for (int v = 0; v < kGroupVectors; ++v) {
        const int k = column + v * kLanes;
        const Floats result = load_some(routing.results.row(choice.place) + k, op.out.width - k, 0.0f);
        sums[v] = multiply_add(splat(choice.weight), result, sums[v]);
      }
    }
    float* out = op.out.row(row) + column;
    for (int v = 0; v < kGroupVectors; ++v, out += kLanes) store(out, op.accumulate ? load(out) + sums[v] : sums[v]);
  }
}

inline void experts(const Experts& op, Work& work) {
  const Routing routing(op);
  // Sharing out a few rows would cost more than choosing for them.
  const int parts = op.rows > 8 ? work.threads : 1;
  work.each(parts, [=](int part, int) {
    const Range rows = part_of(op.rows, part, parts);
    for (int row = rows.begin; row < rows.end; ++row) choose(op, row, routing.choices + row * op.chosen);
  });
  work.each(1, [=](int, int) { group_by_expert(routing, op.down->experts); });

  const Linear gate_up{op.gate_up, op.in, routing.inner, op.rows, op.norm, op.epsilon, false, routing.staged};
  multiply_blocks(gate_up, routing, work, [=]<class Inputs>(const Linear& own, Inputs*, int part, int parts) {
    scatter_inputs<Inputs>(own, routing, op.chosen, part, parts);
  });
  const Linear down{op.down, routing.inner, routing.results, routing.count, nullptr, 0.0f, false, routing.staged};
  multiply_blocks(down, routing, work, [=]<class Inputs>(const Linear& own, Inputs*, int part, int parts) {
    stage_places<Inputs>(own, routing, part, parts);
  });
  work.split(op.rows * (op.out.stride() / kGroup), [=](Range items, int) { add_results(op, routing, items); });
}

}  // namespace sooner::SOONER_VARIANT
