// Types with blocks of 256 on int8 tiles, rounded as kernels/x86/byte_runs.h says.
#pragma once

#include "kernels/amx/products.h"
#include "kernels/x86/byte_runs.h"

namespace runtime::avx512 {

inline constexpr int kByteSteps = kRunBlocks / kVectorBlocks;

// A run of a panel.
struct ByteWeights {
  I32 steps[kRunSteps];
  F32 units;
};

template <Codes C>
class WeightsToBytes {
 public:
  using Weights = ByteWeights;

  [[gnu::noinline]] void open(const WeightSource& source, const uint8_t* panel, int from, int count,
                              Weights& target) {
    source.unpack(*source.layout, panel, from, from + count, blocks_, 1);
    target.units = weight_unit(blocks_, count, 1, source.reach);
    inverse_ = fixed_inverse(target.units);
    for (int step = count * kBlockSteps; step < kRunSteps; ++step) target.steps[step] = I32{};
  }

  RUNTIME_INLINE void convert(ptrdiff_t block, Weights& target) const {
    I32* steps = target.steps + block * kBlockSteps;
    round_weights(blocks_[block], inverse_,
                  [&](int step, I32 bytes) RUNTIME_INLINE { steps[step] = bytes; });
  }

 private:
  UnpackedBlock<C> blocks_[kRunBlocks];
  F32 inverse_;
};

// Integer sums are scaled while the tiles work on the next ones.
template <class Tiles>
class ByteArithmetic {
 public:
  using Weights = ByteWeights;

  template <class Maker>
  [[gnu::noinline]] void multiply(const SlabProduct& product, const Weights (&slab)[2],
                                  Maker& maker) {
    static constexpr float kZeros[kPairFloats] = {};
    maker.pace(ceil_div(product.rows, kPairRows) * kByteSteps * kGaps);
    for (ptrdiff_t row = 0; row < product.rows; row += kPairRows) {
      const bool is_tall = row + kTileRows < product.rows;
      const I32* input = product.input.at(0, product.first_row + row);
      unroll<4>([&]<int T>() RUNTIME_INLINE { tiles_.template zero<T>(); });
#pragma GCC unroll 1
      for (ptrdiff_t step = 0; step < kRunSteps; step += kTileRows, input += product.input.count) {
        multiply_step<TileProduct::kSigned>(tiles_, input, is_tall, slab[0].steps + step,
                                            slab[1].steps + step, [&]() RUNTIME_INLINE {
                                              scale(kPairRows / kByteSteps / kGaps);
                                              maker.step();
                                            });
      }
      unroll<4>([&]<int T>() RUNTIME_INLINE {
        if (T < 2 || is_tall)
          tiles_.template store<T>(&dots_[T / 2 * kTileRows][T % 2], sizeof(dots_[0]));
      });
      waiting_ = {.weight_units = {slab[0].units, slab[product.panels - 1].units},
                  .row_units = ByteRows<0>::units(product.input) + product.first_row + row,
                  .from = product.from.data != nullptr ? product.from.row(row) : kZeros,
                  .from_stride = product.from.stride,
                  .to = {product.to.row(row), product.to.stride},
                  .second = ptrdiff_t{product.panels - 1} * kPanelRows,
                  .row = 0,
                  .rows = lesser(kPairRows, product.rows - row)};
    }
  }

  void finish() { scale(kPairRows); }

 private:
  // What the integer sums that were stored last are to be scaled by, and added to.
  struct Waiting {
    F32 weight_units[2];
    const float* row_units;
    const float* from;
    ptrdiff_t from_stride;
    Sums to;
    ptrdiff_t second;  // where the second panel's sums lie. If there is none, under the first's.
    ptrdiff_t row;
    ptrdiff_t rows;
  };

  RUNTIME_INLINE void scale(ptrdiff_t count) {
    const ptrdiff_t first = waiting_.row;
    const ptrdiff_t end = waiting_.row = lesser(first + count, waiting_.rows);
    const F32 left_units = waiting_.weight_units[0];
    const F32 right_units = waiting_.weight_units[1];
    const float* row_units = waiting_.row_units;
    const ptrdiff_t from_stride = waiting_.from_stride;
    const float* from = waiting_.from + first * from_stride;
    const Sums to = waiting_.to;
    const ptrdiff_t second = waiting_.second;
#pragma GCC unroll 1
    for (ptrdiff_t row = first; row < end; ++row, from += from_stride) {
      const F32 unit = splat(row_units[row]);
      const F32 left = multiply_add(to_float(dots_[row][0]) * unit, left_units, load_floats(from));
      const F32 right =
          multiply_add(to_float(dots_[row][1]) * unit, right_units, load_floats(from + second));
      store_unaligned(to.row(row) + second, right);
      store_unaligned(to.row(row), left);
    }
  }

  Waiting waiting_{};
  I32 dots_[kPairRows][2];
  Tiles tiles_;
};

}  // namespace runtime::avx512
