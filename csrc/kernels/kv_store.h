// The pages of one model's KV cache, in memory that the caller owns.
#pragma once

#include <vector>

#include "kernels.h"

namespace sooner {

class KvStore {
 public:
  KvStore(Format format, int layers, int heads, int head_dim);

  void attach(std::byte* memory, std::size_t bytes);
  // Copies every layer's keys and values between slots, numbered page * kPageTokens + offset, in the order given.
  void move(const std::vector<std::int32_t>& sources, const std::vector<std::int32_t>& targets, int threads);

  const KvLayout& layout() const { return layout_; }
  int page_count() const { return page_count_; }

 private:
  KvLayout layout_;
  int page_count_ = 0;
};

}  // namespace sooner
