// The kernels for AVX2.
#if defined(__x86_64__)
#include "target.h"

#define MERIDIAN_LANES 8
MERIDIAN_BEGIN_TARGET("avx2,fma")
#include "all_kernels.h"
MERIDIAN_END_TARGET

const meridian::Kernels meridian::kAvx2 = kAllKernels;
#endif
