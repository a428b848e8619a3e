// Drives the index without Python, for the sanitizers. See sanitize.mk.

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <stdexcept>

#include "index.h"

using namespace sooner::suffix;

namespace {

void expect(bool condition, const char* claim) {
  if (condition) return;
  std::fprintf(stderr, "not true: %s\n", claim);
  std::abort();
}

Sequences random_text(std::mt19937& random, size_t length) {
  Sequences text{std::vector<Token>(length), {0, static_cast<int64_t>(length)}};
  const unsigned vocabulary = 1 + random() % 6;
  for (Token& token : text.tokens) token = static_cast<Token>(random() % vocabulary);
  return text;
}

void serve_requests(Index& index, int64_t first_id) {
  std::mt19937 random(first_id);
  for (int64_t id = first_id; id < first_id + 60; ++id) {
    index.start(id, random_text(random, random() % 200).tokens, {random() % 2, random() % 2 == 0, true});
    for (int step = 0; step < 20; ++step) {
      const bool is_huge = id == first_id && step == 0;
      index.extend({id}, random_text(random, is_huge ? SharedText::kPassageLimit + 99 : random() % 60));
      DraftQuery query{{id}, {{40, 30, 0.01, 0, step % 4 != 0}}, random_text(random, random() % 20), {}};
      if (step % 5 == 0) query.contexts = random_text(random, random() % 20);
      const Drafts drafts = index.draft(std::move(query));
      for (int32_t node = 0; node < std::ssize(drafts.tokens); ++node) {
        expect(drafts.parents[node] < node, "parents come first");
        expect(drafts.probs[node] <= (node ? drafts.probs[node - 1] : 1), "nodes come likeliest first");
      }
      if (random() % 50 == 0) index.forget(id);
    }
    index.stop(id);
    if (id % 16 == 0) index.add_responses(index.responses());
  }
}

void share_between_threads() {
  constexpr size_t kBound = 10'000;
  Index index(kBound);
  index.run_in_background();
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 4; ++thread) threads.emplace_back(serve_requests, std::ref(index), thread * 1000);
  for (int round = 0; round < 50; ++round) {
    index.close();
    index.run_in_background();
    expect(index.shared_tokens() <= kBound, "the bound holds");
  }
  threads.clear();
  std::mt19937 random(0);
  index.add_responses({random_text(random, 2 * kBound), {0}});  // Still running when the index is destroyed.
}

void wrap_serial_numbers() {
  std::mt19937 random(0);
  ChainTable table(std::pmr::new_delete_resource(), UINT32_MAX - 5000);
  std::deque<uint32_t> keys;
  for (int push = 0; push < 10'000; ++push) {
    const uint32_t key = random() % 200 * 0x9e3779b1;
    size_t place = table.newest(key);
    for (size_t expected = keys.size(); expected-- > 0;) {
      if (keys[expected] != key) continue;
      expect(place == expected, "a chain lists each place of its key");
      place = table.older(place);
    }
    expect(place >= table.size(), "a chain ends with the queue");
    table.push_back(key);
    keys.push_back(key);
    if (keys.size() > 300) {
      table.pop_front();
      keys.pop_front();
    }
  }
}

void bound_the_queue() {
  Worker worker;
  worker.open();
  std::atomic<size_t> done = 0;
  for (size_t job = 1; job <= 3 * Worker::kMaxQueuedJobs; ++job) {
    worker.submit([&] { std::this_thread::sleep_for(std::chrono::microseconds(20)), ++done; }, 1);
    expect(worker.queued_jobs() <= Worker::kMaxQueuedJobs, "the queue is bounded in jobs");
  }
  worker.submit([&] { ++done; }, Worker::kMaxQueuedTokens + 1);
  expect(done == 3 * Worker::kMaxQueuedJobs + 1, "the queue is bounded in tokens");
}

void surface_a_failure() {
  Worker worker;
  worker.open();
  worker.submit([] { throw std::bad_alloc(); }, 0);
  try {
    worker.pause().unlock();
  } catch (const std::runtime_error&) {
    return;
  }
  expect(false, "a failed job is reported");
}

void outlive_calibrations() {
  Index index(100);
  index.start(0, {1, 2, 1, 2}, {});
  for (int64_t id = 1; id < 1100; ++id) {
    index.start(id, {}, {static_cast<uint64_t>(id)});
    index.stop(id);
  }
  expect(!index.draft({{0}, {{4, 4, 0.01, 0, true}}, {}, {}}).tokens.empty(), "a request keeps its calibration");
}

}  // namespace

int main() {
  share_between_threads();
  wrap_serial_numbers();
  outlive_calibrations();
  bound_the_queue();
  surface_a_failure();
  std::puts("suffix index: ok");
}
