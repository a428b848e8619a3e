#include "own_text.h"

#include <stdexcept>

#include "estimate.h"

namespace sooner::suffix {

void OwnText::append(Tokens tokens) {
  if (tokens_.size() + tokens.size() > ChainTable::kMaxSize) throw std::length_error("a request exceeds 2^30 tokens");
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  for (size_t i = 0; i < tokens.size() && copy_; ++i) {
    if (copy_->strayed == 0 && tokens_[copy_->source] == tokens[i]) {
      ++copy_->source;
    } else if (++copy_->strayed > kMaxEdit) {
      copy_.reset();
    }
  }
}

void OwnText::index_new_tokens() {
  while (!is_indexed()) tables_.push_back(context_keys(tokens().first(tables_.size()), 0));
}

void OwnText::find(Tokens context, std::vector<Occurrence>& found) const {
  if (context.empty()) return;
  const Tokens text = tokens();
  const bool is_tail = match_length(text, context) == std::min(context.size(), kMaxMatch);
  const ContextKeys keys = context_keys(context, 0);
  tables_.prefetch_look_up(keys);
  Sample<kSampleSize> sample;
  if (copy_) find_resumptions(context, is_tail, sample, found);

  for (size_t level = kOrders.size(); level-- > 0 && !sample.is_full();) {
    if (context.size() < kOrders[level]) continue;
    const auto consider = [&](size_t place) {
      if (sample.contains(place)) return;
      const size_t length = match_length(text.first(place), context);
      if (length < kOrders[level]) return;
      sample.add(place);
      found.push_back(occurrence(place, length, is_tail));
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

void OwnText::track_copy(std::span<const Occurrence> found) {
  const auto strongest = std::ranges::max_element(found, {}, estimate::vote);
  if (strongest == found.end() || strongest->source == Source::kShared) return;
  if (size_t{strongest->matched} + strongest->bonus < kMinCopy) return;
  copy_ = {static_cast<size_t>(strongest->next - tokens_.data()), 0};
}

void OwnText::find_resumptions(Tokens context, bool is_tail, Sample<kSampleSize>& sample,
                               std::vector<Occurrence>& found) const {
  const size_t source = copy_->source;
  const size_t end = std::min(source + kMaxEdit, tokens_.size());
  for (size_t place = source; place < end && sample.room() > kSampleSize / 2; ++place) {
    if (tokens_[place - 1] != context.back()) continue;
    Occurrence resumed = occurrence(place, match_length(tokens().first(place), context), is_tail);
    resumed.source = Source::kResumed;
    resumed.bonus = estimate::kResumptionBonus;
    resumed.weight *= estimate::resumption_weight(place - source);
    sample.add(place);
    found.push_back(resumed);
  }
}

Occurrence OwnText::occurrence(size_t place, size_t length, bool is_tail) const {
  const Token* next = &tokens_[place];
  return {next,
          tokens_.data() + tokens_.size(),
          is_tail ? next : nullptr,
          static_cast<uint16_t>(length),
          0,
          estimate::own_weight(tokens_.size() - place),
          Source::kOwn};
}

}  // namespace sooner::suffix
