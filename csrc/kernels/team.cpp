#include "team.h"

#include <pthread.h>
#if defined(__APPLE__)
#include <pthread/qos.h>
#endif

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <system_error>
#include <thread>

namespace sooner {
namespace {

using namespace std::chrono_literals;

// An item seldom takes longer than this, so its thread has probably lost its core, and could use the waiter's.
constexpr auto kWithinRun = 200us;
// Waking takes tens of microseconds, so helpers stay up for the Python between two passes.
constexpr auto kBetweenRuns = 1000us;
constexpr int kSpinsPerLook = 256;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // Most cores take no time for `yield`, and the spinning would then hammer the cache line.
#endif
}

// Linux moves busy threads there by itself. macOS goes by what a thread says of its work.
void prefer_performance_cores() {
#if defined(__APPLE__)
  pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0);
#endif
}

}  // namespace

// The caller of `run`, and helpers. Items are numbered on from phase to phase, for ever, so a thread that comes back
// late can claim nothing of a phase that is over. It touches the work only while it holds a claim.
class Team {
 public:
  // Teams are never destroyed. Each serves one caller at a time.
  static Team& borrow(int threads) {
    // A forked child has no helpers, so it forgets its parent's teams.
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { newest_ = nullptr; });
    for (Team* team = newest_; team; team = team->older_) {
      if (team->threads_ == threads && !team->is_borrowed_.exchange(true)) return *team;
    }
    Team* team = new Team(threads);
    while (!newest_.compare_exchange_weak(team->older_, team)) {
    }
    return *team;
  }

  void run_and_give_back(const Work& work) {
    work_ = &work, phase_ = 0, is_running_ = true;
    for (begin_phase(0); is_running_;) wait(0, help(0));
    is_borrowed_ = false;
  }

 private:
  using Number = std::uint64_t;

  explicit Team(int threads) : threads_(threads), parts_(threads) {
    try {
      for (int thread = 1; thread < threads; ++thread) {
        std::thread([this, thread] {
          prefer_performance_cores();
          while (true) wait(thread, help(thread));
        }).detach();
      }
    } catch (const std::system_error&) {  // Those that could be started do the others' parts.
    }
  }

  // Offers the next phase that is worth sharing, and does those before it.
  void begin_phase(int thread) {
    for (; phase_ < work_->phases_.size(); ++phase_) {
      const Work::Phase& phase = work_->phases_[phase_];
      if (const int items = phase.count(); items > 1) {
        const Number first = end_.load(std::memory_order_relaxed);
        first_.store(first, std::memory_order_relaxed);
        end_ = first + items;
        return wake();
      } else if (items) {
        work_->perform(phase, 0, thread);
      }
    }
    is_running_ = false;
    wake();
  }

  // Does items until none is left to claim, and returns the end of the last phase that it saw.
  Number help(int thread) {
    while (true) {
      // If the phase changes between these loads, `first` is no less than `end`.
      const Number end = end_.load(std::memory_order_acquire), first = first_.load(std::memory_order_relaxed);
      Number count = 0;
      for (int offset = 0; offset < threads_ && first < end; ++offset) {
        const int part = (thread + offset) % threads_;
        const Range range = part_of(end - first, part, threads_);
        std::atomic<Number>& next = parts_[part].next;
        for (Number seen = next.load(std::memory_order_relaxed), item;
             (item = std::max(seen, first + range.begin)) < first + range.end;) {
          if (!next.compare_exchange_weak(seen, item + 1, std::memory_order_relaxed)) continue;
          work_->perform(work_->phases_[phase_], int(item - first), thread);
          seen = item + 1, ++count;
        }
      }
      if (!count || done_.fetch_add(count, std::memory_order_acq_rel) + count != end) return end;
      ++phase_;
      begin_phase(thread);
    }
  }

  void wait(int thread, Number end) {
    const auto has_news = [&] { return end_ != end || (thread == 0 && !is_running_); };
    std::chrono::steady_clock::time_point since;
    for (int spins = 1; !has_news(); ++spins) {
      relax();
      if (spins % kSpinsPerLook) continue;
      const auto now = std::chrono::steady_clock::now();
      if (spins == kSpinsPerLook) since = now;
      const bool is_running = is_running_;
      if (now - since > (is_running ? kWithinRun : kBetweenRuns)) {
        const int rung = bell_.fetch_or(kHasSleeper) | kHasSleeper;
        if (!has_news()) bell_.wait(rung);
        spins = 0;
      } else if (!is_running) {
        std::this_thread::yield();  // To the server's other threads.
      }
    }
  }

  void wake() {
    if (int rung = bell_; rung & kHasSleeper && bell_.compare_exchange_strong(rung, (rung + 1) & kRounds)) {
      bell_.notify_all();
    }
  }

  static constexpr int kHasSleeper = 1, kRounds = (1 << 30) - 1;
  static inline std::atomic<Team*> newest_{nullptr};

  struct alignas(128) Part {
    std::atomic<Number> next{0};
  };

  const int threads_;
  std::vector<Part> parts_;
  Team* older_ = nullptr;
  std::atomic<bool> is_borrowed_{true};
  const Work* work_ = nullptr;

  alignas(128) std::atomic<Number> first_{0};
  std::atomic<Number> end_{0}, done_{0};
  std::size_t phase_ = 0;
  std::atomic<bool> is_running_{false};
  std::atomic<int> bell_{0};
};

void Work::add(Call call, const void* state, std::size_t bytes, int items, const int* repeats) {
  phases_.push_back({call, states_.size(), items, repeats});
  states_.resize(states_.size() + (bytes + sizeof(Block) - 1) / sizeof(Block));
  std::memcpy(&states_[phases_.back().state], state, bytes);
}

void Work::run() {
  if (threads > 1) {
    Team::borrow(threads).run_and_give_back(*this);
  } else {
    for (const Phase& phase : phases_) {
      for (int item = 0, count = phase.count(); item < count; ++item) perform(phase, item, 0);
    }
  }
  phases_.clear(), states_.clear();
}

}  // namespace sooner
