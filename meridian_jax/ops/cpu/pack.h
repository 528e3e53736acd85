// Packs a checkpoint's matrix in the layout that kernels.h describes, quantizing it if asked.
// ops/quantization.py is the reference for the choice of scales.
#pragma once

#include "formats.h"

namespace meridian {
namespace {

// Reads a block of inputs for kLanes outputs, transposed so that each lane is an output.
void ReadBlock(const PackArgs& args, int64_t first_output, int64_t first_input, Floats* weights) {
  const int64_t lanes = std::min<int64_t>(kLanes, args.outputs - first_output);
  const int64_t inputs = std::min<int64_t>(kBlock, args.inputs - first_input);
  alignas(64) uint32_t bits[kBlock][kLanes];
  if (lanes < kLanes || inputs < kBlock) std::memset(bits, 0, sizeof bits);
  for (int64_t lane = 0; lane < lanes; ++lane) {
    const char* row = static_cast<const char*>(args.rows[first_output + lane]);
    if (args.rows_are_bfloat16) {
      MERIDIAN_UNROLL
      for (int64_t i = 0; i < inputs; ++i) {
        bits[i][lane] = uint32_t{Load<uint16_t>(row + 2 * (first_input + i))} << 16;
      }
    } else {
      for (int64_t i = 0; i < inputs; ++i)
        bits[i][lane] = Load<uint32_t>(row + 4 * (first_input + i));
    }
  }
  std::memcpy(weights, bits, sizeof bits);
}

MERIDIAN_INLINE Floats DivideOrZero(Floats a, Floats b) { return b == 0.f ? Floats{} : a / b; }

// The scale of a group, rounded to bfloat16. It is not finite if a weight is not.
template <int Bits>
Floats ChooseScale(const Floats* weights) {
  Floats extreme = {}, zero_or_nan = {};
  for (int i = 0; i < kGroup; ++i) {
    extreme = Abs(weights[i]) > Abs(extreme) ? weights[i] : extreme;
    zero_or_nan += weights[i] - weights[i];
  }
  if (Bits == 8) return RoundToBFloat16(Abs(extreme) / 127.f + zero_or_nan);
  Floats best_scale = {}, best_gain = {};
  for (float level : {-7.f, -7.5f, -8.f, -8.5f, -9.f}) {
    const Floats inverse = DivideOrZero(Splat(level), extreme);
    Floats products = {}, squares = {};
    for (int i = 0; i < kGroup; ++i) {
      const Floats rounded = RoundWithin(weights[i] * inverse, -8, 7);
      products = MultiplyAdd(rounded, weights[i], products);
      squares = MultiplyAdd(rounded, rounded, squares);
    }
    const Floats scale = DivideOrZero(products, squares), gain = scale * products;
    best_scale = gain > best_gain ? scale : best_scale;
    best_gain = Max(gain, best_gain);
  }
  return RoundToBFloat16(best_scale + zero_or_nan);
}

template <int Bits>
void PackQuantized(const Floats* weights, uint32_t* packed) {
  constexpr int kOffset = Quantized<Bits>::kOffset, kPerWord = 32 / Bits;
  const Floats scales[] = {ChooseScale<Bits>(weights), ChooseScale<Bits>(weights + kGroup)};
  const Floats inverses[] = {DivideOrZero(Splat(1), scales[0]), DivideOrZero(Splat(1), scales[1])};
  Store(packed, Pair(scales[0], scales[1]));
  for (int first = 0; first < kBlock; first += kPerWord) {
    Words word = {};
    MERIDIAN_UNROLL
    for (int i = 0; i < kPerWord; ++i) {
      const Floats scaled = weights[first + i] * inverses[first / kGroup];
      const Ints rounded =
          __builtin_convertvector(RoundWithin(scaled, -kOffset, kOffset - 1), Ints);
      word |= Words(rounded + kOffset) << (i % 4 * 8 + i / 4 * 4);
    }
    Store(packed + (1 + first / kPerWord) * kTile, word);
  }
}

void PackBlock(Format format, const Floats* weights, uint32_t* packed) {
  switch (format) {
    case Format::kFloat32:
      for (int i = 0; i < kBlock; ++i) Store(packed + i * kTile, weights[i]);
      return;
    case Format::kBFloat16:
      for (int i = 0; i < kBlock; i += 2) {
        const Words pairs = Pair(RoundToBFloat16(weights[i]), RoundToBFloat16(weights[i + 1]));
        Store(packed + i / 2 * kTile, pairs);
      }
      return;
    case Format::kInt8:
      return PackQuantized<8>(weights, packed);
    case Format::kInt4:
      return PackQuantized<4>(weights, packed);
  }
}

// Whole blocks of a bfloat16 checkpoint need no conversion, and their words are only transposed.
bool CopyBlock(const PackArgs& args, int64_t first_output, int64_t first_input, uint32_t* packed) {
  if (args.format != Format::kBFloat16 || !args.rows_are_bfloat16) return false;
  if (first_output + kLanes > args.outputs || first_input + kBlock > args.inputs) return false;
  for (int lane = 0; lane < kLanes; ++lane) {
    const char* row = static_cast<const char*>(args.rows[first_output + lane]) + 2 * first_input;
    MERIDIAN_UNROLL
    for (int i = 0; i < kBlock / 2; ++i) packed[i * kTile + lane] = Load<uint32_t>(row + 4 * i);
  }
  return true;
}

void Pack(const PackArgs& args) {
  const int64_t blocks = Blocks(args.inputs), words = WordsPerBlock(args.format);
  ParallelFor(Blocks(args.outputs) * kBlock / kTile, args.outputs * args.inputs, [&](int64_t tile) {
    for (int64_t block = 0; block < blocks; ++block) {
      for (int lane = 0; lane < kTile; lane += kLanes) {
        uint32_t* packed = args.packed + (tile * blocks + block) * words * kTile + lane;
        if (CopyBlock(args, tile * kTile + lane, block * kBlock, packed)) continue;
        Floats weights[kBlock];
        ReadBlock(args, tile * kTile + lane, block * kBlock, weights);
        PackBlock(args.format, weights, packed);
      }
    }
  });
}

}  // namespace
}  // namespace meridian
