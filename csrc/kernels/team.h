// The threads of one native call: a barrier, and work that is dealt out evenly and stolen by whoever is idle.
#pragma once

namespace sooner {

struct Team;

struct Range {
  int begin, end;
};

class Worker {
 public:
  Worker(Team& team, int index, int count) : index(index), count(count), team_(team) {}

  const int index, count;

  // This thread's even part of `items`.
  Range part(int items) const;
  void barrier();
  // Every thread calls deal, then barrier, then claim until it fails, then barrier. Each thread's items are
  // consecutive, so that it streams through memory.
  void deal(int items);
  bool claim(int& item);

 private:
  Team& team_;
};

// Runs `job`, which must not throw, on up to `threads` threads.
void run_team(int threads, void (*job)(Worker&, const void*), const void* state);

template <class Job>
void run_team(int threads, const Job& job) {
  run_team(threads, [](Worker& worker, const void* state) { (*static_cast<const Job*>(state))(worker); }, &job);
}

}  // namespace sooner
