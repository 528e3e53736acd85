// Each target_*.cc compiles all kernels for one instruction set. It includes this file, opens a
// region with MERIDIAN_BEGIN_TARGET, and includes all_kernels.h. Every standard header is included
// here, ahead of that region: the linker keeps one copy of a standard function for the whole
// library, and that copy has to run on any processor.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels.h"
#include "thread_pool.h"

#define MERIDIAN_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define MERIDIAN_BEGIN_TARGET(features) \
  MERIDIAN_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define MERIDIAN_END_TARGET MERIDIAN_PRAGMA(clang attribute pop)
#else
#define MERIDIAN_BEGIN_TARGET(features) MERIDIAN_PRAGMA(GCC target(features))
#define MERIDIAN_END_TARGET
#endif

// Arrays of vectors stay in registers only if the loops over them are unrolled and inlined.
#define MERIDIAN_UNROLL MERIDIAN_PRAGMA(GCC unroll 16)
#define MERIDIAN_INLINE inline __attribute__((always_inline))
