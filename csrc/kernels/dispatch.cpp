#include "dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <string_view>

// CMake writes a SOONER_BUILT(name) for each variant that it builds.
#define SOONER_BUILT(name)      \
  namespace sooner::name {      \
  extern const Kernels kernels; \
  }
#include "built_variants.h"
#undef SOONER_BUILT

namespace sooner {
namespace {

using Names = std::vector<std::string_view>;

#if defined(__x86_64__)
Names fastest_first() {
  // Every processor with AVX2 and FMA also has F16C. Older compilers cannot ask about that, nor about AVX-VNNI.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  unsigned features = 0, unused;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  Names names;
  if (has_vnni && features & bit_AVX512BF16) names.push_back("avx512bf16");
  if (has_vnni) names.push_back("avx512vnni");
  if (has_avx512) names.push_back("avx512");
  if (has_avx2 && features & bit_AVXVNNI) names.push_back("avxvnni");
  if (has_avx2) names.push_back("avx2");
  return names;
}
#elif defined(__aarch64__)
struct ArmFeatures {
  bool has_dot, has_i8mm;
  // Apple's cores and Qualcomm's first Oryon take twice as long for i8mm's twice as many products.
  bool gains_from_i8mm;
};

#if defined(__APPLE__)
ArmFeatures arm_features() {
  const auto has = [](const char* name) {
    int value = 0;
    std::size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  return {has("hw.optional.arm.FEAT_DotProd"), has("hw.optional.arm.FEAT_I8MM"), false};
}
#else
ArmFeatures arm_features() {
  constexpr unsigned long kReadsId = 1 << 11, kDot = 1 << 20, kI8mm = 1 << 13;  // Older headers lack their names.
  std::uint64_t id = 0;
  if (getauxval(AT_HWCAP) & kReadsId) asm volatile("mrs %0, midr_el1" : "=r"(id));
  const unsigned maker = id >> 24 & 0xff, part = id >> 4 & 0xfff;
  const bool is_apple = maker == 0x61, is_first_oryon = maker == 0x51 && part == 1;
  return {bool(getauxval(AT_HWCAP) & kDot), bool(getauxval(AT_HWCAP2) & kI8mm), !is_apple && !is_first_oryon};
}
#endif

Names fastest_first() {
  const ArmFeatures features = arm_features();
  if (!features.has_dot) return {};
  if (!features.has_i8mm) return {"neondot"};
  return features.gains_from_i8mm ? Names{"neoni8mm", "neondot"} : Names{"neondot", "neoni8mm"};
}
#else
Names fastest_first() { return {}; }
#endif

}  // namespace

std::vector<const Kernels*> supported_variants() {
#define SOONER_BUILT(name) &name::kernels,
  const std::vector<const Kernels*> built{
#include "built_variants.h"
  };
  std::vector<const Kernels*> variants;
  for (const std::string_view name : fastest_first()) {
    const auto found = std::ranges::find(built, name, &Kernels::name);
    if (found != built.end()) variants.push_back(*found);
  }
  variants.push_back(&portable::kernels);
  return variants;
}

}  // namespace sooner
