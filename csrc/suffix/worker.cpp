#include "worker.h"

#include <pthread.h>

#include <memory>
#include <stdexcept>
#include <unordered_set>

#ifdef __linux__
#include <sched.h>
#endif

namespace sooner::suffix {

namespace {

// Linux lets a thread that has just been woken take the core of the one that woke it, unless it is a batch thread.
void avoid_preempting_callers() {
#ifdef __linux__
  const sched_param priority{};
  pthread_setschedparam(pthread_self(), SCHED_BATCH, &priority);
#endif
}

struct Registry {
  std::mutex mutex;
  std::unordered_set<Worker*> workers;
};

Registry& registry() {
  static auto* const only = new Registry;  // Never destroyed, since a worker may outlive static objects.
  return *only;
}

}  // namespace

Worker::Worker() {
  [[maybe_unused]] static const int once = pthread_atfork(before_fork, after_fork, after_fork_in_child);
  const std::lock_guard lock(registry().mutex);
  registry().workers.insert(this);
}

Worker::~Worker() {
  close();
  const std::lock_guard lock(registry().mutex);
  registry().workers.erase(this);
}

void Worker::before_fork() {
  registry().mutex.lock();
  for (Worker* worker : registry().workers) {
    worker->opening_.lock();
    worker->running_.lock();
    worker->mutex_.lock();
  }
}

void Worker::after_fork() {
  for (Worker* worker : registry().workers) {
    worker->mutex_.unlock();
    worker->running_.unlock();
    worker->opening_.unlock();
  }
  registry().mutex.unlock();
}

void Worker::after_fork_in_child() {
  for (Worker* worker : registry().workers) {
    // Made anew in place: joining the missing thread, or destroying what it waits on, would never return.
    std::construct_at(&worker->thread_);
    std::construct_at(&worker->wake_);
    worker->is_serving_ = worker->needs_waking_ = false;
  }
  after_fork();
}

void Worker::open() {
  const std::lock_guard opening(opening_);
  if (thread_.joinable()) return;
  const std::lock_guard lock(mutex_);
  thread_ = std::thread(&Worker::serve, this);
  is_serving_ = true;
}

void Worker::submit(std::function<void()> job, size_t tokens) {
  throw_if_failed();
  std::unique_lock lock(mutex_);
  queue_.push_back({std::move(job), tokens});
  queued_tokens_ += tokens;
  const bool can_wait = is_serving_ && queue_.size() <= kMaxQueuedJobs && queued_tokens_ <= kMaxQueuedTokens;
  const bool needs_waking = needs_waking_;
  lock.unlock();
  if (!can_wait) {
    pause().unlock();
  } else if (needs_waking) {
    wake_.notify_one();
  }
}

std::unique_lock<std::mutex> Worker::pause() {
  std::unique_lock running(running_);
  run_queued();
  throw_if_failed();
  return running;
}

void Worker::close() {
  const std::lock_guard opening(opening_);
  {
    const std::lock_guard lock(mutex_);
    is_serving_ = false;
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
}

size_t Worker::queued_jobs() const {
  const std::lock_guard lock(mutex_);
  return queue_.size();
}

void Worker::serve() {
  avoid_preempting_callers();
  while (true) {
    {
      std::unique_lock lock(mutex_);
      const auto has_news = [this] { return !queue_.empty() || !is_serving_; };
      for (int naps = 0; naps < kMaxNaps && !has_news(); ++naps) wake_.wait_for(lock, kNap);
      needs_waking_ = true;
      wake_.wait(lock, has_news);
      needs_waking_ = false;
      if (queue_.empty()) return;
    }
    const std::lock_guard running(running_);
    run_queued();
  }
}

void Worker::run_queued() {
  // Only those queued by now, so that busy submitters cannot keep a waiting caller here.
  for (size_t left = queued_jobs(); left > 0; --left) {
    std::unique_lock lock(mutex_);
    const Job job = std::move(queue_.front());
    queue_.pop_front();
    queued_tokens_ -= job.tokens;
    if (failure_) continue;
    lock.unlock();
    try {
      job.run();
    } catch (const std::exception& error) {
      lock.lock();
      failure_ = error.what();
    }
  }
}

void Worker::throw_if_failed() const {
  const std::lock_guard lock(mutex_);
  if (failure_) throw std::runtime_error("an update of the suffix index failed (" + *failure_ + "); make a new index");
}

}  // namespace sooner::suffix
