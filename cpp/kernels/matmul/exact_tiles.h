// The block forms' register tiles that give the same bits as a product of one row.
#pragma once

#include "kernels/matmul/block_sums.h"
#include "kernels/matmul/register_tile.h"

namespace runtime::RUNTIME_ISA {

// By form, and empty for the plain ones.
struct ExactKernels {
  FormKernels forms[forms::kCount];
};
extern const ExactKernels kExactKernels;

// Into [block][vector].
template <Codes C>
void unpack_slab(const Slab& slab, void* target) {
  for (ptrdiff_t panel = 0; panel < slab.panels; ++panel) {
    slab.unpack(*slab.layout, slab.packed + panel * slab.layout->panel_bytes, slab.from,
                slab.from + slab.blocks,
                static_cast<UnpackedBlock<C>*>(target) + panel * kPanelVectors,
                ptrdiff_t{slab.panels} * kPanelVectors);
  }
}

template <Codes C, class Dot>
struct ExactTiles {
  static void unpack(const Slab& slab) { unpack_slab<C>(slab, slab.weights); }

  template <int Rows, int Vectors>
  [[gnu::noinline]] static void multiply(const Slab& slab) {
    const Q8Block* rows[Rows];
    find_blocks(slab, rows);
    F32 sums[Rows][Vectors];
    start_sums(slab, sums);
    const auto* weights = reinterpret_cast<const UnpackedBlock<C>*>(slab.weights);
    for_each_slab_block(slab, [&](ptrdiff_t block) RUNTIME_INLINE {
      add_block<C, Dot>(weights + block * Vectors, rows, block, sums);
      spill_if_crowded(sums);
    });
    store_sums(slab, sums);
  }

  static constexpr SlabKernels kKernels = {.tile_rows = kBlockTile.rows,
                                           .tile_panels = kBlockTile.vectors / kPanelVectors,
                                           .weight_bytes = kPanelVectors * sizeof(UnpackedBlock<C>),
                                           .row_bytes = sizeof(Q8Block),
                                           .unpack = unpack,
                                           .multiply = multiply_tile<ExactTiles, kBlockTile>};
};

}  // namespace runtime::RUNTIME_ISA
