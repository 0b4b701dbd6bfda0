// Small codes without VNNI. A group's byte products are summed in 16-bit halves, and the step that
// widens those also multiplies by the group's scale, rounded to 14 bits of the slab's largest.
#pragma once

#include "kernels/matmul/exact_tiles.h"

namespace runtime::RUNTIME_ISA {

inline constexpr Tile kScaledTile = {2, 6};
inline constexpr int kScaledDepth = 32;

// Sums of halves wrap, so only their end must fit, once the codes are centred.
consteval int centre_of(Codes codes) {
  const bool fits = codes.max * 127 * codes.group / 2 <= INT16_MAX;
  return codes.has_minimum && !fits ? (codes.max + 1) / 2 : codes.zero;
}

consteval bool sums_fit_halves(Codes codes) {
  const int reach = greater(centre_of(codes), codes.max - centre_of(codes));
  return reach * 127 * codes.group / 2 <= INT16_MAX;
}

// Of eight blocks of input, calls `store(group, sums)` with a word for each block: the sums of the
// bytes that each half takes.
template <int Groups>
RUNTIME_INLINE inline void sum_halves_of_groups(auto bytes, auto store) {
  const auto halves = [&](ptrdiff_t block) RUNTIME_INLINE {
    return _mm256_maddubs_epi16(_mm256_set1_epi8(1), load_unaligned<__m256i>(bytes(block)));
  };
  const auto neighbours = [](__m256i a, __m256i b) RUNTIME_INLINE {
    const __m256 x = _mm256_castsi256_ps(a);
    const __m256 y = _mm256_castsi256_ps(b);
    return _mm256_add_epi16(_mm256_castps_si256(_mm256_shuffle_ps(x, y, 0x88)),
                            _mm256_castps_si256(_mm256_shuffle_ps(x, y, 0xdd)));
  };
  const auto four_blocks = [&](ptrdiff_t first) RUNTIME_INLINE {
    return neighbours(neighbours(halves(first), halves(first + 1)),
                      neighbours(halves(first + 2), halves(first + 3)));
  };
  const __m256i early = four_blocks(0);
  const __m256i late = four_blocks(4);
  __m256i groups[2] = {_mm256_permute2x128_si256(early, late, 0x20),
                       _mm256_permute2x128_si256(early, late, 0x31)};
  if constexpr (Groups == 1) groups[0] = _mm256_add_epi16(groups[0], groups[1]);
  unroll<Groups>([&]<int Group>() RUNTIME_INLINE { store(Group, groups[Group]); });
}

// One group's byte products. `bytes(row)` is the input's block, and `start(row)` is -`C.zero` times
// the sums of those of its bytes that each half takes. Calls any `meanwhile(step)`.
template <Codes C, int Group, int Rows, int Vectors, class Block>
RUNTIME_INLINE inline void sum_in_halves(const Block* weights, auto bytes, auto start,
                                         I32 (&pairs)[Rows][Vectors], auto... meanwhile) {
  constexpr int kSteps = C.group / 4;
#pragma GCC unroll 8
  for (int step = Group * kSteps; step < (Group + 1) * kSteps; ++step) {
    (meanwhile(step), ...);
    I32 codes[Vectors];
    for_each_sum<1, Vectors>([&](ptrdiff_t, ptrdiff_t v)
                                 RUNTIME_INLINE { codes[v] = weights[v].codes(step); });
    for_each_sum<Rows, Vectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
      const I32 four = splat(load_unaligned<int32_t>(bytes(r) + ptrdiff_t{4} * step));
      const I32 products = multiply_bytes(codes[v], four);
      if (step % kSteps > 0) {
        pairs[r][v] = add_halves(pairs[r][v], products);
      } else {
        pairs[r][v] = C.zero > 0 ? add_halves(splat(start(r)), products) : products;
      }
      // Keeps this order, in which no sum is spilled.
      asm volatile("" : "+v"(pairs[r][v]));
    });
  }
}

// `C.zero` is the centre. The slab is each vector's unit, then UnpackedBlocks whose scales are
// pairs of halves and whose minimums are in units.
template <Codes C>
struct ScaledTiles {
  using Starts = int32_t[2];  // for each group

