// Vectors of the variant being compiled, and the few operations that need an intrinsic.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__AVX2__)
// GCC 12 takes the deliberately undefined vectors in its own header for uninitialised ones.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels.h"

#define SOONER_INLINE [[gnu::always_inline]] inline
#define SOONER_INLINE_LAMBDA __attribute__((always_inline))
// A tile's accumulators stay in registers only if every loop over them is unrolled.
#define SOONER_UNROLL _Pragma("GCC unroll 16")

namespace sooner::SOONER_VARIANT {

// A tile of rows x vectors accumulators must leave registers for the weights and one broadcast.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kPanelVectors = 2, kAccumulators = 28;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kPanelVectors = 2, kAccumulators = 12;
#else
constexpr int kLanes = 4, kPanelVectors = 4, kAccumulators = 24;
#endif

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = std::int32_t __attribute__((vector_size(kLanes * 4)));
using Bits = std::uint32_t __attribute__((vector_size(kLanes * 4)));
using Halves = std::uint16_t __attribute__((vector_size(kLanes * 2)));

struct Bfloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class T>
SOONER_INLINE T smaller(T a, T b) {
  return b < a ? b : a;
}
template <class T>
SOONER_INLINE T larger(T a, T b) {
  return b > a ? b : a;
}

template <class T>
SOONER_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
SOONER_INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

SOONER_INLINE Floats splat(float value) { return value - Floats{}; }
SOONER_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

SOONER_INLINE Ints lane_indices() {
  Ints indices;
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

#if defined(__AVX2__) || defined(__aarch64__)
constexpr bool kHasFusedMultiplyAdd = true;
#else
constexpr bool kHasFusedMultiplyAdd = false;

// The product is exact in double precision. Rounding the sum twice can only go wrong where the first rounding lands
// halfway between two floats, and it is then moved a step towards the true sum.
[[gnu::noinline, gnu::const]] inline Floats fused_in_doubles(Floats a, Floats b, Floats addend) {
  using Doubles = double __attribute__((vector_size(kLanes * 8)));
  const Doubles product = __builtin_convertvector(a, Doubles) * __builtin_convertvector(b, Doubles);
  const Doubles wide = __builtin_convertvector(addend, Doubles);
  Doubles sum = product + wide;
  using Wide = std::uint64_t __attribute__((vector_size(kLanes * 8)));
  const Ints is_short = __builtin_convertvector(Wide(sum), Bits) << 4 == 0;
  std::uint64_t words[kLanes / 2], any = 0;
  write(words, is_short);
  for (const std::uint64_t word : words) any |= word;
  if (any) [[unlikely]] {
    const Doubles share = sum - product, error = (product - (sum - share)) + (wide - share);
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!is_short[lane] || !(error[lane] < 0 || error[lane] > 0)) continue;
      sum[lane] = Doubles(Wide(sum) + std::uint64_t((error[lane] > 0) == (sum[lane] > 0) ? 1 : -1))[lane];
    }
  }
  return __builtin_convertvector(sum, Floats);
}
#endif

// With one rounding, on every processor.
SOONER_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__)
  return vfmaq_f32(sum, a, b);
#else
  return fused_in_doubles(a, b, sum);
#endif
}

// Bit i is set where lane i of `a` is at least that of `b`.
SOONER_INLINE unsigned lanes_at_least(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Floats(a >= b));
#elif defined(__aarch64__)
  return vaddvq_u32(Bits(a >= b) & Bits{1, 2, 4, 8});
#else
  const Ints set = (a >= b) & Ints{1, 2, 4, 8};
  return set[0] | set[1] | set[2] | set[3];
#endif
}

SOONER_INLINE Bits widen(const void* halves) {
#if defined(__AVX512F__)
  return Bits(_mm512_cvtepu16_epi32(read<__m256i>(halves)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu16_epi32(read<__m128i>(halves)));
#else
  return __builtin_convertvector(read<Halves>(halves), Bits);
#endif
}

SOONER_INLINE Floats load(const float* from) { return read<Floats>(from); }
SOONER_INLINE Floats load(const Bfloat16* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // The load fills both halves for free, and then one shuffle does the work of a widening and a shift.
  const Bits order{0x01008080, 0x03028080, 0x05048080, 0x07068080, 0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080};
  Floats twice;
  asm("vbroadcastf128 %1, %0" : "=x"(twice) : "m"(*reinterpret_cast<const Bfloat16(*)[kLanes]>(from)));
  return Floats(_mm256_shuffle_epi8(__m256i(twice), __m256i(order)));
#elif defined(__aarch64__)
  return Floats(vshll_n_u16(read<uint16x4_t>(from), 16));
#else
  return Floats(widen(from) << 16);
#endif
}
SOONER_INLINE Floats load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(read<float16x4_t>(from));
#else
  const Bits half = widen(from), shifted = (half & 0x7fff) << 13;
  const Bits magnitude = shifted >= 0x7c00u << 13 ? shifted | 0x7f800000 : Bits(Floats(shifted) * 0x1p112f);
  return Floats(magnitude | (half & 0x8000) << 16);
#endif
}

