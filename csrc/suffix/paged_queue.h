#pragma once

#include <cstddef>
#include <memory_resource>
#include <type_traits>
#include <vector>

namespace sooner::suffix {

// A random-access queue whose items never move, so growing neither stalls nor doubles the memory in use.
template <typename T>
class PagedQueue {
  static_assert(std::is_trivial_v<T>);

 public:
  explicit PagedQueue(std::pmr::memory_resource* memory) : allocator_(memory) {}
  PagedQueue(PagedQueue&&) = default;
  ~PagedQueue() {
    for (size_t page = first_ / kPage; page < pages_.size(); ++page) allocator_.deallocate(pages_[page], kPage);
  }

  size_t size() const { return size_; }

  T& operator[](size_t index) { return pages_[(first_ + index) / kPage][(first_ + index) % kPage]; }
  const T& operator[](size_t index) const { return pages_[(first_ + index) / kPage][(first_ + index) % kPage]; }

  void push_back(T item) {
    if (first_ + size_ == pages_.size() * kPage) pages_.push_back(allocator_.allocate(kPage));
    (*this)[size_++] = item;
  }

  void pop_front() {
    --size_;
    if (++first_ % kPage != 0) return;
    const size_t spent = first_ / kPage;
    allocator_.deallocate(pages_[spent - 1], kPage);
    if (2 * spent >= pages_.size()) {
      pages_.erase(pages_.begin(), pages_.begin() + spent);
      first_ = 0;
    }
  }

 private:
  static constexpr size_t kPage = 1024;

  std::pmr::polymorphic_allocator<T> allocator_;
  std::vector<T*> pages_;
  size_t first_ = 0;
  size_t size_ = 0;
};

}  // namespace sooner::suffix
