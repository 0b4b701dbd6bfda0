// The loops around quantized products on AMX tiles. The input is converted once, and stays in the
// second-level cache. Weights are converted a slab at a time into the first: two panels by one run
// of columns. Each pair of panels is finished before the next, so memory is read in long streams.
#pragma once

#include "kernels/isa/amx.h"
#include "kernels/matmul/slabs.h"
#include "kernels/x86/byte_runs.h"

namespace runtime::avx512 {

using TileData = I32[kTileRows];
// The float sums of 16 rows by two panels.
using TileSums = F32[2][kTileRows];

// Fetches two panels' bytes into the second-level cache, evenly over a number of steps. Each is cut
// into streams: the hardware runs ahead in each, and so has more lines on their way.
class PanelFetcher {
 public:
  PanelFetcher(const uint8_t* first, ptrdiff_t panel_bytes, ptrdiff_t bytes, ptrdiff_t steps)
      : next_(first),
        due_(first),
        panel_bytes_(panel_bytes),
        stream_bytes_(ceil_div<ptrdiff_t>(bytes, kStreams)),
        step_bytes_(ceil_div(stream_bytes_, steps)) {}

  RUNTIME_INLINE void step() {
#pragma GCC unroll 1
    for (due_ += step_bytes_; next_ < due_; next_ += kCacheLine) {
      for_each_sum<2, kStreams>([&](ptrdiff_t panel, ptrdiff_t stream) RUNTIME_INLINE {
        __builtin_prefetch(next_ + panel * panel_bytes_ + stream * stream_bytes_, 0, 2);
      });
    }
  }

 private:
  static constexpr int kStreams = 2;

  const uint8_t* next_;
  const uint8_t* due_;
  ptrdiff_t panel_bytes_;
  ptrdiff_t stream_bytes_;
  ptrdiff_t step_bytes_;
};

// Some blocks of a panel, and what converting them needs to know of its form.
struct PanelRun {
  const PanelLayout* layout;
  Unpack unpack;
  float reach;
  const uint8_t* packed;
  int from;
  int blocks;
};

// `Arithmetic` has a type for a run of 16 `Rows` and one for a run of a panel's `Weights`, converts
// both, and adds their products to sums. Those are whole once it has been told to `finish`.
template <class Arithmetic>
class TileProducts {
 public:
  using Rows = typename Arithmetic::Rows;
  using Weights = typename Arithmetic::Weights;
  using ConvertRows = void (*)(const uint8_t* const* rows, int count, int from, int blocks, Rows&);
  // Takes a step of the fetcher for each block.
  using ConvertWeights = void (*)(const PanelRun&, Weights&, PanelFetcher&);

  struct Source {
    ConvertRows convert_rows;
    ConvertWeights convert_weights;
    Unpack unpack;
    float reach;
  };

  // The order of every sum is that of the columns, wherever the parts are cut.
  [[gnu::noinline]] static void multiply(const Matmul& job, const Source& source) {
    const int tiles = ceil_div(job.row_count, kTileRows);
    const int part_rows = ceil_div(tiles, ceil_div(tiles, kMaxTiles)) * kTileRows;
    const int runs = ceil_div(job.layout->blocks, kDepth);
    const int room = kInputRuns / (part_rows / kTileRows);
    const int part_blocks = ceil_div(runs, ceil_div(runs, room)) * kDepth;
    const auto part_at = [&](int row, int from) {
      return Part{row, lesser(part_rows, job.row_count - row), from,
                  lesser(part_blocks, job.layout->blocks - from)};
    };
    for (int row = 0; row < job.row_count; row += part_rows) {
      for (int from = 0; from < job.layout->blocks; from += part_blocks) {
        const bool ends_rows = from + part_blocks >= job.layout->blocks;
        const bool is_last = ends_rows && row + part_rows >= job.row_count;
        multiply_part(job, source, part_at(row, from),
                      part_at(0, ends_rows ? 0 : from + part_blocks),
                      is_last ? job.upcoming : job.panels);
      }
    }
  }

 private:
  static constexpr int kDepth = Arithmetic::kDepth;
  static constexpr int kMaxTiles = 16;

