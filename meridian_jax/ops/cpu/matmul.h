// Matmul with packed weights. A few tokens are bound by the speed of reading the weights, so they
// share one read. More tokens are bound by arithmetic, and read each tile again from the CPU cache.
#pragma once

#include "formats.h"

namespace meridian {
namespace {

// Activations as [block of inputs, token], so that a token's offset is a constant.
template <class F>
struct Activations {
  const typename F::Input* inputs;
  int64_t blocks, tokens;
};

// With one or two tokens, a tile has too few sums to hide the latency of a multiply-add.
template <class F>
constexpr int TilesAtOnce(int64_t tokens) {
  return F::kMaxTokens > 4 && tokens <= 2 ? 2 : 1;
}

// Multiplies `Tokens` tokens, from `first` on, by the tiles at the head of `stream`.
template <class F, int Tokens>
void MultiplyTiles(WeightStream stream, const Activations<F>& x, int64_t first, float* out) {
  constexpr int kVectors = TilesAtOnce<F>(Tokens) * kTileVectors;
  Floats sums[Tokens][kVectors] = {};
  for (int64_t block = 0; block < x.blocks; ++block) {
    F::Accumulate(sums, stream, x.inputs + block * x.tokens + first);
  }
  MERIDIAN_UNROLL
  for (int token = 0; token < Tokens; ++token) {
    MERIDIAN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Store(out + (first + token) * kBlock + v * kLanes, sums[token][v]);
    }
  }
}

template <class F, int... Index>
constexpr auto ForEachTokenCount(std::integer_sequence<int, Index...>) {
  return std::array{&MultiplyTiles<F, Index + 1>...};
}

// Computes kBlock outputs for every token, as out[token, kBlock].
template <class F>
void MultiplyBlock(const uint32_t* weights, int64_t tile_stride, const Activations<F>& x,
                   float* out) {
  static constexpr auto kMultiply =
      ForEachTokenCount<F>(std::make_integer_sequence<int, F::kMaxTokens>());
  constexpr int64_t kPrefetchDistance = 4096, kRowBytes = kTile * 4;
  const int64_t sweeps = (x.tokens + F::kMaxTokens - 1) / F::kMaxTokens;
  const int64_t tile_bytes = x.blocks * WordsPerBlock(F::kFormat) * kRowBytes;
  for (int tile = 0; tile < kBlock / kTile; tile += TilesAtOnce<F>(x.tokens)) {
    const uint32_t* words = weights + tile * tile_stride;
    for (int64_t sweep = 0; sweep < sweeps; ++sweep) {
      // Several sweeps each prefetch a part of the next tile, so that memory is never idle.
      const int64_t ahead =
          sweeps == 1 ? kPrefetchDistance : tile_stride * 4 + tile_bytes * sweep / sweeps;
      const WeightStream stream{words, tile_stride, reinterpret_cast<uintptr_t>(words) + ahead,
                                (kRowBytes + sweeps - 1) / sweeps};
      const int64_t first = x.tokens * sweep / sweeps, end = x.tokens * (sweep + 1) / sweeps;
      kMultiply[end - first - 1](stream, x, first, out + tile * kTile);
    }
  }
}

template <class F>
void MultiplyTokens(const MatmulArgs& args, const int64_t* tokens, int64_t count) {
  const int64_t blocks = Blocks(args.inputs);
  auto* inputs = Scratch<typename F::Input>(blocks * count);
  ParallelFor(count, count * args.inputs, [&](int64_t token) {
    const float* x = args.x + tokens[token] * args.inputs;
    for (int64_t block = 0; block < args.inputs / kBlock; ++block) {
      F::Prepare(x + block * kBlock, inputs[block * count + token]);
    }
    if (const int64_t rest = args.inputs % kBlock) {
      FloatBlock padded = {};
      std::copy_n(x + args.inputs - rest, rest, padded.values);
      F::Prepare(padded.values, inputs[(blocks - 1) * count + token]);
    }
  });

  const int64_t words_per_output = blocks * WordsPerBlock(F::kFormat);
  ParallelFor(Blocks(args.outputs), count * args.inputs * args.outputs, [&](int64_t block) {
    const int64_t first = block * kBlock, size = std::min<int64_t>(kBlock, args.outputs - first);
    float* sums = Scratch<float>(count * kBlock);
    MultiplyBlock<F>(args.weights + first * words_per_output, kTile * words_per_output,
                     {inputs, blocks, count}, sums);
    for (int64_t token = 0; token < count; ++token) {
      std::copy_n(sums + token * kBlock, size, args.y + tokens[token] * args.outputs + first);
    }
  });
}

void Matmul(const MatmulArgs& args) {
  constexpr std::array kByFormat{&MultiplyTokens<Float32>, &MultiplyTokens<BFloat16>,
                                 &MultiplyTokens<Quantized<8>>, &MultiplyTokens<Quantized<4>>};
  // More tokens than this are split, so that their activations stay in the CPU cache.
  constexpr int64_t kMostTokens = 96;
  const int64_t parts = (args.num_tokens + kMostTokens - 1) / kMostTokens;
  for (int64_t part = 0; part < parts; ++part) {
    const int64_t first = args.num_tokens * part / parts,
                  end = args.num_tokens * (part + 1) / parts;
    kByFormat[static_cast<int>(args.format)](args, args.tokens + first, end - first);
  }
}

}  // namespace
}  // namespace meridian