// Stores round to the nearest value of the type, ties to even.
SOONER_INLINE void store(float* to, Floats value) { write(to, value); }
SOONER_INLINE void store(Bfloat16* to, Floats value) {
  const Bits bits = Bits(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  write(to, __builtin_convertvector(value == value ? rounded : Bits{} + 0x7fc0, Halves));
}
SOONER_INLINE void store(Float16* to, Floats value) {
#if defined(__AVX512F__)
  write(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  write(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  write(to, vcvt_f16_f32(value));
#else
  const Bits magnitude = Bits(value) & 0x7fffffff;
  const Bits normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Bits subnormal = Bits(Floats(magnitude) + 0.5f) - Bits(splat(0.5f));  // the addition does the rounding
  const Bits overflow = value == value ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  const Bits half = magnitude >= 143u << 23 ? overflow : magnitude < 113u << 23 ? subnormal : normal;
  write(to, __builtin_convertvector(half | (Bits(value) >> 16 & 0x8000), Halves));
#endif
}

// The first `count` floats, with `fill` in the other lanes: a tail then rounds exactly as a body does.
SOONER_INLINE Floats load_some(const float* from, int count, float fill) {
  if (count >= kLanes) [[likely]]
    return load(from);
  Floats value = splat(fill);
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

SOONER_INLINE void store_some(float* to, int count, Floats value) {
  if (count >= kLanes) [[likely]]
    return store(to, value);
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

// Each lane trades places with the one whose index differs in the bit Distance.
template <int Distance>
SOONER_INLINE Floats swapped(Floats value) {
#if defined(__clang__)
  Floats partner;
  for (int lane = 0; lane < kLanes; ++lane) partner[lane] = value[lane ^ Distance];
  return partner;
#else
  return __builtin_shuffle(value, lane_indices() ^ Distance);
#endif
}

// Folds the lanes in a fixed order.
template <int Distance = kLanes / 2, class Combine>
SOONER_INLINE float fold(Floats value, Combine combine) {
  const Floats partner = swapped<Distance>(value);
  if constexpr (Distance == 1) return combine(value, partner)[0];
  else return fold<Distance / 2>(combine(value, partner), combine);
}
SOONER_INLINE float sum_of(Floats value) {
  return fold(value, [](Floats a, Floats b) { return a + b; });
}
SOONER_INLINE float largest_of(Floats value) {
  return fold(value, [](Floats a, Floats b) { return larger(a, b); });
}

// A sum that rounds alike for any width of vector: term i goes to partial sum i % kSumLanes, and those are then halved.
// `add(sums, i)` adds the vector of terms that begins with term i, which is before `end`.
constexpr int kSumLanes = 16;

template <class Add>
SOONER_INLINE float sum_over(int begin, int end, Add add) {
  constexpr int kVectors = kSumLanes / kLanes;
  Floats sums[kVectors] = {};
  for (int i = begin; i < end; i += kSumLanes) {
    SOONER_UNROLL for (int v = 0; v < kVectors; ++v) {
      if (i + v * kLanes < end) add(sums[v], i + v * kLanes);
    }
  }
  SOONER_UNROLL for (int half = kVectors / 2; half > 0; half /= 2) {
    SOONER_UNROLL for (int v = 0; v < half; ++v) sums[v] += sums[v + half];
  }
  return sum_of(sums[0]);
}

// Calls `body` with `count`, which is from 1 to Most, as a compile-time constant.
template <int Most, class Body>
SOONER_INLINE void with_constant(int count, Body body) {
  if (count == Most) body(std::integral_constant<int, Most>{});
  else if constexpr (Most > 1) with_constant<Most - 1>(count, body);
}

// Calls `body` with a value of the type that stores `format`, which is a floating-point one.
template <class Body>
SOONER_INLINE void with_element(Format format, Body body) {
  if (format == Format::bfloat16 || format == Format::exact_bfloat16) body(Bfloat16{});
  else if (format == Format::float16) body(Float16{});
  else body(float{});
}

}  // namespace sooner::SOONER_VARIANT
