// The input's quarters are even and odd rows by even and odd blocks, and the weights' are those
// blocks by the first and the second half of the slab's outputs.
#include "kernels/x86/strassen.h"

namespace runtime::RUNTIME_ISA {
namespace {

using InputHalves = uint16_t __attribute__((vector_size(32)));

constexpr int kProducts = 7;
constexpr int kDepth = kFixedDepth / 2;
constexpr int kRows = kFixedTile.rows;
constexpr int kVectors = kFixedTile.vectors;
constexpr int kTiles = 8;  // of pairs of rows, which pass over one product's weights in turn

template <class T>
struct Quarters {
  T q11, q12, q21, q22;
};

template <class T>
RUNTIME_INLINE inline void input_factors(const Quarters<T>& a, T (&factors)[kProducts]) {
  factors[0] = a.q11 + a.q22;
  factors[1] = a.q21 + a.q22;
  factors[2] = a.q11;
  factors[3] = a.q22;
  factors[4] = a.q11 + a.q12;
  factors[5] = a.q21 - a.q11;
  factors[6] = a.q12 - a.q22;
}

template <class T>
RUNTIME_INLINE inline void weight_factors(const Quarters<T>& b, T (&factors)[kProducts]) {
  factors[0] = b.q11 + b.q22;
  factors[1] = b.q11;
  factors[2] = b.q12 - b.q22;
  factors[3] = b.q21 - b.q11;
  factors[4] = b.q22;
  factors[5] = b.q11 + b.q12;
  factors[6] = b.q21 + b.q22;
}

template <class T>
RUNTIME_INLINE inline Quarters<T> result_of(const T (&m)[kProducts]) {
  return {m[0] + m[3] - m[4] + m[6], m[2] + m[4], m[1] + m[3], m[0] - m[1] + m[2] + m[5]};
}

struct Weights {
  F32 units[2][kVectors];
  Quarters<U32> cross_terms[kVectors];  // as they reach the results
  FixedWeights::Vector factors[kProducts][kDepth][kVectors];
};

// The rows' units, and then one of these for each product and tile, as deep as the slab.
struct Input {
  static constexpr ptrdiff_t kUnitBytes = sizeof(float) * 2 * kRows * kTiles;

  alignas(kCacheLine) int32_t starts[kRows];  // the cross terms, negated
  alignas(kCacheLine) FixedBlock blocks[kDepth][kRows];

