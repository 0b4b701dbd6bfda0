// Slabs in 16-bit fixed point, for FP8, and for large codes without VNNI. Each row of weights or of
// input is scaled so that its part of the slab is at most kFixedNorm long. No dot product can then
// overflow, and nothing is scaled between blocks.
#pragma once

#include "kernels/matmul/byte_codes.h"
#include "kernels/matmul/exact_tiles.h"

namespace runtime::RUNTIME_ISA {

inline constexpr int kFixedDepth = 16;
inline constexpr float kFixedNorm = 46000;  // √(2^31), less room for rounding
inline constexpr float kFixedPeak = 16000;  // so that the sum of two fits

// Each of a block's 8 steps is two pairs of halves. Of codes, they are its even columns and its
// odd.
struct FixedWeights {
  struct Vector {
    I32 pairs[kBlockSteps][2];
  };

  F32 units[kFixedTile.vectors];
  I32 cross_terms[kFixedTile.vectors];  // the first pairs times the second, summed
  Vector blocks[kFixedDepth][kFixedTile.vectors];
};

// The size of one step of fixed point, and its inverse. A NaN reaches the result through the first.
template <class Value>
struct FixedUnit {
  Value size;
  Value inverse;

  explicit FixedUnit(Value unit) : size(unit), inverse(unit > 1e-21F ? 1 / unit : Value{}) {}
};

// Of an input row.
struct FixedBlock {
  int32_t pairs[2][kBlockSteps];
};

struct EvenAndOdd {
  __m256i even;
  __m256i odd;
};

RUNTIME_INLINE inline FixedUnit<float> unit_of_blocks(const Q8Block* blocks, ptrdiff_t count) {
  float squares = 0;
  for (ptrdiff_t i = 0; i < count; ++i) squares += blocks[i].scale * blocks[i].scale;
  return FixedUnit(__builtin_sqrtf(squares * kBlockColumns) * (127 / kFixedNorm));
}

// A scale that is not finite gives zeros.
RUNTIME_INLINE inline EvenAndOdd to_fixed(const Q8Block& block, float inverse_unit) {
  const __m256i whole = _mm256_cvtps_epi32(_mm256_set1_ps(block.scale) * (128 * inverse_unit));
  const __m256i scale = _mm256_shuffle_epi8(whole, _mm256_set1_epi16(0x0100));
  const auto codes = load_unaligned<__m256i>(block.codes);
  return {_mm256_mulhrs_epi16(_mm256_slli_epi16(codes, 8), scale),
          _mm256_mulhrs_epi16(codes & _mm256_set1_epi16(-256), scale)};
}

RUNTIME_INLINE inline int32_t sum_of_words(__m256i words) {
  __m128i sum = _mm_add_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  sum = _mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0x4e));
  return _mm_cvtsi128_si32(_mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0xb1)));
}

// Without VNNI, by Winograd's identity: (x0 + w1)(x1 + w0) = x0 w0 + x1 w1 + x0 x1 + w0 w1. That
// trades half of the multiplies for adds, which more ports can do. The caller takes off the last
// two, the cross terms.
template <int Rows, int Vectors>
RUNTIME_INLINE inline void add_fixed_block(const FixedWeights::Vector* weights,
                                           const FixedBlock* rows, PairDot (&dots)[Rows][Vectors]) {
#pragma GCC unroll 8
  for (int step = 0; step < kBlockSteps; ++step) {
    for_each_sum<Rows, 1>([&](ptrdiff_t r, ptrdiff_t) RUNTIME_INLINE {
      const I32 even = splat(rows[r].pairs[0][step]);
      const I32 odd = splat(rows[r].pairs[1][step]);
      for_each_sum<1, Vectors>([&](ptrdiff_t, ptrdiff_t v) RUNTIME_INLINE {
        const I32* w = weights[v].pairs[step];
        if constexpr (kAnyCodeIsFree) {
          dots[r][v].add(w[0], even);
          dots[r][v].add(w[1], odd);
        } else {
          dots[r][v].add(add_halves(even, w[1]), add_halves(odd, w[0]));
        }
      });
      // Keeps this order. Those that schedulers choose are up to a third slower on Zen 3.
      asm volatile("");
    });
  }
}

