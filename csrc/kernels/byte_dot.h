// Exact sums of products of bytes, in each instruction set.
#pragma once

#include "float_formats.h"

namespace sooner::SOONER_VARIANT {

constexpr int kDepth = 4;  // neighbouring inputs that share a 32-bit lane

using Shorts = std::int16_t __attribute__((vector_size(kLanes * 4)));
using Words = std::uint16_t __attribute__((vector_size(kLanes * 4)));

#if defined(__AVX512VNNI__)
#define SOONER_VNNI(instruction) instruction " %2, %1, %0"
#elif defined(__AVXVNNI__)
#define SOONER_VNNI(instruction) "%{vex%} " instruction " %2, %1, %0"
#endif

SOONER_INLINE Ints broadcast_word(const void* from) {
#if defined(__AVX2__)
  // On AMD processors the integer broadcast takes an arithmetic port as well as the load, and this one does not.
  Ints lanes;
  asm("vbroadcastss %1, %0" : "=v"(lanes) : "m"(*static_cast<const std::int8_t (*)[kDepth]>(from)));
  return lanes;
#else
  return Ints{} + read<std::int32_t>(from);
#endif
}

#if defined(__ARM_FEATURE_DOTPROD)
// Arm's factors are both signed or both unsigned, and it takes the inputs from one lane.
struct ByteDot {
  static constexpr bool kIsWide = true, kIsSigned = true;

  SOONER_INLINE static Ints word(const void* from) {
    Ints lanes;  // A plain load, where a broadcast would take a vector unit too.
    asm("ldr %s0, %1" : "=w"(lanes) : "m"(*static_cast<const std::int8_t (*)[kDepth]>(from)));
    return lanes;
  }
  SOONER_INLINE static Ints add(Ints sum, Ints weights, Ints inputs) {
    return vdotq_laneq_s32(sum, int8x16_t(weights), int8x16_t(inputs), 0);
  }
  SOONER_INLINE static Ints add_unsigned(Ints sum, Ints weights, Ints inputs) {
    return Ints(vdotq_laneq_u32(Bits(sum), uint8x16_t(weights), uint8x16_t(inputs), 0));
  }
  SOONER_INLINE static Ints widen(Ints sum) { return sum; }
};
#else
// Unsigned weights times signed inputs, or the other way round. Without VNNI, each half of a lane sums its own two
// products, and must stay within 16 bits.
struct ByteDot {
  static constexpr bool kIsSigned = false;

  SOONER_INLINE static Ints word(const void* from) { return broadcast_word(from); }
  SOONER_INLINE static Ints add_unsigned(Ints sum, Ints weights, Ints inputs) { return add(sum, inputs, weights); }
#if defined(SOONER_VNNI)
  static constexpr bool kIsWide = true;
  SOONER_INLINE static Ints add(Ints sum, Ints weights, Ints inputs) {
    // Given the intrinsic, GCC 12 copies the accumulator to another register and back at each use.
    asm(SOONER_VNNI("vpdpbusd") : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
  }
  SOONER_INLINE static Ints widen(Ints sum) { return sum; }
#else
  static constexpr bool kIsWide = false;
  SOONER_INLINE static Ints add(Ints sum, Ints weights, Ints inputs) {
#if defined(__AVX512F__)
    const Words products = Words(_mm512_maddubs_epi16(__m512i(weights), __m512i(inputs)));
#elif defined(__AVX2__)
    const Words products = Words(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)));
#else
    const Words products = (Words(weights) & 0xff) * Words(Shorts(Words(inputs) << 8) >> 8) +
                           (Words(weights) >> 8) * Words(Shorts(inputs) >> 8);
#endif
    return Ints(Words(sum) + products);
  }
  SOONER_INLINE static Ints widen(Ints sum) {
#if defined(__AVX512F__)
    return Ints(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
    return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
#else
    return (Ints(Bits(sum) << 16) >> 16) + (sum >> 16);
#endif
  }
#endif
};
#endif

// Keeps the compiler from regrouping a chain of integer sums, which takes more registers than there are.
SOONER_INLINE void pin([[maybe_unused]] Ints& sum) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(sum));
#elif defined(__ARM_FEATURE_DOTPROD)
  asm volatile("" : "+w"(sum));
#endif
}

// What is read through the result is loaded again, which is cheaper than the registers that would keep it.
template <class T>
SOONER_INLINE T* reloaded(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// The low or the high four bits of each byte.
SOONER_INLINE Bits nibbles(Bits word, int half) {
#if defined(__aarch64__)
  if (half) return Bits(vshrq_n_u8(uint8x16_t(word), 4));
#endif
  return word >> 4 * half & 0x0f0f0f0f;
}

}  // namespace sooner::SOONER_VARIANT
