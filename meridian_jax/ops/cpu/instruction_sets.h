// Which of the compiled instruction sets this processor can run.
#pragma once

#include <string_view>

#include "kernels.h"

namespace meridian {

// Returns null if the name is unknown, or if this processor lacks the instructions.
inline const Kernels* FindKernels(std::string_view name) {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
  if (name == "avx2" && avx2) return &kAvx2;
  if (name == "avx512" && avx512) return &kAvx512;
  if (name == "avx512_vnni" && vnni) return &kAvx512Vnni;
  if (name == "avx512_bf16" && bf16) return &kAvx512Bf16;
#endif
  return name == "portable" ? &kPortable : nullptr;
}

// The name of the fastest instruction set that this processor has.
inline const char* FastestInstructionSet() {
#if defined(__x86_64__)
  // Intel's cores run the bfloat16 dot product no faster than the two multiply-adds it replaces.
  if (!__builtin_cpu_is("intel") && FindKernels("avx512_bf16")) return "avx512_bf16";
#endif
  for (const char* name : {"avx512_vnni", "avx512", "avx2"}) {
    if (FindKernels(name)) return name;
  }
  return "portable";
}

}  // namespace meridian
