// For the sanitizers: the portable kernels alone, on plain threads. ThreadSanitizer cannot see how libgomp starts and
// joins its own, so this stands in for the three functions of it that team.cpp calls.
#include <thread>
#include <vector>

#include "dispatch.h"

namespace sooner {
namespace portable {
extern const Kernels kernels;
}

std::vector<const Kernels*> supported_variants() { return {&portable::kernels}; }

}  // namespace sooner

namespace {
thread_local int own_index = 0, team_size = 1;
}

extern "C" {
int omp_get_thread_num() { return own_index; }
int omp_get_num_threads() { return team_size; }

void GOMP_parallel(void (*job)(void*), void* state, unsigned count, unsigned) {
  std::vector<std::jthread> threads;
  for (unsigned index = 0; index < count; ++index) {
    threads.emplace_back([=] { own_index = index, team_size = count, job(state); });
  }
}
}
