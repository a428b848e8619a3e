#pragma once

#include <array>
#include <cstdint>

#include "context_tables.h"

namespace sooner::suffix {

// What follows a finished response. It takes votes like a token, but is never drafted.
inline constexpr Token kEndOfResponse = -1;

// kResumed is the request's own text, just after the place that it last copied from.
enum class Source : uint8_t { kShared, kOwn, kResumed };

// An earlier place where the text ended as the request's does now.
struct Occurrence {
  const Token* next;  // What followed there, up to `end`.
  const Token* end;
  // Where to go on from `end`, if anywhere: kEndOfResponse, or round again if a copy catches up with its own tail.
  const Token* restart;
  uint16_t matched;  // Tokens.
  uint16_t bonus;    // How much longer than that the match counts.
  float weight;      // Of its vote, before the length is taken into account.
  Source source;
};

// The places sampled so far in one look-up, which meets a long match again at each shorter order.
template <size_t kCapacity>
class Sample {
 public:
  Sample() { places_.fill(UINT32_MAX); }

  bool is_full() const { return size_ == kCapacity; }
  size_t room() const { return kCapacity - size_; }
  // Of fixed length and without a branch, so that it compiles to a few vector comparisons.
  bool contains(size_t place) const {
    uint32_t hits = 0;
    for (const uint32_t taken : places_) hits += taken == static_cast<uint32_t>(place);
    return hits != 0;
  }
  void add(size_t place) { places_[size_++] = static_cast<uint32_t>(place); }

 private:
  std::array<uint32_t, kCapacity> places_;
  size_t size_ = 0;
};

}  // namespace sooner::suffix
