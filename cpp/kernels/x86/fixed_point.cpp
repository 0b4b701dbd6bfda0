#include "kernels/x86/fixed_point.h"

namespace runtime::RUNTIME_ISA {
namespace {

// A tile's rows. Only the slab's blocks are there.
struct FixedInput {
  float units[kFixedTile.rows];
  int32_t cross_terms[kFixedTile.rows];
  FixedBlock blocks[kFixedDepth][kFixedTile.rows];
};

// `pairs(block)` gives the halves of one block of the row.
template <class Pairs>
RUNTIME_INLINE inline void store_row(const Slab& slab, ptrdiff_t row, float unit, Pairs&& pairs) {
  auto& input = *reinterpret_cast<FixedInput*>(slab.input);
  const ptrdiff_t blocks = slab.blocks;
  __m256i terms{};
  for (ptrdiff_t block = 0; block < blocks; ++block) {
    const EvenAndOdd halves = pairs(block);
    store_unaligned(input.blocks[block][row].pairs[0], halves.even);
    store_unaligned(input.blocks[block][row].pairs[1], halves.odd);
    terms = _mm256_add_epi32(terms, _mm256_madd_epi16(halves.even, halves.odd));
  }
  input.cross_terms[row] = sum_of_words(terms);
  input.units[row] = unit;
}

struct FixedTiles {
  template <int Rows, int Vectors>
  [[gnu::noinline]] static void multiply(const Slab& slab) {
    const auto& weights = *reinterpret_cast<const FixedWeights*>(slab.weights);
    const auto& input = *reinterpret_cast<const FixedInput*>(slab.input);
    PairDot dots[Rows][Vectors];
    for_each_output<Rows, Vectors>(slab, [](float* out, ptrdiff_t, ptrdiff_t v) RUNTIME_INLINE {
      if (v % kPanelVectors == 0) __builtin_prefetch(out, 1);
    });
    for_each_slab_block(slab, [&](ptrdiff_t block) RUNTIME_INLINE {
      add_fixed_block(weights.blocks[block], input.blocks[block], dots);
    });
    add_to_output<Rows, Vectors>(slab, weights.units, [&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
      I32 dot = dots[r][v].finish();
      if constexpr (!kAnyCodeIsFree) dot -= weights.cross_terms[v] + input.cross_terms[r];
      return to_float(dot) * input.units[r];
    });
  }
};

}  // namespace

void multiply_fixed(const Slab& slab) { multiply_tile<FixedTiles, kFixedTile>(slab); }

void convert_blocks_to_fixed(const Slab& slab) {
  const Q8Block* rows[kFixedTile.rows];
  find_blocks(slab, rows);
  for (ptrdiff_t row = 0; row < slab.row_count; ++row) {
    const FixedUnit unit = unit_of_blocks(rows[row], slab.blocks);
    store_row(slab, row, unit.size, [&](ptrdiff_t block) RUNTIME_INLINE {
      return to_fixed(rows[row][block], unit.inverse);
    });
  }
}

// Step s is columns s and s + 16, and columns s + 8 and s + 24.
void convert_floats_to_fixed(const Slab& slab) {
  const int count = slab.blocks * kBlockColumns;
  for (ptrdiff_t row = 0; row < slab.row_count; ++row) {
    const float* x =
        reinterpret_cast<const float*>(slab.rows[row]) + ptrdiff_t{slab.from} * kBlockColumns;
    F32 squares[kBlockVectors] = {};
    for (int i = 0; i < count; i += kBlockColumns) {
      unroll<kBlockVectors>([&]<int V>() RUNTIME_INLINE {
        const F32 values = load_floats(x + i + V * kLanes);
        squares[V] = multiply_add(values, values, squares[V]);
      });
    }
    for (int v = 1; v < kBlockVectors; ++v) squares[0] += squares[v];
    const FixedUnit unit(greater(__builtin_sqrtf(lane_sum(squares[0])[0]) / kFixedNorm,
                                 largest_magnitude(x, count) / kFixedPeak));
    store_row(slab, row, unit.size, [&](ptrdiff_t block) RUNTIME_INLINE {
      const auto eighth = [&](ptrdiff_t part) RUNTIME_INLINE {
        const auto values = load_unaligned<__m256>(x + block * kBlockColumns + part * kBlockSteps);
        return _mm256_cvtps_epi32(values * unit.inverse);
      };
      const auto pairs = [&](ptrdiff_t part) RUNTIME_INLINE {
        return _mm256_blend_epi16(eighth(part), _mm256_slli_epi32(eighth(part + 2), 16), 0xaa);
      };
      return EvenAndOdd{pairs(0), pairs(1)};
    });
  }
}

}  // namespace runtime::RUNTIME_ISA
