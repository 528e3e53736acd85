// RMS norm and SwiGLU. XLA chooses the order of a sum, and where to fuse a multiply with an add, by
// an array's shape. These kernels treat every row alike, however many rows there are.
#pragma once

#include "simd.h"

namespace meridian {
namespace {

void NormalizeRow(const float* x, const float* scale, float eps, int64_t size, float* y) {
  Floats squares = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats values = LoadUpTo(x + i, size - i);
    squares = MultiplyAdd(values, values, squares);
  }
  const float factor = 1 / std::sqrt(SumOfLanes(squares) / size + eps);
  for (int64_t i = 0; i < size; i += kLanes) {
    StoreUpTo(y + i, size - i, LoadUpTo(x + i, size - i) * factor * LoadUpTo(scale + i, size - i));
  }
}

void RmsNorm(const float* x, const float* scale, float eps, int64_t rows, int64_t size, float* y) {
  ParallelFor(rows, rows * size,
              [&](int64_t row) { NormalizeRow(x + row * size, scale, eps, size, y + row * size); });
}

void SwiGlu(const float* gate_up, int64_t rows, int64_t size, float* y) {
  ParallelFor(rows, rows * size, [&](int64_t row) {
    const float* gates = gate_up + 2 * row * size;
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats gate = LoadUpTo(gates + i, size - i), up = LoadUpTo(gates + size + i, size - i);
      StoreUpTo(y + row * size + i, size - i, gate / (1.f + Exp(-gate)) * up);
    }
  });
}

}  // namespace
}  // namespace meridian
