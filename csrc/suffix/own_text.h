#pragma once

#include <optional>
#include <vector>

#include "occurrence.h"

namespace sooner::suffix {

// One request's prompt and output. Appending is apart from indexing, and look-ups scan whatever is not indexed
// yet, so they give the same answer however far the indexing lags.
class OwnText {
 public:
  static constexpr size_t kSampleSize = 16;

  Tokens tokens() const { return tokens_; }
  bool is_indexed() const { return tables_.size() == tokens_.size(); }

  void append(Tokens tokens);
  void index_new_tokens();

  // Adds up to kSampleSize occurrences of the end of `context`: those that would resume the last copy, then highest
  // order first, then newest first.
  void find(Tokens context, std::vector<Occurrence>& found) const;

  // Notes where the text is copying from, if the strongest of the occurrences of its end is a long one of its own.
  void track_copy(std::span<const Occurrence> found);

 private:
  static constexpr size_t kMinCopy = 12;  // The shortest match that counts as a copy.
  static constexpr size_t kMaxEdit = 32;  // The most tokens that an edit may insert, or delete.

  struct Copy {
    size_t source;   // The place that was to be copied next,
    size_t strayed;  // and the tokens written since the text parted from it.
  };

  void find_resumptions(Tokens context, bool is_tail, Sample<kSampleSize>& sample,
                        std::vector<Occurrence>& found) const;
  Occurrence occurrence(size_t place, size_t length, bool is_tail) const;

  std::vector<Token> tokens_;
  ContextTables tables_{std::pmr::new_delete_resource()};
  std::optional<Copy> copy_;
};

}  // namespace sooner::suffix
