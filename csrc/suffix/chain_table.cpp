#include "chain_table.h"

namespace sooner::suffix {

void ChainTable::push_back(uint32_t key) {
  // Three buckets to four places: short lists, for 15 bytes a place in all.
  if (4 * heads_.size() < 3 * size()) split_bucket();

  const size_t home = bucket(key);
  Link added{key, no_place(), head(home)};
  for (uint32_t* from = &added.next_key; is_live(*from); from = &link(*from).next_key) {
    if (link(*from).key == key) {
      added.same_key = *from;
      // A dead link is renewed when copied, or it could be handed on until the serial numbers wrap around to it.
      const uint32_t rest = link(*from).next_key;
      *from = is_live(rest) ? rest : no_place();
      break;
    }
  }
  heads_[home] = first_ + static_cast<uint32_t>(size());
  links_.push_back(added);
}

void ChainTable::split_bucket() {
  const size_t half = std::bit_floor(heads_.size());
  const size_t low = heads_.size() - half;
  uint32_t serial = head(low);
  heads_.push_back(no_place());
  uint32_t* ends[2] = {&heads_[low], &heads_[low + half]};
  while (is_live(serial)) {
    uint32_t*& end = ends[(link(serial).key & half) != 0];
    *end = serial;
    end = &link(serial).next_key;
    serial = *end;
  }
  *ends[0] = *ends[1] = no_place();

  // Buckets split in order, so the next ones to be read are known.
  for (int stage = 1; stage < kPrefetchStages; ++stage) {
    if (const size_t ahead = low + kPrefetchStages - stage; ahead < half) prefetch_bucket(ahead, stage);
  }
}

}  // namespace sooner::suffix
