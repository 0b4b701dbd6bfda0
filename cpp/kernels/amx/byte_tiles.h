// Types with blocks of 256 on int8 tiles, rounded as kernels/x86/byte_runs.h says.
#pragma once

#include "kernels/amx/products.h"

namespace runtime::avx512 {

// A run of 16 input rows, or of a panel.
struct ByteRun {
  TileData tiles[kRunBlocks / kVectorBlocks];
  float units[kTileRows];
};

// Rows past the last keep what they held: each row's sums are its own, and those are dropped.
inline void rows_to_bytes(const uint8_t* const* rows, int count, int from, int blocks,
                          ByteRun& target) {
  const auto round = [&](int length) RUNTIME_INLINE {
    return round_rows(rows, count, from, length,
                      [&](ptrdiff_t row, ptrdiff_t tile, I32 bytes)
                          RUNTIME_INLINE { target.tiles[tile][row] = bytes; });
  };
  store_unaligned(target.units, blocks == kRunBlocks ? round(kRunBlocks) : round(blocks));
}

template <Codes C>
void weights_to_bytes(const PanelRun& run, ByteRun& target, PanelFetcher& shared_fetcher) {
  const ptrdiff_t count = run.blocks;
  UnpackedBlock<C> blocks[kRunBlocks];
  run.unpack(*run.layout, run.packed, run.from, run.from + run.blocks, blocks, 1);
  const F32 unit = weight_unit(blocks, count, 1, run.reach);
  const F32 inverse = fixed_inverse(unit);
  store_unaligned(target.units, unit);
  PanelFetcher fetcher = shared_fetcher;
  I32* steps = reinterpret_cast<I32*>(target.tiles);
#pragma GCC unroll 1
  for (ptrdiff_t block = 0; block < count; ++block, steps += kBlockSteps) {
    fetcher.step();
    round_weights(blocks[block], inverse,
                  [&](int step, I32 bytes) RUNTIME_INLINE { steps[step] = bytes; });
  }
  shared_fetcher = fetcher;
  if (count < kRunBlocks) __builtin_memset(steps, 0, (kRunBlocks - count) * sizeof(blocks->steps));
}

// Integer sums are scaled while the tiles work on the next ones.
template <class Tiles>
class ByteArithmetic {
 public:
  using Rows = ByteRun;
  using Weights = ByteRun;
  static constexpr int kDepth = kRunBlocks;

  [[gnu::noinline]] void multiply(const Rows* rows, ptrdiff_t count, const Weights (&slab)[2],
                                  int /*blocks*/, bool resumes, TileSums* sums,
                                  PanelFetcher& shared_fetcher) {
    PanelFetcher fetcher = shared_fetcher;
    for (ptrdiff_t tile = 0; tile < count; tile += 2) {
      tile + 1 < count ? multiply<2>(rows + tile, slab, fetcher)
                       : multiply<1>(rows + tile, slab, fetcher);
      waiting_ = {{load_floats(slab[0].units), load_floats(slab[1].units)},
                  rows + tile,
                  sums + tile,
                  tile + 1 < count ? 4 : 2,
                  resumes};
    }
    shared_fetcher = fetcher;
  }

  void finish() {
    for (int tile = 0; tile < waiting_.tiles; ++tile) scale(tile);
    waiting_.tiles = 0;
  }

 private:
  // What the integer sums that were stored last are to be scaled by, and added to.
  struct Waiting {
    F32 units[2];
    const Rows* rows;
    TileSums* sums;
    int tiles;
    bool resumes;
  };

  template <int Height>
  RUNTIME_INLINE void multiply(const Rows* rows, const Weights (&slab)[2], PanelFetcher& fetcher) {
    unroll<2 * Height>([&]<int T>() RUNTIME_INLINE { tiles_.template zero<T>(); });
#pragma GCC unroll 1
    for (ptrdiff_t step = 0; step < 4; ++step) {
      multiply_step<TileProduct::kSigned, Height>(
          tiles_, [&](int tile) { return rows[tile].tiles[step]; },
          [&](int panel) { return slab[panel].tiles[step]; });
      fetcher.step();
      if (step < waiting_.tiles) scale(step);
      fetcher.step();
    }
    unroll<2 * Height>([&]<int T>()
                           RUNTIME_INLINE { tiles_.template store<T>(stored_[T], kTileRowBytes); });
  }

  RUNTIME_INLINE void scale(ptrdiff_t tile) {
    const F32 unit = waiting_.units[tile & 1];
    const float* row_units = waiting_.rows[tile >> 1].units;
    const I32* dots = stored_[tile];
    F32* sums = waiting_.sums[tile >> 1][tile & 1];
    const auto add = [&](bool resumes) RUNTIME_INLINE {
#pragma GCC unroll 16
      for (int row = 0; row < kTileRows; ++row) {
        const F32 dot = to_float(dots[row]) * row_units[row];
        sums[row] = resumes ? multiply_add(dot, unit, sums[row]) : dot * unit;
      }
    };
    waiting_.resumes ? add(true) : add(false);
  }

  Waiting waiting_{};
  TileData stored_[4];
  Tiles tiles_;
};

}  // namespace runtime::avx512
