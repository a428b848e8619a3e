#pragma once

#include <deque>
#include <optional>
#include <unordered_map>
#include <vector>

#include "huge_pages.h"
#include "occurrence.h"

namespace sooner::suffix {

// Token sequences end to end: sequence i is tokens[offsets[i] .. offsets[i + 1]).
struct Sequences {
  std::vector<Token> tokens;
  std::vector<int64_t> offsets = {0};

  size_t size() const { return offsets.size() - 1; }
  Tokens operator[](size_t i) const { return Tokens(tokens).subspan(offsets[i], offsets[i + 1] - offsets[i]); }
};

struct Responses {
  Sequences sequences;
  std::vector<uint64_t> partitions;
};

// The newest `max_tokens` tokens of all responses, finished or not.
class SharedText {
 public:
  static constexpr size_t kSampleSize = 32;
  // The most places read per order, those passed over included: the asker's own, and forgotten ones.
  static constexpr size_t kWalkLimit = 4 * kSampleSize;
  // Longer responses are stored in pieces, so that an endless one is never copied whole and frees its old tokens.
  static constexpr size_t kPassageLimit = 8192;

  // The end of a response that is still growing.
  struct Writer {
    int64_t owner;
    uint64_t partition;
    bool is_removable = false;
    std::optional<uint32_t> passage = std::nullopt;
  };

  explicit SharedText(size_t max_tokens) : max_tokens_(max_tokens) {}

  bool is_enabled() const { return max_tokens_ > 0; }
  size_t size() const { return places_.size(); }

  void append(Writer& writer, Tokens tokens);
  void finish(Writer& writer);
  // Hides a removable response for good. Its tokens count against the bound until they are the oldest.
  void forget(int64_t owner);

  // Adds up to kSampleSize occurrences of the end of `context` in other responses of the asker's partition: those
  // that open as its `written` tokens of output do, then highest order first, then newest first.
  void find(Tokens context, size_t written, const Writer& asker, std::vector<Occurrence>& found) const;

  // What is stored, oldest first.
  Responses responses() const;

 private:
  struct Passage {
    std::vector<Token> tokens;
    int64_t owner = 0;
    uint64_t partition = 0;
    uint32_t evicted = 0;  // Leading tokens that no longer count.
    bool is_first = true;  // Of its response's pieces.
    bool is_open = true;
    bool is_forgotten = false;
  };

  struct Place {
    uint32_t passage;
    uint32_t offset;
  };

  Tokens append_run(Writer& writer, Tokens tokens);
  uint32_t open_passage(const Writer& writer);
  void free_if_spent(uint32_t passage);
  void evict_oldest();

  size_t max_tokens_;
  HugePagePool memory_;
  PagedQueue<Place> places_{&memory_};  // One per token, in order of arrival, in step with tables_.
  ContextTables tables_{&memory_};
  std::deque<Passage> passages_;
  std::vector<uint32_t> free_passages_;
  std::unordered_multimap<int64_t, uint32_t> removable_;  // Passages by owner.
};

}  // namespace sooner::suffix
