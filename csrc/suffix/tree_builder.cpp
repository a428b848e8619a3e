#include "tree_builder.h"

#include <bitset>
#include <tuple>

#include "estimate.h"

namespace sooner::suffix {

// A step costs hypot(reading the weights, its rows' arithmetic): the first rows are nearly free, and later ones cost
// in full. This is the share by which the last of `rows` raises that.
static double cost_growth(double row_cost, int rows) {
  const double arithmetic = row_cost * rows;
  return row_cost * arithmetic / (1 + arithmetic * arithmetic);
}

bool TreeBuilder::Candidate::operator<(const Candidate& other) const {
  return std::tie(prob, other.parent, other.token) < std::tie(other.prob, parent, token);
}

void TreeBuilder::add_tree(Tokens context, const Finder& find, const DraftLimits& limits, Forecast& forecast,
                           Drafts& drafts) {
  voters_.clear();
  frontier_.clear();
  find(context, 0, voters_);
  uint16_t longest = 0;
  for (const Occurrence& voter : voters_) longest = std::max(longest, voter.matched);

  const Candidate root{1, context.empty() ? kEndOfResponse : context.back(), -1, 0, 0, {}, 0};
  if (limits.max_depth > 0) offer_children(-1, root, {0, voters_.size()}, limits.min_prob, forecast);
  int look_ups = 0;
  double expected_tokens = 1;
  for (int32_t node = 0; node < limits.max_nodes && !frontier_.empty(); ++node) {
    std::pop_heap(frontier_.begin(), frontier_.end());
    const Candidate best = frontier_.back();
    frontier_.pop_back();
    // A node pays if it raises the step's expected tokens by a larger share than it raises the step's cost.
    const double cut = std::max(limits.min_prob, expected_tokens * cost_growth(limits.node_cost, node + 2));
    if (best.prob < cut) break;
    expected_tokens += best.prob;
    drafts.tokens.push_back(best.token);
    drafts.parents.push_back(best.parent);
    drafts.probs.push_back(best.prob);
    forecast.mark_drafted(best.claim, node);
    if (!limits.may_branch) frontier_.clear();
    if (node + 1 == limits.max_nodes || best.depth == limits.max_depth) continue;
    // A node that barely made the cut is unlikely to have a child that does.
    const bool looks_again = best.length < kShortMatch && look_ups < kMaxLookUps && best.prob >= 2 * cut;
    look_ups += looks_again;
    Range voters = follow(best.voters, best.token);
    if (looks_again) voters = look_up(context, find, node, voters, drafts);
    offer_children(node, best, voters, limits.min_prob, forecast);
  }
  drafts.match_lengths.push_back(longest);
  drafts.offsets.push_back(static_cast<int64_t>(drafts.tokens.size()));
}

void TreeBuilder::count_votes(Range voters, Token previous) {
  tallies_.clear();
  std::bitset<256> seen;
  for (size_t i = voters.begin; i < voters.end; ++i) {
    const Occurrence& voter = voters_[i];
    const Token token = *voter.next;
    // Searching the tallies costs the square of their number, so a filter spares the search for most new tokens.
    const auto mark = static_cast<uint8_t>(token);
    const auto is_same = [token](const Tally& tally) { return tally.evidence.token == token; };
    const auto known = seen[mark] ? std::ranges::find_if(tallies_, is_same) : tallies_.end();
    seen.set(mark);
    const Tally first{{0, previous, token, voter.source, 0, 0, 0}, 0, 0};
    Tally& tally = known != tallies_.end() ? *known : tallies_.emplace_back(first);
    const float vote = estimate::vote(voter);
    tally.votes += vote;
    ++tally.evidence.voters;
    tally.evidence.sources |= 1u << static_cast<int>(voter.source);
    if (vote <= tally.strongest_vote) continue;
    tally.strongest_vote = vote;
    tally.evidence.source = voter.source;
    tally.evidence.length = voter.matched + voter.bonus;
  }
}

void TreeBuilder::offer_children(int32_t node, const Candidate& parent, Range voters, double min_prob,
                                 Forecast& forecast) {
  if (voters.begin == voters.end) return;
  count_votes(voters, parent.token);
  const Tally& leader = *std::ranges::max_element(tallies_, {}, &Tally::strongest_vote);
  float total = leader.strongest_vote * estimate::by_length(leader.evidence.length).escape;
  for (const Tally& tally : tallies_) total += tally.votes;

  const size_t first = frontier_.size();
  float sum = 0;
  for (auto& [evidence, votes, strongest_vote] : tallies_) {
    evidence.prob = (votes - strongest_vote * estimate::by_length(evidence.length).discount) / total;
    // Calibration seldom lifts a token by more than this, and most tokens are far below.
    if (evidence.token == kEndOfResponse || kMaxLift * parent.prob * evidence.prob < min_prob) continue;
    const auto [prob, claim] = forecast.add(node, evidence);
    sum += prob;
    frontier_.push_back({prob, evidence.token, node, parent.depth + 1, evidence.length, voters, claim});
  }
  // Siblings are calibrated one by one, so together they could exceed their parent.
  for (auto child = frontier_.begin() + first; child != frontier_.end(); ++child) {
    child->prob = parent.prob * (child->prob / std::max(sum, 1.0f));
    std::push_heap(frontier_.begin(), child + 1);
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

TreeBuilder::Range TreeBuilder::look_up(Tokens context, const Finder& find, int32_t node, Range followers,
                                        const Drafts& drafts) {
  const auto root = static_cast<size_t>(drafts.offsets.back());
  const Tokens tail = context.last(std::min(context.size(), kMaxMatch));
  context_.assign(tail.begin(), tail.end());
  for (; node >= 0; node = drafts.parents[root + node]) context_.push_back(drafts.tokens[root + node]);
  std::reverse(context_.begin() + std::ssize(tail), context_.end());
  const size_t begin = voters_.size();
  // The end of a response is not indexed, so no look-up would find these.
  for (size_t i = followers.begin; i < followers.end; ++i) {
    if (*voters_[i].next == kEndOfResponse) voters_.push_back(voters_[i]);
  }
  find(context_, context_.size() - tail.size(), voters_);
  return {begin, voters_.size()};
}

}  // namespace sooner::suffix
