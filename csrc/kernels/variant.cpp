// Compiled once per instruction set, each time into the namespace SOONER_VARIANT.
#include "experts.h"
#include "recurrence.h"
#include "rows.h"
#include "sampling.h"
#include "sparse_attention.h"

#define SOONER_QUOTE(name) #name
#define SOONER_NAME(name) SOONER_QUOTE(name)

namespace sooner::SOONER_VARIANT {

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
    .panel = {kPanel, kPairsLines, ByteDot::kIsSigned},
    .packed_bytes = packed_bytes,
    .staged_bytes = staged_bytes,
    .pack = pack,
    .embed = embed,
    .linear = linear,
    .experts_scratch = experts_scratch,
    .experts = experts,
    .place = place,
    .multiply = multiply,
    .cap = cap,
    .attention = attention,
    .choose_groups = choose_groups,
    .weigh = weigh_rows,
    .compare = compare,
    .convolve_blocks = convolve_blocks,
    .recur = recur,
    .fold = fold_in,
    .draw = draw,
    .rank = rank,
    .filter = filter,
    .noise = noise,
    .read = read_memory,
};

}  // namespace sooner::SOONER_VARIANT
