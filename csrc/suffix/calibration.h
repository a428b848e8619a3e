#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "occurrence.h"

namespace sooner::suffix {

// What speaks for one next token.
struct Evidence {
  float prob;  // By the votes alone.
  Token previous;
  Token token;
  Source source;    // Of its strongest voter,
  uint32_t length;  // and that one's match.
  uint32_t voters;
  uint32_t sources;  // A bit for each Source among the voters.
};

// Corrects the vote by how often such evidence has proved right: online logistic regression, with each weight kept
// as a factor on the odds, so that drafting needs no exponential.
class Calibration {
 public:
  // The kind of match, the sources and their verdict, the token, and the token before it.
  using Features = std::array<uint16_t, 4>;

  Calibration() { factors_.fill(1); }

  static Features features(const Evidence& evidence) {
    const auto source = static_cast<uint32_t>(evidence.source);
    const uint32_t length = std::min<uint32_t>(std::bit_width(evidence.length), 7);
    const uint32_t voters = std::min<uint32_t>(std::bit_width(evidence.voters) - 1, 3);
    const auto band = static_cast<uint32_t>(7.5f * std::sqrt(evidence.prob));
    const auto hashed = [is_long = length > 3](Token token) {
      return (static_cast<uint32_t>(token) * 2 + is_long) * 0x9e3779b1 / (0x100000000 / kBuckets);
    };
    return {static_cast<uint16_t>((source * 8 + length) * 4 + voters),
            static_cast<uint16_t>(96 + evidence.sources * 8 + band),
            static_cast<uint16_t>(kFixed + hashed(evidence.token)),
            static_cast<uint16_t>(kFixed + kBuckets + hashed(evidence.previous))};
  }

  float correct(float prob, const Features& features) const {
    float odds = prob;
    for (const uint16_t feature : features) odds *= factors_[feature];
    return odds / (odds + (1 - prob));
  }

  void learn(float prob, const Features& features, bool was_right) {
    const float error = static_cast<float>(was_right) - correct(prob, features);
    const float slow = std::exp(kFixedRate * error);
    const float fast = std::exp(kTokenRate * error);
    for (const uint16_t feature : features) {
      factors_[feature] = std::clamp(factors_[feature] * (feature < kFixed ? slow : fast), 1 / kMaxFactor, kMaxFactor);
    }
  }

 private:
  static constexpr size_t kFixed = 160;  // Features that are not hashed tokens.
  static constexpr size_t kBuckets = 2048;
  // Each token is seen seldom, so its factor has to move further.
  static constexpr float kFixedRate = 0.06f;
  static constexpr float kTokenRate = 0.2f;
  static constexpr float kMaxFactor = 16;

  std::array<float, kFixed + 2 * kBuckets> factors_;
};

}  // namespace sooner::suffix