  static Input* of(const Slab& slab, ptrdiff_t product, ptrdiff_t tile) {
    const ptrdiff_t bytes = offsetof(Input, blocks) + ceil_div(slab.blocks, 2) * sizeof(blocks[0]);
    const ptrdiff_t tiles = ceil_div(slab.row_count, 2 * kRows);
    return reinterpret_cast<Input*>(slab.input + kUnitBytes + (product * tiles + tile) * bytes);
  }
};

void convert(const Slab& slab) {
  const ptrdiff_t blocks = slab.blocks;
  const ptrdiff_t stride = reinterpret_cast<uint8_t*>(Input::of(slab, 1, 0)) -
                           reinterpret_cast<uint8_t*>(Input::of(slab, 0, 0));
  const Q8Block* rows[2 * kRows * kTiles] = {};
  float inverses[2 * kRows * kTiles] = {};
  const ptrdiff_t count = round_up(slab.row_count, 2);
  for (ptrdiff_t row = 0; row < count; ++row) {
    rows[row] =
        reinterpret_cast<const Q8Block*>(slab.rows[lesser<ptrdiff_t>(row, slab.row_count - 1)]) +
        slab.from;
    const FixedUnit unit = unit_of_blocks(rows[row], blocks);
    reinterpret_cast<float*>(slab.input)[row] = unit.size;
    inverses[row] = unit.inverse;
  }
  for (ptrdiff_t row = 0; row + 1 < count; row += 2) {
    auto* first = reinterpret_cast<uint8_t*>(Input::of(slab, 0, row / 2 / kRows));
    const auto factor = [&](ptrdiff_t product) {
      return reinterpret_cast<Input*>(first + product * stride);
    };
    const ptrdiff_t r = row / 2 % kRows;
    __m256i terms[kProducts] = {};
    for (ptrdiff_t block = 0; block < blocks; block += 2) {
      // A lone last block is taken twice, and the second meets weights of zero.
      const ptrdiff_t next = lesser(block + 1, blocks - 1);
      const Quarters<EvenAndOdd> a = {to_fixed(rows[row][block], inverses[row]),
                                      to_fixed(rows[row][next], inverses[row]),
                                      to_fixed(rows[row + 1][block], inverses[row + 1]),
                                      to_fixed(rows[row + 1][next], inverses[row + 1])};
      InputHalves halves[2][kProducts];
      unroll<2>([&]<int Odd>() RUNTIME_INLINE {
        const auto half = [](const EvenAndOdd& x) RUNTIME_INLINE {
          return reinterpret_cast<InputHalves>(Odd == 1 ? x.odd : x.even);
        };
        input_factors({half(a.q11), half(a.q12), half(a.q21), half(a.q22)}, halves[Odd]);
      });
      unroll<kProducts>([&]<int P>() RUNTIME_INLINE {
        const auto even = reinterpret_cast<__m256i>(halves[0][P]);
        const auto odd = reinterpret_cast<__m256i>(halves[1][P]);
        store_unaligned(factor(P)->blocks[block / 2][r].pairs[0], even);
        store_unaligned(factor(P)->blocks[block / 2][r].pairs[1], odd);
        terms[P] = _mm256_sub_epi32(terms[P], _mm256_madd_epi16(even, odd));
      });
    }
    unroll<kProducts>([&]<int P>()
                          RUNTIME_INLINE { factor(P)->starts[r] = sum_of_words(terms[P]); });
  }
}

RUNTIME_INLINE inline void fetch_outputs(const Slab& slab, ptrdiff_t tile) {
  for_each_sum<2 * kRows, kStrassenPanels>([&](ptrdiff_t r, ptrdiff_t panel) RUNTIME_INLINE {
    __builtin_prefetch(slab.out + (2 * kRows * tile + r) * slab.out_stride + panel * kPanelRows);
  });
}

using Products = U32[kProducts][kRows][kVectors];

RUNTIME_INLINE inline void add_results(const Slab& slab, ptrdiff_t tile, const Products& products) {
  const auto& weights = *reinterpret_cast<const Weights*>(slab.weights);
  const auto* units = reinterpret_cast<const float*>(slab.input);
  const ptrdiff_t count = slab.row_count;
  const ptrdiff_t stride = slab.out_stride;
  const bool resumes = slab.from > 0;
  float* const outputs = slab.out;
  for (ptrdiff_t r = 0, row = 2 * kRows * tile; r < kRows && row < count; ++r, row += 2) {
    for_each_sum<1, kVectors>([&](ptrdiff_t, ptrdiff_t v) RUNTIME_INLINE {
      U32 terms[kProducts];
      unroll<kProducts>([&]<int P>() RUNTIME_INLINE { terms[P] = products[P][r][v]; });
      const auto add = [&](U32 dot, ptrdiff_t target, ptrdiff_t half) RUNTIME_INLINE {
        float* out = outputs + target * stride + (half * kVectors + v) * kLanes;
        store_unaligned(out,
                        multiply_add(to_float(reinterpret_cast<I32>(dot)) * units[target],
                                     weights.units[half][v], resumes ? load_floats(out) : F32{}));
      };
      const Quarters<U32> dots = result_of(terms);
      add(dots.q11 - weights.cross_terms[v].q11, row, 0);
      add(dots.q12 - weights.cross_terms[v].q12, row, 1);
      if (row + 1 == count) return;
      add(dots.q21 - weights.cross_terms[v].q21, row + 1, 0);
      add(dots.q22 - weights.cross_terms[v].q22, row + 1, 1);
    });
  }
}

void multiply(const Slab& slab) {
  const auto& weights = *reinterpret_cast<const Weights*>(slab.weights);
  const ptrdiff_t tiles = ceil_div(slab.row_count, 2 * kRows);
  const ptrdiff_t depth = ceil_div(slab.blocks, 2);
  const ptrdiff_t share = ceil_div(slab.ahead.end - slab.ahead.runs, kProducts * tiles);
  Lookahead ahead = {slab.ahead.runs, slab.ahead.runs};
  Products products[kTiles];
  const Input* input = Input::of(slab, 0, 0);
  for (ptrdiff_t product = 0; product < kProducts; ++product) {
    for (ptrdiff_t tile = 0; tile < tiles; ++tile) {
      ahead = {ahead.end, ahead.end + lesser(share, slab.ahead.end - ahead.end)};
      PairDot dots[kRows][kVectors];
      for_each_sum<kRows, kVectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
        dots[r][v].sum = splat(input->starts[r]);
      });
      if (product + 1 == kProducts) fetch_outputs(slab, tile);
#pragma GCC unroll 1
      for (ptrdiff_t block = 0; block < depth; ++block) {
        ahead.fetch<2>(2 * block);
        add_fixed_block(weights.factors[product][block], input->blocks[block], dots);
      }
      for_each_sum<kRows, kVectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
        products[tile][product][r][v] = reinterpret_cast<U32>(dots[r][v].finish());
      });
      input = reinterpret_cast<const Input*>(input->blocks + depth);
      if (product + 1 == kProducts) add_results(slab, tile, products[tile]);
    }
  }
}

}  // namespace