  static void convert(const Slab& slab) {
    const ptrdiff_t blocks = slab.blocks;
    for (ptrdiff_t row = 0; row < slab.row_count; ++row) {
      const Q8Block* source = reinterpret_cast<const Q8Block*>(slab.rows[row]) + slab.from;
      Starts* target = reinterpret_cast<Starts*>(slab.input) + row;
      for (ptrdiff_t block = 0; block < blocks; ++block, target += kScaledTile.rows) {
        __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(C.zero),
                                            load_unaligned<__m256i>(source[block].codes));
        sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4e));
        sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xb1));
        const __m128i first = _mm256_castsi256_si128(sums);
        const __m128i second = _mm256_extracti128_si256(sums, 1);
        const __m128i both =
            C.groups() == 1 ? _mm_add_epi16(first, second) : _mm_unpacklo_epi32(first, second);
        store_unaligned(target, _mm_cvtsi128_si64(_mm_sub_epi16(_mm_setzero_si128(), both)));
      }
    }
  }

  template <int Rows, int Vectors>
  [[gnu::noinline]] static void multiply(const Slab& slab) {
    const Q8Block* rows[Rows];
    find_blocks(slab, rows);
    const auto* units = reinterpret_cast<const F32*>(slab.weights);
    const auto* weights = reinterpret_cast<const UnpackedBlock<C>*>(units + Vectors);
    const auto* starts = reinterpret_cast<const Starts*>(slab.input);
    F32 sums[Rows][Vectors];
    for_each_sum<Rows, Vectors>([&](ptrdiff_t r, ptrdiff_t v)
                                    RUNTIME_INLINE { sums[r][v] = F32{}; });
    for_each_slab_block(slab, [&](ptrdiff_t block) RUNTIME_INLINE {
      unroll<C.groups()>([&]<int Group>() RUNTIME_INLINE {
        add<Group>(weights + block * Vectors, rows, block, starts + block * kScaledTile.rows, sums);
        spill_if_crowded(sums);
      });
    });
    F32 totals[Rows][Vectors];
    for_each_sum<Rows, Vectors>([&](ptrdiff_t r, ptrdiff_t v)
                                    RUNTIME_INLINE { totals[r][v] = sums[r][v]; });
    if constexpr (C.has_minimum) subtract_minimums(weights, rows, slab.blocks, totals);
    add_to_output<Rows, Vectors>(
        slab, units, [&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE { return totals[r][v]; });
  }

  // A pass of its own, in which the sums stay in registers.
  template <int Rows, int Vectors>
  RUNTIME_INLINE static void subtract_minimums(const UnpackedBlock<C>* weights,
                                               const Q8Block* const* rows, ptrdiff_t blocks,
                                               F32 (&sums)[Rows][Vectors]) {
    for (ptrdiff_t block = 0; block < blocks; ++block, weights += Vectors) {
      unroll<C.groups()>([&]<int Group>() RUNTIME_INLINE {
        for_each_sum<Rows, Vectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
          sums[r][v] = multiply_subtract(weights[v].minimum(Group),
                                         input_sum<C, Group>(rows[r][block]), sums[r][v]);
        });
      });
    }
  }

  template <int Group, int Rows, int Vectors>
  RUNTIME_INLINE static void add(const UnpackedBlock<C>* weights, const Q8Block* const* rows,
                                 ptrdiff_t block, const Starts* starts,
                                 F32 (&sums)[Rows][Vectors]) {
    I32 pairs[Rows][Vectors];
    sum_in_halves<C, Group>(
        weights, [&](ptrdiff_t r) RUNTIME_INLINE { return rows[r][block].codes; },
        [&](ptrdiff_t r) RUNTIME_INLINE { return starts[r][Group]; }, pairs);
    for_each_sum<Rows, Vectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
      const I32 dot = multiply_halves(pairs[r][v], as_int(weights[v].scale(Group)));
      sums[r][v] = multiply_add(to_float(dot), splat(rows[r][block].scale), sums[r][v]);
    });
  }
};

template <Codes C>
void unpack_scaled(const Slab& slab) {
  const ptrdiff_t vectors = ptrdiff_t{slab.panels} * kPanelVectors;
  auto* units = reinterpret_cast<F32*>(slab.weights);
  auto* weights = reinterpret_cast<UnpackedBlock<C>*>(units + vectors);
  const UnpackedBlock<C>* end = weights + slab.blocks * vectors;
  unpack_slab<C>(slab, weights);
  for (ptrdiff_t v = 0; v < vectors; ++v) {
    // The minimums count too, so that a row of constants has a unit.
    I32 largest{};
    for (const UnpackedBlock<C>* block = weights + v; block < end; block += vectors) {
      for (int i = 0; i < C.groups() * (C.has_minimum ? 2 : 1); ++i) {
        const F32 factor = block->factors[i] * (i < C.groups() ? 1.0F : 0x1p-16F);
        const I32 bits = as_int(magnitude(factor));
        largest = largest > bits ? largest : bits;
      }
    }
    // A power of two, by which MXFP4's scales divide exactly.
    units[v] = as_float(largest & 0x7f800000) * 0x1p-13F;
    const F32 inverse = units[v] > 1e-36F ? 1 / units[v] : F32{};
    for (UnpackedBlock<C>* block = weights + v; block < end; block += vectors) {
      for (int group = 0; group < C.groups(); ++group) {
        const F32 scale = block->factors[group] * inverse;
        const I32 whole = round_to_int(scale);
        block->factors[group] = as_float(both_halves(whole));
        if constexpr (C.has_minimum) {
          F32& minimum = block->factors[C.groups() + group];
          // The rounding is made up at the middle code, where most weights are.
          constexpr float kMiddle = C.max / 2.0F;
          minimum =
              minimum * inverse - scale * kMiddle + to_float(whole) * (kMiddle - centre_of(C));
        }
      }
    }
  }
}

template <Codes C>
consteval SlabKernels scaled_kernels() {
  using Tiles = ScaledTiles<Codes{C.group, centre_of(C), 0, C.has_minimum}>;
  constexpr bool kCentres = centre_of(C) > 0;
  return {.tile_rows = kScaledTile.rows,
          .tile_panels = kScaledTile.vectors / kPanelVectors,
          .weight_bytes = kPanelVectors * sizeof(UnpackedBlock<C>),
          .row_bytes = sizeof(Q8Block),
          .unpack = unpack_scaled<C>,
          .multiply = multiply_tile<Tiles, kScaledTile>,
          .convert = kCentres ? Tiles::convert : nullptr,
          .input_bytes = kCentres ? sizeof(typename Tiles::Starts) : 0,
          .depth = kScaledDepth};
}

}  // namespace runtime::RUNTIME_ISA
