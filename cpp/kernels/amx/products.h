// The loops around quantized products on AMX tiles. The input is converted once, and stays in the
// second-level cache. Weights are converted into the first, each slab while the tiles multiply by
// the last. A pair of panels is finished before the next, so memory is read in long streams.
#pragma once

#include "kernels/amx/slab_maker.h"
#include "kernels/matmul/slabs.h"
#include "kernels/x86/row_runs.h"

namespace runtime::avx512 {

inline constexpr int kMaxPartRows = 256;
inline constexpr ptrdiff_t kPairFloats = ptrdiff_t{2} * kPanelRows;
inline constexpr ptrdiff_t kPairRows = ptrdiff_t{2} * kTileRows;

// Rows of float sums for a pair of panels.
struct Sums {
  float* data;
  ptrdiff_t stride;

  float* row(ptrdiff_t index) const { return data + index * stride; }
};

// to = from + some rows of a run times a slab
struct SlabProduct {
  RowRun input;
  ptrdiff_t first_row;
  ptrdiff_t rows;
  int panels;  // a lone one is multiplied beside whatever the slab held, and those sums dropped
  int blocks;
  Sums from;  // null for zeros
  Sums to;
  Sums kept;  // the scratch that both are, but at the ends of a part. It takes whole tiles.
};

// One step for one or two tiles of rows. `between` is called kGaps times, for vector work to hide
// the latencies: tiles have no spare registers to load ahead into.
inline constexpr int kGaps = 2;
template <TileProduct Product, class Tiles>
RUNTIME_INLINE inline void multiply_step(Tiles& tiles, const I32* rows, bool is_tall,
                                         const I32* left, const I32* right, auto between) {
  tiles.template stream<4>(rows, kTileRowBytes);
  tiles.template load<6>(left, kTileRowBytes);
  tiles.template multiply<Product, 0, 4, 6>();
  tiles.template load<7>(right, kTileRowBytes);
  tiles.template multiply<Product, 1, 4, 7>();
  between();
  if (is_tall) {
    tiles.template stream<5>(rows + kTileRows, kTileRowBytes);
    tiles.template multiply<Product, 2, 5, 6>();
    tiles.template multiply<Product, 3, 5, 7>();
  }
  between();
}

// `Rows` converts runs of input, and `Arithmetic` multiplies them. Its sums are whole once it is
// told to `finish`.
template <class Arithmetic, class Rows>
class TileProducts {
 public:
  // The order of every sum is that of the columns, wherever the parts are cut.
  template <class Converter>
  [[gnu::noinline]] static void multiply(const Matmul& job, const WeightSource& source) {
    const int blocks = job.layout->blocks;
    const int part_rows =
        round_up(ceil_div(job.row_count, ceil_div(job.row_count, kMaxPartRows)), kTileRows);
    const int runs = ceil_div(blocks, kRunBlocks);
    const auto room = static_cast<int>(kInputBytes / Rows::run_bytes(part_rows, kRunBlocks));
    const int part_blocks =
        job.converted != nullptr ? blocks : ceil_div(runs, ceil_div(runs, room)) * kRunBlocks;
    const auto part_at = [&](int row, int from) {
      return Part{row, lesser(part_rows, job.row_count - row), from,
                  lesser(part_blocks, blocks - from)};
    };

    SlabMaker<Converter> maker(source);
    if (const auto [next, end, later] = job.upcoming_rows; next < end) {
      const ptrdiff_t half = (end - next) / 2;
      maker.rows_ahead = {next, next + half, half,
                          ptrdiff_t{blocks} * job.panel_count * ceil_div(job.row_count, part_rows)};
    }
    for (int row = 0; row < job.row_count; row += part_rows) {
      for (int from = 0; from < blocks; from += part_blocks) {
        const bool ends_rows = from + part_blocks >= blocks;
        const bool is_last = ends_rows && row + part_rows >= job.row_count;
        multiply_part(job, maker, part_at(row, from),
                      part_at(0, ends_rows ? 0 : from + part_blocks),
                      is_last ? job.upcoming : job.panels);
      }
    }
  }

 private:
  struct Part {
    int first_row;
    int rows;
    int from;
    int blocks;
  };

  struct Scratch {
    typename Arithmetic::Weights slabs[2][2];
    float sums[kMaxPartRows * kPairFloats];
  };
  static_assert(sizeof(Scratch) <= kConvertedMatmulBytes);
  static constexpr size_t kInputBytes = kMatmulScratchBytes - sizeof(Scratch) - kRunOverread;

  // The blocks of `next` follow, in `next_panels`.
  template <class Maker>
  static void multiply_part(const Matmul& job, Maker& maker, const Part& part, const Part& next,
                            const uint8_t* next_panels) {
    auto& scratch = *reinterpret_cast<Scratch*>(job.scratch);
    RowRun input{const_cast<uint8_t*>(job.converted), job.row_count};  // which is only read
    if (job.converted == nullptr) {
      input = {job.scratch + sizeof(Scratch), part.rows};
      convert_runs<Rows>(job.rows + part.first_row, part.rows, part.from, part.blocks, input.data);
    }

    const auto panel_bytes = static_cast<ptrdiff_t>(job.layout->panel_bytes);
    const auto bytes_in = [&](int blocks) { return panel_bytes * blocks / job.layout->blocks; };
    const auto panels_at = [&](int first) { return lesser(2, job.panel_count - first); };
    const auto blocks_at = [&](int block) { return lesser(kRunBlocks, part.blocks - block); };
    int turn = 0;
    const auto begin_slab = [&](int first, int block) {
      const uint8_t* packed = job.panels + first * panel_bytes;
      if (block == 0) {
        const bool is_last = first + 2 >= job.panel_count;
        const Part& then = is_last ? next : part;
        const uint8_t* ahead =
            (is_last ? next_panels : packed + 2 * panel_bytes) + bytes_in(then.from);
        maker.weights_ahead = {ahead, ahead + panel_bytes, bytes_in(then.blocks),
                               ptrdiff_t{panels_at(first)} * part.blocks};
      }
      maker.begin(packed, panels_at(first), part.from + block, blocks_at(block),
                  scratch.slabs[turn]);
    };

    Arithmetic arithmetic;
    const Sums kept{scratch.sums, kPairFloats};
    begin_slab(0, 0);
    for (int first = 0; first < job.panel_count; first += 2) {
      const Sums out{job.out + part.first_row * job.out_stride + ptrdiff_t{first} * kPanelRows,
                     job.out_stride};
      const Sums start = part.from > 0 ? out : Sums{};
      RowRun run = input;
      for (int block = 0; block < part.blocks; block += kRunBlocks) {
        maker.finish();
        const auto& slab = scratch.slabs[turn];
        turn ^= 1;
        const bool ends = block + kRunBlocks >= part.blocks;
        if (!ends) begin_slab(first, block + kRunBlocks);
        if (ends && first + 2 < job.panel_count) begin_slab(first + 2, 0);
        arithmetic.multiply(
            {run, job.converted != nullptr ? part.first_row : 0, part.rows, panels_at(first),
             blocks_at(block), block == 0 ? start : kept, ends ? out : kept, kept},
            slab, maker);
        run.data += Rows::run_bytes(input.count, kRunBlocks);
      }
    }
    arithmetic.finish();
  }
};

}  // namespace runtime::avx512
