#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "calibration.h"

namespace sooner::suffix {

// The chances behind a request's last draft, kept until its text shows which of them came true.
class Forecast {
 public:
  explicit Forecast(std::shared_ptr<Calibration> calibration) : calibration_(std::move(calibration)) {}

  // Returns the calibrated chance of a token after the node `parent`, and the number of this claim.
  std::pair<float, uint32_t> add(int32_t parent, const Evidence& evidence) {
    const Calibration::Features features = Calibration::features(evidence);
    claims_.push_back({parent, kNotDrafted, evidence.token, evidence.prob, features});
    return {calibration_->correct(evidence.prob, features), static_cast<uint32_t>(claims_.size() - 1)};
  }

  void mark_drafted(uint32_t claim, int32_t node) { claims_[claim].node = node; }

  // Learns from the claims along the path that `text` took, and begins a forecast of what follows it.
  void settle(Tokens text, bool has_ended) {
    // A request that ends without another token was cancelled, which says nothing about the draft.
    const size_t end = text.size() + (has_ended && text.size() > begin_);
    auto claim = claims_.begin();
    int32_t node = -1;
    for (size_t place = begin_; place < end && node != kNotDrafted; ++place) {
      const int32_t parent = std::exchange(node, kNotDrafted);
      // Claims are in the order of their parents.
      for (; claim != claims_.end() && claim->parent <= parent; ++claim) {
        if (claim->parent != parent) continue;
        const bool was_right = place < text.size() && claim->token == text[place];
        calibration_->learn(claim->prob, claim->features, was_right);
        if (was_right) node = claim->node;
      }
    }
    discard();
    begin_ = text.size();
  }

  void discard() { claims_.clear(); }

 private:
  static constexpr int32_t kNotDrafted = -2;

  struct Claim {
    int32_t parent;
    int32_t node;
    Token token;
    float prob;  // Before calibration.
    Calibration::Features features;
  };

  std::shared_ptr<Calibration> calibration_;
  std::vector<Claim> claims_;
  size_t begin_ = 0;
};

}  // namespace sooner::suffix
