#pragma once

#include <functional>
#include <vector>

#include "forecast.h"

namespace sooner::suffix {

struct DraftLimits {
  int32_t max_nodes;
  int32_t max_depth;
  double min_prob;
  double node_cost;  // One node's arithmetic, as a share of a plain step.
  bool may_branch;
};

// Trees end to end: tree i holds the nodes offsets[i] .. offsets[i + 1]. Parents count from their tree's start.
struct Drafts {
  std::vector<Token> tokens;
  std::vector<int32_t> parents;
  std::vector<float> probs;
  std::vector<int64_t> offsets = {0};
  std::vector<int32_t> match_lengths;  // The longest match behind each tree.
};

// Lets occurrences vote on each next token, and grows the likeliest paths first. Its buffers are reused.
class TreeBuilder {
 public:
  // Adds the occurrences of a context whose last `guessed` tokens are drafted ones.
  using Finder = std::function<void(Tokens context, size_t guessed, std::vector<Occurrence>& found)>;

  // Notes in `forecast` each chance that it estimates.
  void add_tree(Tokens context, const Finder& find, const DraftLimits& limits, Forecast& forecast, Drafts& drafts);

 private:
  // A node inherits its parent's voters, which misses those that match only from a later token on. They matter
  // where the match is short, so the likeliest such nodes get a look-up of their own.
  static constexpr uint32_t kShortMatch = 8;
  static constexpr int kMaxLookUps = 12;
  static constexpr float kMaxLift = 2;

  struct Range {
    size_t begin;
    size_t end;
  };

  struct Candidate {
    float prob;
    Token token;
    int32_t parent;
    int32_t depth;
    uint32_t length;  // The match of its strongest voter.
    Range voters;     // Those of its parent.
    uint32_t claim;

    bool operator<(const Candidate& other) const;
  };

  struct Tally {
    Evidence evidence;
    float votes;
    float strongest_vote;
  };

  void count_votes(Range voters, Token previous);
  void offer_children(int32_t node, const Candidate& parent, Range voters, double min_prob, Forecast& forecast);
  Range follow(Range voters, Token token);
  Range look_up(Tokens context, const Finder& find, int32_t node, Range followers, const Drafts& drafts);

  std::vector<Token> context_;
  std::vector<Occurrence> voters_;
  std::vector<Candidate> frontier_;  // A heap.
  std::vector<Tally> tallies_;
};

}  // namespace sooner::suffix
