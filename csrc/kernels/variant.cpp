// Compiled once per instruction set, each time into the namespace SOONER_VARIANT.
#include "attention.h"
#include "linear.h"
#include "sampling.h"

#define SOONER_QUOTE(name) #name
#define SOONER_NAME(name) SOONER_QUOTE(name)

namespace sooner::SOONER_VARIANT {

static void place(const Placement& op, Worker& worker) {
  const Range mine = worker.part(op.rows);
  for (int row = mine.begin; row < mine.end; ++row) {
    const float* from = op.in.row(row);
    float* to = op.out.row(row) + op.first_column;
    const float scale = op.norm ? inverse_rms(from, op.in.width, op.epsilon) : 1.0f;
    for (int i = 0; i < op.in.width; ++i) to[i] = op.norm ? from[i] * scale * op.norm[i] : from[i];
  }
  worker.barrier();
}

static float read_memory(const float* data, std::size_t count, int streams, int prefetch_bytes) {
  constexpr int kStep = 32;
  const std::size_t length = count / streams / kStep * kStep;
  Bits seen{};
  for (std::size_t i = 0; i < length; i += kStep) {
    for (int stream = 0; stream < streams; ++stream) {
      const float* from = data + stream * length + i;
      if (prefetch_bytes) {
        for (int line = 0; line < kStep; line += 16) __builtin_prefetch(from + line + prefetch_bytes / 4, 0, 2);
      }
      SOONER_UNROLL for (int k = 0; k < kStep; k += kLanes) seen |= Bits(load(from + k));
    }
  }
  return sum_of(Floats(seen));
}

extern const Kernels kernels{
    .name = SOONER_NAME(SOONER_VARIANT),
    .packed_bytes = packed_bytes,
    .staged_bytes = staged_bytes,
    .pack = pack,
    .embed = embed,
    .linear = linear,
    .place = place,
    .attention = attention,
    .draw = draw,
    .rank = rank,
    .filter = filter,
    .noise = noise,
    .read = read_memory,
};

}  // namespace sooner::SOONER_VARIANT
