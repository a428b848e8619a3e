#pragma once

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

  // Adds up to kSampleSize occurrences of the end of `context`: highest order first, then newest first.
  void find(Tokens context, std::vector<Occurrence>& found) const;

 private:
  std::vector<Token> tokens_;
  ContextTables tables_;
};

}  // namespace sooner::suffix
