#include "shared_text.h"

#include "estimate.h"

namespace sooner::suffix {

void SharedText::append(Writer& writer, Tokens tokens) {
  while (is_enabled() && !tokens.empty()) tokens = append_run(writer, tokens);
}

// Appends as many tokens as can wait for memory together, and returns the rest.
Tokens SharedText::append_run(Writer& writer, Tokens tokens) {
  if (!writer.passage) writer.passage = open_passage(writer);
  if (passages_[*writer.passage].tokens.size() == kPassageLimit) {
    finish(writer);
    writer.passage = open_passage(writer);
    passages_[*writer.passage].is_first = false;
  }
  std::vector<Token>& text = passages_[*writer.passage].tokens;
  std::array<ContextKeys, 8> keys;
  const size_t begin = text.size();
  const size_t count = std::min({tokens.size(), keys.size(), kPassageLimit - begin});
  for (size_t i = 0; i < count; ++i) {
    keys[i] = context_keys(text, writer.partition);
    text.push_back(tokens[i]);
  }
  tables_.prefetch(std::span(keys).first(count));
  for (size_t i = 0; i < count; ++i) {
    if (size() == max_tokens_) evict_oldest();
    tables_.push_back(keys[i]);
    places_.push_back({*writer.passage, static_cast<uint32_t>(begin + i)});
  }
  return tokens.subspan(count);
}

void SharedText::finish(Writer& writer) {
  if (!writer.passage) return;
  Passage& passage = passages_[*writer.passage];
  passage.is_open = false;
  passage.tokens.shrink_to_fit();
  free_if_spent(*writer.passage);
  writer.passage.reset();
}

void SharedText::forget(int64_t owner) {
  const auto [first, last] = removable_.equal_range(owner);
  for (auto entry = first; entry != last; ++entry) passages_[entry->second].is_forgotten = true;
  while (size() > 0 && passages_[places_[0].passage].is_forgotten) evict_oldest();
}

void SharedText::find(Tokens context, size_t written, const Writer& asker, std::vector<Occurrence>& found) const {
  if (size() == 0) return;
  Sample<kSampleSize> sample;

  const auto consider = [&](size_t place, size_t min_length) {
    const auto [number, offset] = places_[place];
    const Passage& passage = passages_[number];
    if (passage.partition != asker.partition || passage.owner == asker.owner || passage.is_forgotten) return;
    const Tokens text = passage.tokens;
    const size_t length = match_length(text.first(offset).subspan(passage.evicted), context);
    const bool opens_alike = passage.is_first && length == written && offset == written;
    if (length < min_length && !opens_alike) return;
    sample.add(place);
    const bool has_ended = !passage.is_open && text.size() < kPassageLimit;
    found.push_back({&text[offset], text.data() + text.size(), has_ended ? &kEndOfResponse : nullptr,
                     static_cast<uint16_t>(length), opens_alike ? estimate::kOpeningBonus : uint16_t{0}, 1,
                     Source::kShared});
  };

  // A place is three dependent reads from its text. Taking several through each read together overlaps the waits.
  const auto walk = [&](const ChainTable& table, uint32_t key, size_t min_length) {
    std::array<size_t, kSampleSize> run;
    size_t next = table.newest(key);
    for (size_t read = 0; read < kWalkLimit && next < size() && !sample.is_full();) {
      size_t count = 0;
      for (; count < sample.room() && read < kWalkLimit && next < size(); ++read, next = table.older(next)) {
        if (sample.contains(next)) continue;
        __builtin_prefetch(&places_[next]);
        run[count++] = next;
      }
      for (const size_t place : std::span(run).first(count)) {
        __builtin_prefetch(passages_[places_[place].passage].tokens.data() + places_[place].offset);
      }
      for (const size_t place : std::span(run).first(count)) consider(place, min_length);
    }
  };

  const ContextKeys keys = context_keys(context, asker.partition);
  tables_.prefetch_look_up(keys);
  if (written < kOrders.back() && written <= context.size()) {
    walk(tables_[kOrders.size() - 1], context_keys(context.last(written), asker.partition).back(), kOrders.back());
  }
  for (size_t level = kOrders.size(); level-- > 0 && !sample.is_full();) {
    if (context.size() >= kOrders[level]) walk(tables_[level], keys[level], kOrders[level]);
  }
}

Responses SharedText::responses() const {
  Responses stored;
  auto& [tokens, offsets] = stored.sequences;
  tokens.reserve(size());
  for (size_t place = 0; place < size(); ++place) {
    const Passage& passage = passages_[places_[place].passage];
    if (places_[place].offset != passage.evicted || passage.is_forgotten) continue;
    tokens.insert(tokens.end(), passage.tokens.begin() + passage.evicted, passage.tokens.end());
    offsets.push_back(static_cast<int64_t>(tokens.size()));
    stored.partitions.push_back(passage.partition);
  }
  return stored;
}

uint32_t SharedText::open_passage(const Writer& writer) {
  if (free_passages_.empty()) {
    free_passages_.push_back(static_cast<uint32_t>(passages_.size()));
    passages_.push_back({});
  }
  const uint32_t number = free_passages_.back();
  free_passages_.pop_back();
  passages_[number].owner = writer.owner;
  passages_[number].partition = writer.partition;
  if (writer.is_removable) removable_.emplace(writer.owner, number);
  return number;
}

void SharedText::free_if_spent(uint32_t number) {
  Passage& passage = passages_[number];
  if (passage.is_open || passage.evicted < passage.tokens.size()) return;
  const auto [first, last] = removable_.equal_range(passage.owner);
  const auto entry = std::find_if(first, last, [&](const auto& owned) { return owned.second == number; });
  if (entry != last) removable_.erase(entry);
  passage = {};
  free_passages_.push_back(number);
}

void SharedText::evict_oldest() {
  const uint32_t number = places_[0].passage;
  places_.pop_front();
  tables_.pop_front();
  ++passages_[number].evicted;
  free_if_spent(number);
}

}  // namespace sooner::suffix
