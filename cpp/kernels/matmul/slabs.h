// The loops around every product of many rows. A slab is a few panels by a few blocks, unpacked
// into the first-level cache; a block of input rows passes over it one register tile at a time.
#pragma once

#include "kernels/simd.h"

namespace runtime::RUNTIME_ISA {

// Kernels that round a slab start here: above a draft's rows, and where they repay the work.
inline constexpr int kMinRoundedRows = 17;

// A call's share of what later slabs will read. Each run is a cache line for each block.
struct Lookahead {
  const uint8_t* const* runs;
  const uint8_t* const* end;

  template <int Blocks = 1>
  RUNTIME_INLINE void fetch(ptrdiff_t block) const {
#pragma GCC unroll 1
    for (const uint8_t* const* run = runs; run != end; ++run) {
      unroll<Blocks>([&]<int I>() RUNTIME_INLINE {
        __builtin_prefetch(*run + (block + I) * kCacheLine, 0, 2);
      });
    }
  }
};

// The arguments of each step. `rows`, `input` and `out` are those of one tile.
struct Slab {
  const PanelLayout* layout;
  Unpack unpack;  // the form's own
  const uint8_t* packed;
  int panels;
  int from;
  int blocks;
  uint8_t* weights;
  const uint8_t* const* rows;
  int row_count;
  uint8_t* input;
  float* out;  // holds the sums of the blocks before `from`
  ptrdiff_t out_stride;
  Lookahead ahead;
  const Matmul* job;
};

struct SlabKernels {
  int tile_rows;
  int tile_panels;
  int weight_bytes;  // of one unpacked block of a panel
  int row_bytes;     // of one block of an encoded row
  void (*unpack)(const Slab&);
  void (*multiply)(const Slab&);
  // For tiles that do not read the rows in place, and the bytes that it makes of a row's block.
  void (*convert)(const Slab&) = nullptr;
  int input_bytes = 0;
  int depth = 0;        // blocks in a slab, if its rounding depends on them; else as tuned
  int row_granule = 1;  // every tile but the last has a multiple of this many rows
  int unpack_cost = 0;  // in tiles; an `unpack` that costs any fetches its share
  int row_blocks = 1;   // of the tuned size, that share one `unpack`
};

void multiply_by_slabs(const Matmul&, const SlabKernels&, Unpack);
void multiply_fp8_slabs(const Matmul&);  // in kernels/x86

}  // namespace runtime::RUNTIME_ISA
