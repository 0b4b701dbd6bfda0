// What the vector kernels' tiles over a slab share.
#pragma once

#include "kernels/matmul/slabs.h"

namespace runtime::RUNTIME_ISA {

// Rows are cut evenly, so a tile is seldom under half the largest. One that is repeats its last
// row.
template <Tile Largest>
inline constexpr int kMinTileRows = ceil_div(Largest.rows, 2);

// Calls `Tiles::multiply<Rows, Vectors>` for the slab's tile.
template <class Tiles, Tile Largest>
void multiply_tile(const Slab& slab) {
  static_assert(Largest.vectors <= 2 * kPanelVectors);
  constexpr int kMin = kMinTileRows<Largest>;
  const int rows = greater(slab.row_count, kMin);
  unroll<Largest.rows - kMin + 1>([&]<int I>() RUNTIME_INLINE {
    if (rows != kMin + I) return;
    if constexpr (Largest.vectors > kPanelVectors) {
      if (slab.panels == 1) return Tiles::template multiply<kMin + I, kPanelVectors>(slab);
    }
    Tiles::template multiply<kMin + I, Largest.vectors>(slab);
  });
}

template <int Rows>
RUNTIME_INLINE inline void find_blocks(const Slab& slab, const Q8Block* (&rows)[Rows]) {
  for_each_sum<Rows, 1>([&](ptrdiff_t r, ptrdiff_t) RUNTIME_INLINE {
    const uint8_t* row = slab.rows[lesser<ptrdiff_t>(r, slab.row_count - 1)];
    rows[r] = reinterpret_cast<const Q8Block*>(row) + slab.from;
  });
}

// Calls `visit(out, row, vector)` for the tile's own rows.
template <int Rows, int Vectors, class Visit>
RUNTIME_INLINE inline void for_each_output(const Slab& slab, Visit&& visit) {
  float* out = slab.out;
  const ptrdiff_t stride = slab.out_stride;
  const int count = slab.row_count;
  for_each_sum<Rows, Vectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
    if (r < count) visit(out + r * stride + v * kLanes, r, v);
  });
}

// Takes up the sums of earlier slabs.
template <int Rows, int Vectors>
RUNTIME_INLINE inline void start_sums(const Slab& slab, F32 (&sums)[Rows][Vectors]) {
  for_each_sum<Rows, Vectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE { sums[r][v] = F32{}; });
  if (slab.from == 0) return;
  for_each_output<Rows, Vectors>(slab, [&](float* out, ptrdiff_t r, ptrdiff_t v)
                                           RUNTIME_INLINE { sums[r][v] = load_floats(out); });
}

template <int Rows, int Vectors>
RUNTIME_INLINE inline void store_sums(const Slab& slab, const F32 (&sums)[Rows][Vectors]) {
  for_each_output<Rows, Vectors>(slab, [&](float* out, ptrdiff_t r, ptrdiff_t v)
                                           RUNTIME_INLINE { store_unaligned(out, sums[r][v]); });
}

// Adds `sum(row, vector) * scales[vector]` to the sums of earlier slabs.
template <int Rows, int Vectors, class Sum>
RUNTIME_INLINE inline void add_to_output(const Slab& slab, const F32* scales, Sum&& sum) {
  const bool resumes = slab.from > 0;
  for_each_output<Rows, Vectors>(slab, [&](float* out, ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
    store_unaligned(out, multiply_add(sum(r, v), scales[v], resumes ? load_floats(out) : F32{}));
  });
}

// Calls `add(block)` for each block of the slab.
template <class Add>
RUNTIME_INLINE inline void for_each_slab_block(const Slab& slab, Add&& add) {
  const Lookahead ahead = slab.ahead;
  const ptrdiff_t blocks = slab.blocks;
#pragma GCC unroll 1
  for (ptrdiff_t block = 0; block < blocks; ++block) {
    ahead.fetch(block);
    add(block);
  }
}

// Leaves the registers to a block's integer sums, where they cannot hold its float sums too.
template <class Vector, int Rows, int Vectors>
RUNTIME_INLINE inline void spill_if_crowded(Vector (&sums)[Rows][Vectors]) {
  if constexpr (2 * Rows * Vectors + Vectors + 2 > kRegisters) asm("" : "+m"(sums));
}

}  // namespace runtime::RUNTIME_ISA
