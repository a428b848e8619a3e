// RoPE's sines and cosines. The platform's own would differ between machines.
#pragma once

#include <bit>
#include <cstdint>

namespace sooner {

struct Turn {
  float cosine, sine;
};

// Worked out in doubles, so that below 2^27 nearly every result is the nearest float.
inline Turn turn_by(float angle) {
  constexpr double kShift = 0x1.8p52;  // Adding it leaves the nearest integer in the low bits.
  const double shifted = angle * 0x1.45f306dc9c883p-1 + kShift, quarters = shifted - kShift;
  // A quarter turn in three parts, the first two short enough for exact products.
  const double rest = angle - quarters * 0x1.921fb5p0 - quarters * 0x1.110b46p-26 - quarters * 0x1.1a62633145c07p-54;
  const double square = rest * rest;
  double sine = 1, cosine = 1;
  _Pragma("GCC unroll 6") for (int power = 12; power > 0; power -= 2) {
    sine = 1 - sine * square * (1.0 / (power * (power + 1)));
    cosine = 1 - cosine * square * (1.0 / (power * (power - 1)));
  }
  sine *= rest;
  const auto quadrant = std::bit_cast<std::uint64_t>(shifted);
  const Turn half = quadrant & 1 ? Turn{float(-sine), float(cosine)} : Turn{float(cosine), float(sine)};
  return quadrant & 2 ? Turn{-half.cosine, -half.sine} : half;
}

}  // namespace sooner
