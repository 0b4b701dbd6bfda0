// Types with blocks of 256 by VNNI, rounded as byte_runs.h says: 8.4 instructions for a block, row
// and vector, where exact sums take 11 to 14. The input is the unsigned side, with a zero of 128.
#pragma once

#include "kernels/matmul/exact_tiles.h"
#include "kernels/x86/byte_runs.h"

namespace runtime::RUNTIME_ISA {

inline constexpr Tile kVnniTile = {2, kRegisters == 32 ? 12 : 6};
// For fewer, rounding the weights takes longer than it saves.
inline constexpr int kMinVnniRows = 24;
using VnniRows = ByteRows<128>;

template <class Dot>
class VnniTiles {
 public:
  template <Codes C, int Reach>
  static consteval SlabKernels kernels() {
    return {.tile_rows = kVnniTile.rows,
            .tile_panels = kVnniTile.vectors / kPanelVectors,
            .weight_bytes = kPanelVectors * sizeof(Weights) / kRunBlocks,
            .row_bytes = sizeof(Q8Block),
            .unpack = [](const Slab& slab) { unpack<C>(slab, Reach); },
            .multiply = multiply_tile<VnniTiles, kVnniTile>,
            .convert = convert,
            .input_bytes = kBlockColumns + kCacheLine / kRunBlocks,  // and room for the units
            .depth = kRuns * kRunBlocks,
            .unpack_cost = 1,
            .row_blocks = 2};
  }

  template <int Rows, int Vectors>
  [[gnu::noinline]] static void multiply(const Slab& slab) {
    const Lookahead ahead = slab.ahead;
    const auto* weights = reinterpret_cast<const Weights*>(slab.weights);
    RowRun input{slab.input, slab.row_count};
    ptrdiff_t first_row = 0;
    if (const Matmul& job = *slab.job; job.converted != nullptr) {
      const size_t before = slab.from / kRunBlocks * VnniRows::run_bytes(job.row_count, kRunBlocks);
      input = {const_cast<uint8_t*>(job.converted) + before, job.row_count};  // which is only read
      first_row = slab.rows - job.rows;
    }
    for (int first = 0; first < slab.blocks; first += kRunBlocks, weights += Vectors) {
      Dot dots[Rows][Vectors];
      for_each_sum<Rows, Vectors>([&](ptrdiff_t r, ptrdiff_t v)
                                      RUNTIME_INLINE { dots[r][v].start(weights[v].bias); });
      const ptrdiff_t blocks = lesser(kRunBlocks, slab.blocks - first);
#pragma GCC unroll 1
      for (ptrdiff_t block = 0; block < blocks; ++block) {
        ahead.fetch(first + block);
        const int32_t* words =
            reinterpret_cast<const int32_t*>(input.at(block / kVectorBlocks, first_row)) +
            block % kVectorBlocks * kBlockSteps;
#pragma GCC unroll 4
        for (ptrdiff_t step = 0; step < kBlockSteps; ++step) {
          for_each_sum<Rows, Vectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
            dots[r][v].add(splat(words[r * kLanes + step]),
                           weights[v].steps[block * kBlockSteps + step]);
          });
        }
      }
      const float* units = VnniRows::units(input) + first_row;
      input.data += VnniRows::run_bytes(input.count, kRunBlocks);
      const bool resumes = slab.from + first > 0;
      for_each_output<Rows, Vectors>(
          slab, [&](float* out, ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
            const F32 dot = to_float(dots[r][v].finish(weights[v].bias)) * units[r];
            store_unaligned(out,
                            multiply_add(dot, weights[v].unit, resumes ? load_floats(out) : F32{}));
          });
    }
  }

 private:
  static constexpr int kRuns = 2;

  // The slab is one of these for each run and vector.
  struct Weights {
    I32 steps[kRunSteps];
    F32 unit;
    I32 bias;  // -128 times the sum of the bytes
  };

  static void convert(const Slab& slab) {
    convert_runs<VnniRows>(slab.rows, slab.row_count, slab.from, slab.blocks, slab.input);
  }

  template <Codes C>
  [[gnu::noinline]] static void unpack(const Slab& slab, float reach) {
    const Lookahead ahead = slab.ahead;
    auto* weights = reinterpret_cast<Weights*>(slab.weights);
    for (int first = 0; first < slab.blocks; first += kRunBlocks) {
      const int count = lesser(kRunBlocks, slab.blocks - first);
      for (ptrdiff_t panel = 0; panel < slab.panels; ++panel) {
        UnpackedBlock<C> blocks[kRunBlocks][kPanelVectors];
        slab.unpack(*slab.layout, slab.packed + panel * slab.layout->panel_bytes, slab.from + first,
                    slab.from + first + count, blocks, kPanelVectors);
        for (ptrdiff_t v = 0; v < kPanelVectors; ++v, ++weights) {
          weights->unit = weight_unit(blocks[0] + v, count, kPanelVectors, reach);
          const F32 inverse = fixed_inverse(weights->unit);
          Dot sums[4] = {};
#pragma GCC unroll 1
          for (ptrdiff_t block = 0; block < count; ++block) {
            if (panel + v == 0) ahead.fetch(first + block);
            round_weights(blocks[block][v], inverse, [&](int step, I32 bytes) RUNTIME_INLINE {
              weights->steps[block * kBlockSteps + step] = bytes;
              sums[step % 4].add(centred(I32{}), bytes);
            });
          }
          weights->bias = -(sums[0].sum + sums[1].sum + sums[2].sum + sums[3].sum);
        }
      }
    }
  }
};

}  // namespace runtime::RUNTIME_ISA
