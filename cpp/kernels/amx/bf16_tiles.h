// Types with small blocks, and FP8, on BF16 tiles with the scales of both sides folded in. As exact
// integers their sums would leave the tiles every 32 columns, and bytes are too coarse for them.
#pragma once

#include "kernels/amx/products.h"
#include "kernels/matmul/fp8_reader.h"

namespace runtime::avx512 {

inline constexpr int kBf16Depth = 8;

// A run of 16 input rows, or of a panel: a tile for each block. Columns j and j + 16 share a word.
struct Bf16Run {
  TileData tiles[kBf16Depth];
};

// Cutting a float off at 16 bits loses this share on average. A scale makes up for it at no cost,
// which is nearly as good as rounding, and leaves a value that fits as it is.
inline constexpr float kCutOff = 1.00275F;

// A byte of each word, plus this, is a float after one shuffle.
inline constexpr float kRaisedBytes = 0x1p15F;

template <int Byte>
RUNTIME_INLINE inline F32 raised_byte(I32 words) {
  const I32 raised = as_int(splat(kRaisedBytes));
  if constexpr (Byte == 1) return as_float((words & 0xff00) | raised);
  const I32 order = (lane_numbers() % 4 * 4 + Byte) << 8;
  return as_float(
      lanes(_mm512_mask_shuffle_epi8(raw(raised), 0x2222222222222222, raw(words), raw(order))));
}

RUNTIME_INLINE inline I32 rounded_pairs(F32 low, F32 high) {
  return high_halves(as_int(low) + 0x8000, as_int(high) + 0x8000);
}

template <Codes C>
RUNTIME_INLINE inline void widen(const UnpackedBlock<C>& block, TileData& target) {
  F32 scales[2];
  F32 offsets[2];
  unroll<2>([&]<int Half>() RUNTIME_INLINE {
    scales[Half] = block.scale(Half % C.groups()) * kCutOff;
    const F32 zero = splat(-(kRaisedBytes + C.zero));
    if constexpr (C.has_minimum) {
      offsets[Half] = multiply_add(scales[Half], zero, block.minimum(Half % C.groups()) * -kCutOff);
    } else {
      offsets[Half] = scales[Half] * zero;
    }
  });
  unroll<kTileRows>([&]<int J>() RUNTIME_INLINE {
    const auto column = [&](int half) RUNTIME_INLINE {
      const F32 code = raised_byte<J % 4>(block.codes(J / 4 + half * kBlockSteps / 2));
      return as_int(multiply_add(code, scales[half], offsets[half]));
    };
    target[J] = high_halves(column(0), column(1));
  });
}

template <Codes C>
void weights_to_bf16(const PanelRun& run, Bf16Run& target, PanelFetcher& shared_fetcher) {
  const ptrdiff_t count = run.blocks;
  UnpackedBlock<C> blocks[kBf16Depth];
  run.unpack(*run.layout, run.packed, run.from, run.from + run.blocks, blocks, 1);
  PanelFetcher fetcher = shared_fetcher;
#pragma GCC unroll 1
  for (ptrdiff_t block = 0; block < count; ++block) {
    fetcher.step();
    widen(blocks[block], target.tiles[block]);
  }
  shared_fetcher = fetcher;
}

inline void fp8_to_bf16(const PanelRun& run, Bf16Run& target, PanelFetcher& fetcher) {
  Slab slab{};
  slab.layout = run.layout;
  slab.packed = run.packed;
  slab.from = run.from;
  slab.blocks = run.blocks;
  for_each_fp8_block(slab, 0, [&](ptrdiff_t block, auto column) RUNTIME_INLINE {
    fetcher.step();
#pragma GCC unroll 16
    for (int j = 0; j < kTileRows; ++j)
      target.tiles[block][j] = rounded_pairs(column(j), column(j + kTileRows));
  });
}

// Rows past the last keep what they held: each row's sums are its own, and those are dropped.
template <Encoding Input>
void rows_to_bf16(const uint8_t* const* rows, int count, int from, int blocks, Bf16Run& target) {
  for (ptrdiff_t row = 0; row < count; ++row) {
    const uint8_t* source = rows[row];
    for (ptrdiff_t block = 0; block < blocks; ++block) {
      if constexpr (Input == Encoding::kQ8) {
        const Q8Block& x = reinterpret_cast<const Q8Block*>(source)[from + block];
        const auto* codes = reinterpret_cast<const uint8_t*>(x.codes);
        const F32 scale = splat(x.scale) * kCutOff;
        target.tiles[block][row] = high_halves(as_int(to_float(load_i8(codes)) * scale),
                                               as_int(to_float(load_i8(codes + kLanes)) * scale));
      } else {
        const float* x = reinterpret_cast<const float*>(source) + (from + block) * kBlockColumns;
        target.tiles[block][row] = rounded_pairs(load_floats(x), load_floats(x + kLanes));
      }
    }
  }
}

template <class Tiles>
class Bf16Arithmetic {
 public:
  using Rows = Bf16Run;
  using Weights = Bf16Run;
  static constexpr int kDepth = kBf16Depth;

  [[gnu::noinline]] void multiply(const Rows* rows, ptrdiff_t count, const Weights (&slab)[2],
                                  int blocks, bool resumes, TileSums* sums,
                                  PanelFetcher& shared_fetcher) {
    PanelFetcher fetcher = shared_fetcher;
    const auto add = [&]<int Height>(ptrdiff_t first) RUNTIME_INLINE {
      unroll<2 * Height>([&]<int T>() RUNTIME_INLINE {
        resumes ? tiles_.template load<T>(sums[first + T / 2][T % 2], kTileRowBytes)
                : tiles_.template zero<T>();
      });
      for (ptrdiff_t block = 0; block < blocks; ++block) {
        multiply_step<TileProduct::kBf16, Height>(
            tiles_, [&](int tile) { return rows[first + tile].tiles[block]; },
            [&](int panel) { return slab[panel].tiles[block]; });
        fetcher.step();
      }
      unroll<2 * Height>([&]<int T>() RUNTIME_INLINE {
        tiles_.template store<T>(sums[first + T / 2][T % 2], kTileRowBytes);
      });
    };
    for (ptrdiff_t tile = 0; tile < count; tile += 2)
      tile + 1 < count ? add.template operator()<2>(tile) : add.template operator()<1>(tile);
    shared_fetcher = fetcher;
  }

  void finish() {}

 private:
  Tiles tiles_;
};

}  // namespace runtime::avx512
