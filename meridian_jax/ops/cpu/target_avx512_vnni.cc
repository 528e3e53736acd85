// The kernels for AVX-512 with int8 dot products.
#if defined(__x86_64__)
#include "target.h"

#define MERIDIAN_LANES 16
#define MERIDIAN_VNNI
MERIDIAN_BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#include "all_kernels.h"
MERIDIAN_END_TARGET

const meridian::Kernels meridian::kAvx512Vnni = kAllKernels;
#endif
