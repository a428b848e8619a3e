// Elementwise functions, accurate to a few units in the last place. The platform's own would differ between machines.
#pragma once

#include <initializer_list>

#include "simd.h"

namespace sooner::SOONER_VARIANT {

// Adding this leaves the nearest integer in the low bits of a float.
constexpr float kRoundingShift = 0x1.8p23f;

SOONER_INLINE Ints nearest_ints(Floats x) { return Ints(Bits(x + kRoundingShift) - Bits(splat(kRoundingShift))); }

// Zero below -80, which keeps slow subnormals out of later products. NaN stays NaN.
SOONER_INLINE Floats exp(Floats x) {
  const Floats capped = smaller(x, splat(88.0f));
  const Ints exponent = nearest_ints(capped * 1.44269504f);
  const Floats whole = to_floats(exponent);
  // ln 2 in two parts, the first short enough for an exact product.
  const Floats rest = multiply_add(whole, splat(2.12194440e-4f), multiply_add(whole, splat(-0.693359375f), capped));
  Floats series = splat(1.0f / 720);
  for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = multiply_add(series, rest, splat(term));
  }
  return x < -80.0f ? Floats{} : series * Floats((Bits(exponent) + 127) << 23);
}

// ln((1 + s) / (1 - s)), for |s| up to 0.172.
SOONER_INLINE Floats log_ratio(Floats s) {
  Floats series = splat(2.0f / 9);
  for (const float term : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) series = multiply_add(series, s * s, splat(term));
  return series * s;
}

// For positive, normal x.
SOONER_INLINE Floats log(Floats x) {
  const Ints exponent = (Ints(x) - Ints(splat(0.70710678f))) >> 23;
  const Floats mantissa = Floats(Bits(x) - (Bits(exponent) << 23));
  return multiply_add(to_floats(exponent), splat(0.69314718f), log_ratio((mantissa - 1.0f) / (mantissa + 1.0f)));
}

SOONER_INLINE Floats tanh(Floats x) {
  const Floats decay = exp(Floats(Bits(x) | 0x80000000) * 2.0f);
  return Floats(Bits((1.0f - decay) / (1.0f + decay)) | (Bits(x) & 0x80000000));
}

SOONER_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }

SOONER_INLINE Floats apply_gate(Gate gate, Floats x, Floats up) {
  if (gate.activation == Activation::silu) return x / (1.0f + exp(-x)) * up;
  if (gate.activation == Activation::gelu) {  // (1 + tanh t) / 2 is the sigmoid of 2t
    return x / (1.0f + exp(x * multiply_add(x * x, splat(-0.0713548163f), splat(-1.59576912f)))) * up;
  }
  if (gate.activation == Activation::sigmoid) return sigmoid(x) * up;
  if (gate.activation == Activation::identity) return x * up;
  const Floats capped = smaller(x, splat(gate.limit));
  const Floats partner = larger(smaller(up, splat(gate.limit)), splat(-gate.limit)) + 1.0f;
  return capped / (1.0f + exp(capped * -gate.sharpness)) * partner;
}

template <class Element>
SOONER_INLINE float dot(const float* x, const Element* y, int width) {
  return sum_over(0, width, [&](Floats& sum, int i) SOONER_INLINE_LAMBDA {
    // Rows of the cache are padded with zeros.
    if constexpr (std::is_same_v<Element, float>) {
      sum = multiply_add(load_some(x + i, width - i, 0.0f), load_some(y + i, width - i, 0.0f), sum);
    } else {
      sum = multiply_add(load_some(x + i, width - i, 0.0f), load(y + i), sum);
    }
  });
}

// What RMSNorm multiplies `x` by, before its weights.
inline float inverse_rms(const float* x, int width, float epsilon) {
  return 1.0f / __builtin_sqrtf(dot(x, x, width) / float(width) + epsilon);
}

}  // namespace sooner::SOONER_VARIANT
