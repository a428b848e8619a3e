#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "occurrence.h"

// The chance of each next token, before calibration. Every occurrence votes for the token that followed it:
//
//   p(token) = (its votes - discount * its strongest vote) / (all votes + escape * the strongest vote of all).
//
// As in Kneser-Ney smoothing, the discount is the doubt about a token that has one witness. It fades as that witness's
// match grows, and votes rise steeply with length, so short matches decide only where no long one exists.
//
// The constants are rounded from a fit of next-token log loss on Python standard-library functions and
// documentation, licence texts, synthetic edits of those functions and synthetic JSON tool calls, with the SmolLM2
// tokenizer. No benchmark workload took part.
namespace sooner::suffix::estimate {

// Two responses that open alike also share their starting point, which counts as this many matched tokens.
inline constexpr uint16_t kOpeningBonus = 2;

// The weight of an occurrence `distance` tokens back in the request's own text. One in another response weighs 1.
inline float own_weight(size_t distance) { return 30 * std::pow(static_cast<float>(distance + 16), -0.32f); }

// A copy that broke off is likely to go on from about there, the more so the fewer tokens it has to skip.
inline constexpr uint16_t kResumptionBonus = 2;
inline float resumption_weight(size_t skipped) { return 1 + 32 / static_cast<float>(4 + skipped); }

struct ByLength {
  float vote;
  float discount;
  float escape;
};

inline const auto kByLength = [] {
  std::array<ByLength, 512> table{};
  for (size_t index = 1; index < table.size(); ++index) {
    const auto length = static_cast<float>(index);
    table[index] = {std::pow(length + 0.2f, 2.7f), 2.4f * std::pow(length + 1.7f, -1.25f),
                    0.75f / (length * length * length)};
  }
  return table;
}();

inline const ByLength& by_length(size_t length) { return kByLength[std::min(length, kByLength.size() - 1)]; }

inline float vote(const Occurrence& voter) { return voter.weight * by_length(voter.matched + voter.bonus).vote; }

}  // namespace sooner::suffix::estimate
