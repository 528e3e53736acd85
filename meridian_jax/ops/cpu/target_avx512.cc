// The kernels for AVX-512.
#if defined(__x86_64__)
#include "target.h"

#define MERIDIAN_LANES 16
MERIDIAN_BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")
#include "all_kernels.h"
MERIDIAN_END_TARGET

const meridian::Kernels meridian::kAvx512 = kAllKernels;
#endif