void unpack_for_strassen(const Slab& slab, void (*unpack_half)(const Slab&)) {
  auto& weights = *reinterpret_cast<Weights*>(slab.weights);
  FixedWeights halves[2];
  for (ptrdiff_t half = 0; half < 2; ++half) {
    Slab part = slab;
    part.panels = kStrassenPanels / 2;
    part.packed += half * part.panels * slab.layout->panel_bytes;
    part.weights = reinterpret_cast<uint8_t*>(&halves[half]);
    unpack_half(part);
    for (int v = 0; v < kVectors; ++v) {
      weights.units[half][v] = halves[half].units[v];
      if (slab.blocks % 2 == 1) halves[half].blocks[slab.blocks][v] = {};
    }
  }
  const ptrdiff_t depth = ceil_div(slab.blocks, 2);
  for (ptrdiff_t v = 0; v < kVectors; ++v) {
    PairDot terms[kProducts];
    for (ptrdiff_t block = 0; block < depth; ++block) {
#pragma GCC unroll 1
      for (ptrdiff_t step = 0; step < kBlockSteps; ++step) {
        U16 factors[2][kProducts];
        unroll<2>([&]<int Odd>() RUNTIME_INLINE {
          const auto quarter = [&](ptrdiff_t later, ptrdiff_t half) RUNTIME_INLINE {
            return reinterpret_cast<U16>(
                halves[half].blocks[2 * block + later][v].pairs[step][Odd]);
          };
          weight_factors({quarter(0, 0), quarter(0, 1), quarter(1, 0), quarter(1, 1)},
                         factors[Odd]);
        });
        unroll<kProducts>([&]<int P>() RUNTIME_INLINE {
          I32* pairs = weights.factors[P][block][v].pairs[step];
          const auto even = reinterpret_cast<I32>(factors[0][P]);
          const auto odd = reinterpret_cast<I32>(factors[1][P]);
          pairs[0] = even;
          pairs[1] = odd;
          terms[P].add(even, odd);
        });
      }
    }
    U32 sums[kProducts];
    unroll<kProducts>([&]<int P>()
                          RUNTIME_INLINE { sums[P] = reinterpret_cast<U32>(terms[P].finish()); });
    weights.cross_terms[v] = result_of(sums);
  }
}

void multiply_by_strassen(const Matmul& job, void (*unpack_halves)(const Slab&), Unpack unpack) {
  constexpr int kTileRows = 2 * kRows * kTiles;
  // The room for input goes by eights of blocks, and the fewest have the most overhead.
  constexpr int kInputBytes =
      (Input::kUnitBytes +
       kProducts * kTiles * (sizeof(Input) - kDepth / 2 * sizeof(Input::blocks[0]))) /
          kTileRows / 8 +
      1;
  multiply_by_slabs(job,
                    {.tile_rows = kTileRows,
                     .tile_panels = kStrassenPanels,
                     .weight_bytes = sizeof(Weights) / kFixedDepth / kStrassenPanels,
                     .row_bytes = sizeof(Q8Block),
                     .unpack = unpack_halves,
                     .multiply = multiply,
                     .convert = convert,
                     .input_bytes = kInputBytes,
                     .depth = kFixedDepth,
                     .row_granule = 2 * kRows,
                     .row_blocks = 2},
                    unpack);
}

}  // namespace runtime::RUNTIME_ISA
