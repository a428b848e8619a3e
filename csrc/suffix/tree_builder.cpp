#include "tree_builder.h"

#include <bitset>
#include <tuple>

#include "estimate.h"

namespace sooner::suffix {

bool TreeBuilder::Candidate::operator<(const Candidate& other) const {
  return std::tie(prob, other.parent, other.token) < std::tie(other.prob, parent, token);
}

void TreeBuilder::add_tree(Tokens context, const Finder& find, const DraftLimits& limits, Drafts& drafts) {
  voters_.clear();
  frontier_.clear();
  find(context, 0, voters_);
  uint16_t longest = 0;
  for (const Occurrence& voter : voters_) longest = std::max(longest, voter.matched);

  if (limits.max_depth > 0) offer_children(-1, 0, 1, {0, voters_.size()}, limits);
  int look_ups = 0;
  double expected_tokens = 1;
  for (int32_t node = 0; node < limits.max_nodes && !frontier_.empty(); ++node) {
    std::pop_heap(frontier_.begin(), frontier_.end());
    const Candidate best = frontier_.back();
    frontier_.pop_back();
    // A node pays if it raises the step's expected tokens by a larger share than it raises the step's cost.
    const double cut = std::max(limits.min_prob, limits.node_cost * expected_tokens / (1 + limits.node_cost * node));
    if (best.prob < cut) break;
    expected_tokens += best.prob;
    drafts.tokens.push_back(best.token);
    drafts.parents.push_back(best.parent);
    drafts.probs.push_back(best.prob);
    if (!limits.may_branch) frontier_.clear();
    if (node + 1 == limits.max_nodes || best.depth == limits.max_depth) continue;
    // A node that barely made the cut is unlikely to have a child that does.
    const bool looks_again = best.length < kShortMatch && look_ups < kMaxLookUps && best.prob >= 2 * cut;
    look_ups += looks_again;
    const Range voters = looks_again ? look_up(context, find, node, drafts) : follow(best.voters, best.token);
    offer_children(node, best.depth, best.prob, voters, limits);
  }
  drafts.match_lengths.push_back(longest);
  drafts.offsets.push_back(static_cast<int64_t>(drafts.tokens.size()));
}

void TreeBuilder::offer_children(int32_t node, int32_t depth, float prob, Range voters, const DraftLimits& limits) {
  if (voters.begin == voters.end) return;
  tallies_.clear();
  std::bitset<256> seen;
  for (size_t i = voters.begin; i < voters.end; ++i) {
    const Occurrence& voter = voters_[i];
    const uint32_t length = voter.matched + voter.bonus;
    const float vote = voter.weight * estimate::by_length(length).vote;
    // Searching the tallies costs the square of their number, so a filter spares the search for most new tokens.
    const auto mark = static_cast<uint8_t>(*voter.next);
    const auto tally = seen[mark] ? std::ranges::find(tallies_, *voter.next, &Tally::token) : tallies_.end();
    if (tally == tallies_.end()) {
      seen.set(mark);
      tallies_.push_back({*voter.next, vote, vote, length});
      continue;
    }
    tally->votes += vote;
    if (vote > tally->strongest_vote) *tally = {tally->token, tally->votes, vote, length};
  }

  const Tally& leader = *std::ranges::max_element(tallies_, {}, &Tally::strongest_vote);
  float total = leader.strongest_vote * estimate::by_length(leader.strongest_length).escape;
  for (const Tally& tally : tallies_) total += tally.votes;
  for (const Tally& tally : tallies_) {
    const float kept = tally.votes - tally.strongest_vote * estimate::by_length(tally.strongest_length).discount;
    const float path_prob = prob * (kept / total);
    if (path_prob < limits.min_prob) continue;
    frontier_.push_back({path_prob, tally.token, node, depth + 1, tally.strongest_length, voters});
    std::push_heap(frontier_.begin(), frontier_.end());
  }
}

TreeBuilder::Range TreeBuilder::follow(Range voters, Token token) {
  const size_t begin = voters_.size();
  for (size_t i = voters.begin; i < voters.end; ++i) {
    Occurrence voter = voters_[i];
    if (*voter.next != token) continue;
    voter.matched += voter.matched < UINT16_MAX;
    if (++voter.next == voter.end) voter.next = voter.restart;
    if (voter.next != nullptr) voters_.push_back(voter);
  }
  return {begin, voters_.size()};
}

TreeBuilder::Range TreeBuilder::look_up(Tokens context, const Finder& find, int32_t node, const Drafts& drafts) {
  const auto root = static_cast<size_t>(drafts.offsets.back());
  const Tokens tail = context.last(std::min(context.size(), kMaxMatch));
  context_.assign(tail.begin(), tail.end());
  for (; node >= 0; node = drafts.parents[root + node]) context_.push_back(drafts.tokens[root + node]);
  std::reverse(context_.begin() + std::ssize(tail), context_.end());
  const size_t begin = voters_.size();
  find(context_, context_.size() - tail.size(), voters_);
  return {begin, voters_.size()};
}

}  // namespace sooner::suffix
