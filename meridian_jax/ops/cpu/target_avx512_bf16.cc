// The kernels for AVX-512 with int8 and bfloat16 dot products.
#if defined(__x86_64__)
#include "target.h"

#define MERIDIAN_LANES 16
#define MERIDIAN_VNNI
#define MERIDIAN_BF16
MERIDIAN_BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")
#include "all_kernels.h"
MERIDIAN_END_TARGET

const meridian::Kernels meridian::kAvx512Bf16 = kAllKernels;
#endif
