#include "own_text.h"

#include <stdexcept>

#include "estimate.h"

namespace sooner::suffix {

void OwnText::append(Tokens tokens) {
  if (tokens_.size() + tokens.size() > ChainTable::kMaxSize) throw std::length_error("a request exceeds 2^30 tokens");
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
}

void OwnText::index_new_tokens() {
  while (!is_indexed()) tables_.push_back(context_keys(tokens().first(tables_.size()), 0));
}

void OwnText::find(Tokens context, std::vector<Occurrence>& found) const {
  const Tokens text = tokens();
  const bool is_tail = match_length(text, context) == std::min(context.size(), kMaxMatch);
  const ContextKeys keys = context_keys(context, 0);
  tables_.prefetch(keys, ContextTables::kLookUpStages);
  Sample<kSampleSize> sample;

  for (size_t level = kOrders.size(); level-- > 0 && !sample.is_full();) {
    if (context.size() < kOrders[level]) continue;
    const auto consider = [&](size_t place) {
      if (sample.contains(place)) return;
      const size_t length = match_length(text.first(place), context);
      if (length < kOrders[level]) return;
      sample.add(place);
      const Token* next = &text[place];
      found.push_back({next, text.data() + text.size(), is_tail ? next : nullptr, static_cast<uint16_t>(length), 0,
                       estimate::own_weight(text.size() - place)});
    };
    for (size_t place = text.size(); place-- > std::max<size_t>(tables_.size(), 1) && !sample.is_full();) {
      if (text[place - 1] == context.back()) consider(place);
    }
    const ChainTable& table = tables_[level];
    for (size_t place = table.newest(keys[level]); place < table.size() && !sample.is_full();
         place = table.older(place)) {
      consider(place);
    }
  }
}

}  // namespace sooner::suffix
