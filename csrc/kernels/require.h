#pragma once

#include <stdexcept>

namespace sooner {

// Kernels trust their arguments, so whatever comes from Python passes through here first. Raises ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

constexpr int kMaxDimension = 1 << 24;  // keeps index arithmetic far from overflow
constexpr int kMaxThreads = 1024;

inline void require_dimension(int size) { require(size > 0 && size <= kMaxDimension, "a dimension is out of range"); }
inline void require_threads(int threads) {
  require(threads > 0 && threads <= kMaxThreads, "threads must be from 1 to 1024");
}

}  // namespace sooner