  struct Part {
    int first_row;
    int rows;
    int from;
    int blocks;
  };

  // The input follows, as [run][tile of rows].
  struct Scratch {
    Weights slab[2];
    TileSums sums[kMaxTiles];
  };
  static constexpr int kInputRuns = (kMatmulScratchBytes - sizeof(Scratch)) / sizeof(Rows);

  // The blocks of `next` follow, in `next_panels`.
  static void multiply_part(const Matmul& job, const Source& source, const Part& part,
                            const Part& next, const uint8_t* next_panels) {
    auto& scratch = *reinterpret_cast<Scratch*>(job.scratch);
    auto* input = reinterpret_cast<Rows*>(&scratch + 1);
    const ptrdiff_t tiles = ceil_div(part.rows, kTileRows);
    const int runs = ceil_div(part.blocks, kDepth);
    const auto blocks_in = [&](int run) { return lesser(kDepth, part.blocks - run * kDepth); };
    for (int tile = 0; tile < tiles; ++tile) {
      const int first = tile * kTileRows;
      for (int run = 0; run < runs; ++run) {
        source.convert_rows(job.rows + part.first_row + first, lesser(kTileRows, part.rows - first),
                            part.from + run * kDepth, blocks_in(run), input[run * tiles + tile]);
      }
    }

    const auto panel_bytes = static_cast<ptrdiff_t>(job.layout->panel_bytes);
    const auto bytes_in = [&](int blocks) { return panel_bytes * blocks / job.layout->blocks; };
    const ptrdiff_t steps = part.blocks * (2 + ceil_div<ptrdiff_t>(tiles, 2));
    Arithmetic arithmetic;
    for (int first = 0; first < job.panel_count; first += 2) {
      const int panels = lesser(2, job.panel_count - first);
      const uint8_t* packed = job.panels + first * panel_bytes;
      const bool is_last = first + panels == job.panel_count;
      const Part& then = is_last ? next : part;
      PanelFetcher fetcher((is_last ? next_panels : packed + 2 * panel_bytes) + bytes_in(then.from),
                           panel_bytes, bytes_in(then.blocks), steps);
      float* out = job.out + part.first_row * job.out_stride + ptrdiff_t{first} * kPanelRows;
      const auto each_output = [&](auto visit) RUNTIME_INLINE {
        for (ptrdiff_t row = 0; row < part.rows; ++row) {
          TileSums& sums = scratch.sums[row >> 4];
          visit(sums[0][row & 15], out + row * job.out_stride);
          if (panels == 2) visit(sums[1][row & 15], out + row * job.out_stride + kPanelRows);
        }
      };
      if (part.from > 0) each_output([](F32& sum, float* at) { sum = load_floats(at); });

      for (int run = 0; run < runs; ++run) {
        const int from = part.from + run * kDepth;
        // A lone last panel is multiplied beside whatever the slab held, and those sums dropped.
        for (int panel = 0; panel < panels; ++panel) {
          source.convert_weights({job.layout, source.unpack, source.reach,
                                  packed + panel * panel_bytes, from, blocks_in(run)},
                                 scratch.slab[panel], fetcher);
        }
        arithmetic.multiply(input + run * tiles, tiles, scratch.slab, blocks_in(run), from > 0,
                            scratch.sums, fetcher);
      }
      arithmetic.finish();
      each_output([](F32& sum, float* at) { store_unaligned(at, sum); });
    }
  }
};

// Adds one step to the sums of `Height` tiles of rows by two panels. `rows(tile)` and
// `weights(panel)` say where they lie.
template <TileProduct Product, int Height, class Tiles>
RUNTIME_INLINE inline void multiply_step(Tiles& tiles, auto rows, auto weights) {
  unroll<2 * Height>([&]<int T>() RUNTIME_INLINE {
    if constexpr (T % 2 == 0) tiles.template stream<4 + T / 2>(rows(T / 2), kTileRowBytes);
    if constexpr (T < 2) tiles.template load<6 + T>(weights(T), kTileRowBytes);
    tiles.template multiply<Product, T, 4 + T / 2, 6 + T % 2>();
  });
}

}  // namespace runtime::avx512
