#pragma once

#include <cstddef>
#include <map>
#include <memory_resource>
#include <new>
#include <utility>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace sooner::suffix {

// Blocks of a few small sizes, cut from huge pages: in a large hash table, nearly every read would miss the TLB.
// Freed blocks are kept for reuse until the pool ends.
class HugePagePool : public std::pmr::memory_resource {
 public:
  HugePagePool() = default;
  HugePagePool(const HugePagePool&) = delete;
  ~HugePagePool() override {
    for (std::byte* chunk : chunks_) ::operator delete(chunk, std::align_val_t{kHugePage});
  }

 private:
  static constexpr size_t kHugePage = size_t{2} << 20;
  // Aligning a chunk can waste a huge page of addresses. Memory is only spent on the part that has been touched.
  static constexpr size_t kChunk = 8 * kHugePage;

  void* do_allocate(size_t bytes, size_t) override {
    if (void*& freed = freed_[bytes]; freed != nullptr) return std::exchange(freed, *static_cast<void**>(freed));
    if (used_ + bytes > kChunk) add_chunk();
    return chunks_.back() + std::exchange(used_, used_ + bytes);
  }

  void do_deallocate(void* block, size_t bytes, size_t) override {
    new (block) void*(std::exchange(freed_[bytes], block));
  }

  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  void add_chunk() {
    chunks_.reserve(chunks_.size() + 1);
    chunks_.push_back(static_cast<std::byte*>(::operator new(kChunk, std::align_val_t{kHugePage})));
    used_ = 0;
#ifdef __linux__
    // An index that stays small is spared its first huge page.
    const size_t skipped = chunks_.size() == 1 ? kHugePage : 0;
    madvise(chunks_.back() + skipped, kChunk - skipped, MADV_HUGEPAGE);
#endif
  }

  std::vector<std::byte*> chunks_;
  size_t used_ = kChunk;
  std::map<size_t, void*> freed_;  // By size. Each freed block begins with the address of the next.
};

}  // namespace sooner::suffix
