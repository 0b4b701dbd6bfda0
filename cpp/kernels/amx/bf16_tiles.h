// Types with small blocks, and FP8, on BF16 tiles with the scales of both sides folded in. As exact
// integers their sums would leave the tiles every 32 columns, and bytes are too coarse for them.
#pragma once

#include "kernels/amx/products.h"
#include "kernels/matmul/fp8_reader.h"
#include "kernels/matmul/unpacked_block.h"

namespace runtime::avx512 {

// A run of a panel: a tile for each block. Here and in rows, columns j and j + 16 share a word.
struct Bf16Weights {
  TileData tiles[kRunBlocks];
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
class WeightsToBf16 {
 public:
  using Weights = Bf16Weights;

  void open(const WeightSource& source, const uint8_t* panel, int from, int count,
            Weights& /*target*/) {
    source.unpack(*source.layout, panel, from, from + count, blocks_, 1);
  }
  RUNTIME_INLINE void convert(ptrdiff_t block, Weights& target) const {
    widen(blocks_[block], target.tiles[block]);
  }

 private:
  UnpackedBlock<C> blocks_[kRunBlocks];
};

class Fp8ToBf16 {
 public:
  using Weights = Bf16Weights;

  void open(const WeightSource& source, const uint8_t* panel, int from, int /*count*/,
            Weights& /*target*/) {
    block_.layout = source.layout;
    block_.packed = panel;
    block_.from = from;
    block_.blocks = 1;
  }
  [[gnu::noinline]] void convert(ptrdiff_t block, Weights& target) {
    for_each_fp8_block(block_, 0, [&](ptrdiff_t, auto column) RUNTIME_INLINE {
#pragma GCC unroll 16
      for (int j = 0; j < kTileRows; ++j)
        target.tiles[block][j] = rounded_pairs(column(j), column(j + kTileRows));
    });
    ++block_.from;
  }

 private:
  Slab block_{};
};

template <Encoding Input>
struct Bf16Rows {
  static size_t run_bytes(ptrdiff_t rows, int blocks) { return rows * blocks * kTileRowBytes; }

  static void convert(const uint8_t* const* rows, int from, int blocks, RowRun target) {
    for (ptrdiff_t row = 0; row < target.count; ++row) {
      const uint8_t* source = rows[row];
      for (ptrdiff_t block = 0; block < blocks; ++block) {
        if constexpr (Input == Encoding::kQ8) {
          const Q8Block& x = reinterpret_cast<const Q8Block*>(source)[from + block];
          const auto* codes = reinterpret_cast<const uint8_t*>(x.codes);
          // With the rests, which more than make up for rounding both sides again.
          const I32 rests = load_u8(x.rests);
          const F32 scale = splat(x.scale) * (kCutOff / 16);
          const auto value = [&](I32 code, I32 rest) RUNTIME_INLINE {
            return as_int(to_float((code << 4) + rest - 8) * scale);
          };
          *target.at(block, row) = high_halves(value(load_i8(codes), rests & 15),
                                               value(load_i8(codes + kLanes), rests >> 4));
        } else {
          const float* x = reinterpret_cast<const float*>(source) + (from + block) * kBlockColumns;
          *target.at(block, row) = rounded_pairs(load_floats(x), load_floats(x + kLanes));
        }
      }
    }
  }
};

template <class Tiles>
class Bf16Arithmetic {
 public:
  using Weights = Bf16Weights;

  template <class Maker>
  [[gnu::noinline]] void multiply(const SlabProduct& product, const Weights (&slab)[2],
                                  Maker& maker) {
    constexpr ptrdiff_t kStride = kPairFloats * sizeof(float);
    const Sums kept = product.kept;
    const bool resumes = product.from.data != nullptr;
    if (resumes) copy(product, product.from, kept);
    maker.pace(ceil_div(product.rows, kPairRows) * product.blocks * kGaps);
    for (ptrdiff_t row = 0; row < product.rows; row += kPairRows) {
      const bool is_tall = row + kTileRows < product.rows;
      const auto sums = [&](ptrdiff_t tile) {
        return kept.row(row + tile / 2 * kTileRows) + tile % 2 * kPanelRows;
      };
      unroll<4>([&]<int T>() RUNTIME_INLINE {
        resumes && (T < 2 || is_tall) ? tiles_.template load<T>(sums(T), kStride)
                                      : tiles_.template zero<T>();
      });
      const I32* input = product.input.at(0, product.first_row + row);
      for (ptrdiff_t block = 0; block < product.blocks; ++block, input += product.input.count) {
        multiply_step<TileProduct::kBf16>(tiles_, input, is_tall, slab[0].tiles[block],
                                          slab[1].tiles[block],
                                          [&]() RUNTIME_INLINE { maker.step(); });
      }
      unroll<4>([&]<int T>() RUNTIME_INLINE {
        if (T < 2 || is_tall) tiles_.template store<T>(sums(T), kStride);
      });
    }
    copy(product, kept, product.to);
  }

  void finish() {}

 private:
  static void copy(const SlabProduct& product, Sums from, Sums to) {
    if (from.data == to.data) return;
    const ptrdiff_t second = ptrdiff_t{product.panels - 1} * kPanelRows;
    for (ptrdiff_t row = 0, rows = product.rows; row < rows; ++row) {
      store_unaligned(to.row(row), load_floats(from.row(row)));
      store_unaligned(to.row(row) + second, load_floats(from.row(row) + second));
    }
  }

  Tiles tiles_;
};

}  // namespace runtime::avx512
