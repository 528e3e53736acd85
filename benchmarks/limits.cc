// The two limits of a forward pass on one thread, measured without any of Meridian's kernels.
#include <cstdint>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Floats = float __attribute__((vector_size(4 * kLanes), aligned(4)));

// Reads `size` floats as four streams with prefetching, which is faster than one plain stream.
extern "C" float read_memory(const float* memory, int64_t size) {
  Floats sums[4] = {};
  for (int64_t i = 0; i + kLanes <= size / 4; i += kLanes) {
    for (int stream = 0; stream < 4; ++stream) {
      const float* at = memory + stream * (size / 4) + i;
      __builtin_prefetch(at + 512, 0, 2);
      sums[stream] += *reinterpret_cast<const Floats*>(at);
    }
  }
  return (sums[0] + sums[1] + sums[2] + sums[3])[0];
}

// Does `count` float32 multiply-adds in registers, in enough chains to hide their latency.
extern "C" float multiply_add(int64_t count, float factor) {
  constexpr int kChains = 12;
  Floats sums[kChains], total = {};
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = total + float(chain);
  for (int64_t i = 0; i < count; i += kChains * kLanes) {
#pragma GCC unroll 12
    for (Floats& sum : sums) sum = sum * factor + factor;
  }
  for (const Floats& sum : sums) total += sum;
  return total[0];
}
