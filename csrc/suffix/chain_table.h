#pragma once

#include <bit>
#include <cstdint>

#include "paged_queue.h"

namespace sooner::suffix {

// A queue of keys that can list the places holding any one key, newest first. Index 0 is the oldest place.
//
// A bucket lists the newest place of each of its keys, and each place points to the previous one with its key.
// Every link leads to an older place, so dropping the oldest needs no repair: a link that leaves the queue ends its
// list. Links are serial numbers modulo 2^32, which a place keeps as the queue advances.
class ChainTable {
 public:
  static constexpr size_t kMaxSize = size_t{1} << 30;

  explicit ChainTable(std::pmr::memory_resource* memory, uint32_t first_serial = 0)
      : links_(memory), heads_(memory), first_(first_serial) {
    heads_.push_back(no_place());
  }

  size_t size() const { return links_.size(); }

  // These two return an index of at least size() if there is no such place.
  size_t newest(uint32_t key) const {
    uint32_t serial = head(bucket(key));
    while (is_live(serial) && link(serial).key != key) serial = link(serial).next_key;
    return index(serial);
  }
  size_t older(size_t place) const { return index(links_[place].same_key); }

  void push_back(uint32_t key);
  void pop_front() {
    links_.pop_front();
    ++first_;
  }

  // Starts one of the dependent reads of a look-up, so that several tables can wait for memory together.
  // Stage 0 is the bucket, and stage n its nth key; each reads what the stages before it fetched.
  static constexpr int kPrefetchStages = 4;
  void prefetch(uint32_t key, int stage) const { prefetch_bucket(bucket(key), stage); }

 private:
  struct Link {
    uint32_t key;
    uint32_t same_key;
    uint32_t next_key;
  };

  uint32_t index(uint32_t serial) const { return serial - first_; }
  uint32_t no_place() const { return first_ - 1; }
  bool is_live(uint32_t serial) const { return index(serial) < size(); }
  Link& link(uint32_t serial) { return links_[index(serial)]; }
  const Link& link(uint32_t serial) const { return links_[index(serial)]; }

  // Linear hashing: the table grows by splitting one bucket at a time, and is never rebuilt.
  size_t bucket(uint32_t key) const {
    const size_t half = std::bit_floor(heads_.size());
    const size_t wide = key & (2 * half - 1);
    return wide < heads_.size() ? wide : wide - half;
  }

  // A head left alone for 2^32 pushes looks live again, but then it points into another bucket.
  uint32_t head(size_t of_bucket) const {
    const uint32_t serial = heads_[of_bucket];
    return is_live(serial) && bucket(link(serial).key) == of_bucket ? serial : no_place();
  }

  void prefetch_bucket(size_t of_bucket, int stage) const {
    const uint32_t* from = &heads_[of_bucket];
    for (; stage > 0 && is_live(*from); --stage) from = &link(*from).next_key;
    // Nothing but a volatile statement keeps a compiler from dropping a function that only prefetches.
    asm volatile("" : : "r"(from));
    __builtin_prefetch(from);
  }

  void split_bucket();

  PagedQueue<Link> links_;
  PagedQueue<uint32_t> heads_;
  uint32_t first_;
};

}  // namespace sooner::suffix
