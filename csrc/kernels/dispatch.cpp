#include "dispatch.h"

namespace sooner {

namespace portable {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}
namespace avx512vnni {
extern const Kernels kernels;
}
namespace avx512bf16 {
extern const Kernels kernels;
}

std::vector<const Kernels*> supported_variants() {
  std::vector<const Kernels*> variants;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has F16C, which older compilers cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  if (has_vnni && __builtin_cpu_supports("avx512bf16")) variants.push_back(&avx512bf16::kernels);
  if (has_vnni) variants.push_back(&avx512vnni::kernels);
  if (has_avx512) variants.push_back(&avx512::kernels);
  if (has_avx2) variants.push_back(&avx2::kernels);
#endif
  variants.push_back(&portable::kernels);
  return variants;
}

}  // namespace sooner
