#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

namespace sooner::suffix {

// Runs jobs one at a time, in order: on a thread of its own while open, else before submit() returns.
//
// A caller that has to wait runs the queued jobs itself, so it never depends on the thread being scheduled. A job
// that throws may have left its work half done: later jobs are dropped, and every later call throws.
//
// A fork waits for the job in progress. The child has no thread, so it finds the worker closed.
class Worker {
 public:
  static constexpr size_t kMaxQueuedJobs = 1024;
  static constexpr size_t kMaxQueuedTokens = size_t{1} << 20;

  Worker();
  ~Worker();

  void open();

  // Waits if the queue is over either bound, counting this job and the `tokens` that it holds.
  void submit(std::function<void()> job, size_t tokens);

  // Finishes the jobs submitted so far. No other starts while the returned lock is held.
  [[nodiscard]] std::unique_lock<std::mutex> pause();

  // Finishes the queue and ends the thread. Later jobs run synchronously.
  void close();

  size_t queued_jobs() const;

 private:
  struct Job {
    std::function<void()> run;
    size_t tokens;
  };

  // Waking a thread costs its waker more than a small update does. While jobs keep coming, the thread therefore
  // looks for them after each nap, and only asks to be woken after many naps in vain.
  static constexpr std::chrono::milliseconds kNap{1};
  static constexpr int kMaxNaps = 100;

  static void before_fork();
  static void after_fork();
  static void after_fork_in_child();

  void serve();
  void run_queued();  // Needs running_.
  void throw_if_failed() const;

  std::mutex running_;  // Taken before mutex_.
  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Job> queue_;
  size_t queued_tokens_ = 0;
  std::optional<std::string> failure_;
  bool is_serving_ = false;
  bool needs_waking_ = false;
  std::mutex opening_;  // Guards thread_.
  std::thread thread_;
};

}  // namespace sooner::suffix
