// SIMD vectors of MERIDIAN_LANES lanes, and the few operations that differ by instruction set.
// The library is built with -ffp-contract=off, so a multiply and an add fuse only in MultiplyAdd.
#pragma once

namespace meridian {
namespace {

constexpr int kLanes = MERIDIAN_LANES;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));  // One byte for each lane.

template <class Value>
MERIDIAN_INLINE Value Load(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
MERIDIAN_INLINE void Store(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

// Loads the first `size` floats, or a whole vector if there are more. Missing lanes are zero.
MERIDIAN_INLINE Floats LoadUpTo(const float* from, int64_t size) {
  if (size >= kLanes) return Load<Floats>(from);
  Floats value = {};
  std::memcpy(&value, from, size * sizeof(float));
  return value;
}

MERIDIAN_INLINE void StoreUpTo(float* to, int64_t size, Floats value) {
  if (size >= kLanes) return Store(to, value);
  std::memcpy(to, &value, size * sizeof(float));
}

MERIDIAN_INLINE Floats Splat(float value) { return value - Floats{}; }
MERIDIAN_INLINE Words SplatWord(const void* from) { return Load<uint32_t>(from) + Words{}; }

MERIDIAN_INLINE Floats Max(Floats a, Floats b) { return a > b ? a : b; }
MERIDIAN_INLINE Floats Min(Floats a, Floats b) { return a < b ? a : b; }
MERIDIAN_INLINE Floats Abs(Floats x) { return Floats(Words(x) & 0x7fffffff); }

template <class Vector>
MERIDIAN_INLINE auto SumOfLanes(Vector vector) {
  auto sum = vector[0];
  for (int lane = 1; lane < kLanes; ++lane) sum += vector[lane];
  return sum;
}

template <class Vector>
MERIDIAN_INLINE auto MaxOfLanes(Vector vector) {
  auto largest = vector[0];
  for (int lane = 1; lane < kLanes; ++lane)
    largest = vector[lane] > largest ? vector[lane] : largest;
  return largest;
}

// The two bfloat16 numbers in each word, upcast.
MERIDIAN_INLINE Floats LowHalf(Words pairs) { return Floats(pairs << 16); }
MERIDIAN_INLINE Floats HighHalf(Words pairs) { return Floats(pairs & 0xffff0000); }

// Rounds to the nearest bfloat16, with ties to even. NaN stays NaN.
MERIDIAN_INLINE Floats RoundToBFloat16(Floats x) {
  const Words bits = Words(x);
  return HighHalf(x == x ? bits + 0x7fff + ((bits >> 16) & 1) : bits | 0x400000);
}

// Packs numbers that are already rounded to bfloat16.
MERIDIAN_INLINE Words Pair(Floats low, Floats high) { return Words(low) >> 16 | Words(high); }

// Rounds to the nearest integer, with ties to even. The magnitude must be below 2^22.
MERIDIAN_INLINE Floats Round(Floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

// Rounds to the nearest integer between two limits. NaN becomes the lower limit.
MERIDIAN_INLINE Floats RoundWithin(Floats x, float lowest, float highest) {
  return Round(Min(Max(x, Splat(lowest)), Splat(highest)));
}

MERIDIAN_INLINE Floats MultiplyAdd(Floats a, Floats b, Floats sum) {
#if MERIDIAN_LANES == 16
  return _mm512_fmadd_ps(a, b, sum);
#elif MERIDIAN_LANES == 8
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__)
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

// Multiplies unsigned by signed bytes, and adds neighbouring products. The sums must fit 16 bits.
MERIDIAN_INLINE Shorts MultiplyBytePairs(Words unsigned_bytes, Words signed_bytes) {
#if MERIDIAN_LANES == 16
  return Shorts(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
#elif MERIDIAN_LANES == 8
  return Shorts(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
#else
  const Shorts even = Shorts(unsigned_bytes & 0x00ff00ff) * (Shorts(signed_bytes << 8) >> 8);
  return even + Shorts(unsigned_bytes >> 8 & 0x00ff00ff) * (Shorts(signed_bytes) >> 8);
#endif
}

MERIDIAN_INLINE Ints AddShortPairs(Shorts pairs) {
#if MERIDIAN_LANES == 16
  return Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
#elif MERIDIAN_LANES == 8
  return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
#else
  return (Ints(Words(pairs) << 16) >> 16) + (Ints(pairs) >> 16);
#endif
}

// e^x to float32's precision. It is zero below -87, stops growing at 88, and keeps NaN.
MERIDIAN_INLINE Floats Exp(Floats x) {
  const Floats bounded = Max(Splat(-87.f), Min(Splat(88.f), x));
  const Floats twos = RoundWithin(bounded * 1.44269504f, -126, 127);
  // ln 2 comes in two parts, so that the first product is exact.
  Floats rest = MultiplyAdd(twos, Splat(-0x1.62e4p-1f), bounded);
  rest = MultiplyAdd(twos, Splat(-0x1.7f7d1cp-20f), rest);
  Floats series = Splat(1.f / 5040);
  for (float coefficient : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) {
    series = MultiplyAdd(series, rest, Splat(coefficient));
  }
  const Floats power = Floats((__builtin_convertvector(twos, Ints) + 127) << 23);
  return x < -87.f ? Floats{} : series * power;
}

// Memory that a thread keeps between calls. Each type has one buffer for each thread.
template <class Item>
Item* Scratch(int64_t size) {
  thread_local std::vector<Item> items;
  if (static_cast<int64_t>(items.size()) < size) items.resize(size);
  return items.data();
}

}  // namespace
}  // namespace meridian
