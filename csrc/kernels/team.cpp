#include "team.h"

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace sooner {
namespace {

// Tens of microseconds. A longer wait means that a thread lost its core, perhaps to the one that is waiting.
constexpr int kSpinsBeforeYield = 2000;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

std::uint64_t join(Range range) { return std::uint64_t(range.begin) << 32 | std::uint32_t(range.end); }
Range split(std::uint64_t word) { return {int(word >> 32), int(word & 0xffffffff)}; }

}  // namespace

struct Team {
  struct alignas(128) Queue {
    std::atomic<std::uint64_t> range{0};
  };

  explicit Team(int threads) : queues(threads) {}

  std::vector<Queue> queues;
  alignas(128) std::atomic<int> arrived{0};
  alignas(128) std::atomic<unsigned> round{0};
};

Range Worker::part(int items) const {
  return {int(std::int64_t{items} * index / count), int(std::int64_t{items} * (index + 1) / count)};
}

// A step has hundreds of barriers, and libgomp's makes a system call at each.
void Worker::barrier() {
  const unsigned round = team_.round.load(std::memory_order_relaxed);
  if (team_.arrived.fetch_add(1, std::memory_order_acq_rel) == count - 1) {
    team_.arrived.store(0, std::memory_order_relaxed);
    team_.round.store(round + 1, std::memory_order_release);
    return;
  }
  for (int spins = 0; team_.round.load(std::memory_order_acquire) == round;) {
    if (spins < kSpinsBeforeYield) {
      ++spins;
      relax();
    } else {
      std::this_thread::yield();
    }
  }
}

void Worker::deal(int items) { team_.queues[index].range.store(join(part(items)), std::memory_order_relaxed); }

bool Worker::claim(int& item) {
  for (int offset = 0; offset < count; ++offset) {
    auto& queue = team_.queues[(index + offset) % count].range;
    std::uint64_t seen = queue.load(std::memory_order_relaxed);
    for (Range range = split(seen); range.begin < range.end; range = split(seen)) {
      // The owner takes the front item; a thief takes the back half, and leaves the owner's stream alone.
      item = offset == 0 ? range.begin : range.begin + (range.end - range.begin) / 2;
      const Range left = offset == 0 ? Range{item + 1, range.end} : Range{range.begin, item};
      if (!queue.compare_exchange_weak(seen, join(left), std::memory_order_relaxed)) continue;
      if (offset != 0) team_.queues[index].range.store(join({item + 1, range.end}), std::memory_order_relaxed);
      return true;
    }
  }
  return false;
}

void run_team(int threads, void (*job)(Worker&, const void*), const void* state) {
  Team team(threads);
#ifdef _OPENMP
  if (threads > 1) {
#pragma omp parallel num_threads(threads)
    {
      Worker worker(team, omp_get_thread_num(), omp_get_num_threads());
      job(worker, state);
    }
    return;
  }
#endif
  Worker worker(team, 0, 1);
  job(worker, state);
}

}  // namespace sooner