void multiply_fixed(const Slab&);
void convert_blocks_to_fixed(const Slab&);
void convert_floats_to_fixed(const Slab&);

consteval SlabKernels fixed_kernels(void (*unpack)(const Slab&), Encoding input) {
  const bool floats = input == Encoding::kF32;
  return {.tile_rows = kFixedTile.rows,
          .tile_panels = kFixedTile.vectors / kPanelVectors,
          .weight_bytes = kPanelVectors * sizeof(FixedWeights::Vector),
          .row_bytes = static_cast<int>(floats ? kBlockColumns * sizeof(float) : sizeof(Q8Block)),
          .unpack = unpack,
          .multiply = multiply_fixed,
          .convert = floats ? convert_floats_to_fixed : convert_blocks_to_fixed,
          .input_bytes = kBlockColumns * sizeof(int16_t) + 2 * sizeof(float),
          .depth = kFixedDepth};
}

// A row's length is bounded from its scales alone, which also keeps it below kFixedPeak.
template <Codes C>
void unpack_fixed(const Slab& slab) {
  static constexpr int kCentre = C.has_minimum ? (C.max + 1) / 2 : C.zero;
  static constexpr int kBits = 32 - __builtin_clz(greater(kCentre - 1, C.max - kCentre) | 1);
  static constexpr float kReach = 1 << kBits;
  static constexpr uint16_t kRaisedCentre = kCentre << (15 - kBits);
  const auto offset_of = [](const UnpackedBlock<C>& block, int group) RUNTIME_INLINE {
    return block.scale(group) * static_cast<float>(kCentre) - block.minimum(group);
  };

  auto& weights = *reinterpret_cast<FixedWeights*>(slab.weights);
  const ptrdiff_t vectors = ptrdiff_t{slab.panels} * kPanelVectors;
  const ptrdiff_t blocks = slab.blocks;
  UnpackedBlock<C> unpacked[kFixedDepth * kFixedTile.vectors];
  unpack_slab<C>(slab, unpacked);
  for (ptrdiff_t v = 0; v < vectors; ++v) {
    F32 squares{};
    for (ptrdiff_t block = 0; block < blocks; ++block) {
      for (int group = 0; group < C.groups(); ++group) {
        const UnpackedBlock<C>& source = unpacked[block * vectors + v];
        F32 peak = magnitude(source.scale(group)) * kReach;
        if constexpr (C.has_minimum) peak += magnitude(offset_of(source, group));
        squares = multiply_add(peak, peak, squares);
      }
    }
    const FixedUnit unit(square_root(squares * static_cast<float>(C.group)) / kFixedNorm);

    I32 cross_terms{};
    for (ptrdiff_t block = 0; block < blocks; ++block) {
      const UnpackedBlock<C>& source = unpacked[block * vectors + v];
      unroll<C.groups()>([&]<int Group>() RUNTIME_INLINE {
        const I32 scale = both_halves(round_to_int(source.scale(Group) * kReach * unit.inverse));
        I32 offset{};
        if constexpr (C.has_minimum)
          offset = both_halves(round_to_int(offset_of(source, Group) * unit.inverse));
        const auto scaled = [&](U16 high_bytes) RUNTIME_INLINE {
          const U16 centred = (high_bytes << (7 - kBits)) - kRaisedCentre;
          return add_halves(multiply_fractions(reinterpret_cast<I32>(centred), scale), offset);
        };
#pragma GCC unroll 8
        for (int step = Group * C.group / 4; step < (Group + 1) * C.group / 4; ++step) {
          const auto codes = reinterpret_cast<U16>(source.codes(step));
          const I32 even = scaled(codes << 8);
          const I32 odd = scaled(codes & 0xff00);
          weights.blocks[block][v].pairs[step][0] = even;
          weights.blocks[block][v].pairs[step][1] = odd;
          cross_terms += multiply_halves(even, odd);
        }
      });
    }
    weights.units[v] = unit.size;
    weights.cross_terms[v] = cross_terms;
  }
}

}  // namespace runtime::RUNTIME_ISA
