// The kernels for any processor. The compiler maps their vectors to NEON or SSE2.
#include "target.h"

#define MERIDIAN_LANES 4
#include "all_kernels.h"

const meridian::Kernels meridian::kPortable = kAllKernels;
