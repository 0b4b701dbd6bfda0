// Small codes in blocks of 256, without VNNI. As scaled_tiles.h, but the input has one scale for a
// run, as in byte_runs.h, so a run's scaled groups and its minimums add up as integers. The weights
// keep their codes, and their scales are rounded to 15 bits of the run's largest weight.
#pragma once

#include "kernels/x86/byte_runs.h"
#include "kernels/x86/scaled_tiles.h"

namespace runtime::RUNTIME_ISA {

consteval bool takes_runs(Form form) {
  return rounds_to_bytes(form) && sums_fit_halves(packed_codes(form));
}

template <Codes Packed>
class RunTiles {
  static constexpr Codes C{Packed.group, centre_of(Packed), 0, Packed.has_minimum};
  static constexpr int kRuns = 4;
  static constexpr int kPairs = C.groups() * kRunBlocks / 2;

  // A run of a tile's rows.
  struct Input {
    struct Row {
      int8_t bytes[kRunBlocks][kBlockColumns];
      int32_t starts[C.groups()][kRunBlocks];
      int16_t sums[2 * kRunBlocks];  // [group][block]
    };

    Row rows[kScaledTile.rows];
    float units[kLanes];
  };

  // The slab is one of these for each run. The blocks' scales become pairs of halves.
  template <int Vectors>
  struct Weights {
    UnpackedBlock<Packed> blocks[kRunBlocks][Vectors];
    I32 offsets[kPairs][Vectors];  // what the centre code stands for, in the order of the sums
    F32 units[Vectors];
  };

  static void convert(const Slab& slab) {
    auto* input = reinterpret_cast<Input*>(slab.input);
    for (int first = 0; first < slab.blocks; first += kRunBlocks, ++input) {
      const auto round = [&](int blocks) RUNTIME_INLINE {
        return round_rows(slab.rows, slab.row_count, slab.from + first, blocks,
                          [&](ptrdiff_t row, ptrdiff_t index, I32 bytes) RUNTIME_INLINE {
                            store_unaligned(input->rows[row].bytes[index * kVectorBlocks], bytes);
                          });
      };
      const int left = slab.blocks - first;
      store_unaligned(input->units, left >= kRunBlocks ? round(kRunBlocks) : round(left));
      for (ptrdiff_t row = 0; row < slab.row_count; ++row) sum_groups(input->rows[row]);
    }
  }

  RUNTIME_INLINE static void sum_groups(typename Input::Row& row) {
    sum_halves_of_groups<C.groups()>(
        [&](ptrdiff_t block) RUNTIME_INLINE { return row.bytes[block]; },
        [&](ptrdiff_t group, __m256i sums) RUNTIME_INLINE {
          if constexpr (C.zero > 0)
            store_unaligned(row.starts[group],
                            _mm256_mullo_epi16(sums, _mm256_set1_epi16(-C.zero)));
          if constexpr (C.has_minimum) {
            store_unaligned(
                row.sums + group * kRunBlocks,
                _mm_hadd_epi16(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1)));
          }
        });
  }

  template <int Vectors>
  static void unpack(const Slab& slab) {
    constexpr float kReach = greater(Packed.zero, Packed.max - Packed.zero);
    auto* weights = reinterpret_cast<Weights<Vectors>*>(slab.weights);
    for (int first = 0; first < slab.blocks; first += kRunBlocks, ++weights) {
      const int count = lesser(kRunBlocks, slab.blocks - first);
      for (ptrdiff_t panel = 0; panel < Vectors / kPanelVectors; ++panel) {
        slab.unpack(*slab.layout, slab.packed + panel * slab.layout->panel_bytes, slab.from + first,
                    slab.from + first + count, weights->blocks[0] + panel * kPanelVectors, Vectors);
      }
#pragma GCC unroll 1
      for (ptrdiff_t v = 0; v < Vectors; ++v) {
        // No weight is over 32,767 units, so a run's sum is under 2^30.
        const F32 unit = weight_unit(weights->blocks[0] + v, count, Vectors, kReach) / 256;
        weights->units[v] = unit;
        const F32 inverse = unit > 1e-36F ? 1 / unit : F32{};
        unroll<C.groups()>([&]<int Group>() RUNTIME_INLINE {
          // Returns the offset.
          const auto round = [&](ptrdiff_t index) RUNTIME_INLINE {
            if (index >= count) return I32{};
            UnpackedBlock<Packed>& block = weights->blocks[index][v];
            const F32 scale = block.scale(Group);
            block.factors[Group] = reinterpret_cast<F32>(
                low_half_twice(multiply_add(scale, inverse, splat(kWholeNumbers))));
            if constexpr (!C.has_minimum)
              return I32{};
            else
              return round_to_int((C.zero > 0 ? scale * float{C.zero} - block.minimum(Group)
                                              : -block.minimum(Group)) *
                                  inverse);
          };
#pragma GCC unroll 4
          for (ptrdiff_t pair = 0; pair < kRunBlocks / 2; ++pair) {
            const I32 offsets = (round(2 * pair) & 0xffff) | round(2 * pair + 1) << 16;
            if constexpr (C.has_minimum)
              weights->offsets[Group * kRunBlocks / 2 + pair][v] = offsets;
          }
        });
      }
    }
  }

  static void unpack(const Slab& slab) {
    slab.panels == 1 ? unpack<kPanelVectors>(slab) : unpack<kScaledTile.vectors>(slab);
  }

  template <int Rows, int Vectors>
  RUNTIME_INLINE static void start(const Weights<Vectors>& weights, const Input& input,
                                   I32 (&dots)[Rows][Vectors]) {
    for_each_sum<Rows, Vectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
      I32 sum{};
#pragma GCC unroll 8
      for (ptrdiff_t pair = 0; pair < (C.has_minimum ? kPairs : 0); ++pair) {
        sum += multiply_halves(weights.offsets[pair][v],
                               splat(load_unaligned<int32_t>(input.rows[r].sums + 2 * pair)));
      }
      dots[r][v] = sum;
    });
  }

 public:
  // Rows past the last are multiplied as they lie, and dropped.
  template <int Rows, int Vectors>
  [[gnu::noinline]] static void multiply(const Slab& slab) {
    const Lookahead ahead = slab.ahead;
    const auto* weights = reinterpret_cast<const Weights<Vectors>*>(slab.weights);
    const auto* input = reinterpret_cast<const Input*>(slab.input);
    F32 sums[Rows][Vectors];
    start_sums(slab, sums);
    for (ptrdiff_t first = 0; first < slab.blocks; first += kRunBlocks, ++weights, ++input) {
      I32 dots[Rows][Vectors];
      start(*weights, *input, dots);
      const ptrdiff_t blocks = lesser<ptrdiff_t>(kRunBlocks, slab.blocks - first);
#pragma GCC unroll 1
      for (ptrdiff_t block = 0; block < blocks; ++block) {
        ahead.fetch(first + block);
        unroll<C.groups()>([&]<int Group>() RUNTIME_INLINE {
          spill_if_crowded(dots);
          I32 pairs[Rows][Vectors];
          sum_in_halves<C, Group>(
              weights->blocks[block],
              [&](ptrdiff_t r) RUNTIME_INLINE { return input->rows[r].bytes[block]; },
              [&](ptrdiff_t r) RUNTIME_INLINE { return input->rows[r].starts[Group][block]; },
              pairs);
          for_each_sum<Rows, Vectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
            dots[r][v] +=
                multiply_halves(pairs[r][v], as_int(weights->blocks[block][v].scale(Group)));
          });
          spill_if_crowded(dots);
        });
      }
      for_each_sum<Rows, Vectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
        sums[r][v] =
            multiply_add(to_float(dots[r][v]) * input->units[r], weights->units[v], sums[r][v]);
      });
      asm("" : "+m"(sums));
    }
    store_sums(slab, sums);
  }

  static constexpr SlabKernels kKernels = {
      .tile_rows = kScaledTile.rows,
      .tile_panels = kScaledTile.vectors / kPanelVectors,
      .weight_bytes = sizeof(Weights<kPanelVectors>) / kRunBlocks,
      .row_bytes = sizeof(Q8Block),
      .unpack = unpack,
      .multiply = multiply_tile<RunTiles, kScaledTile>,
      .convert = convert,
      .input_bytes = (sizeof(Input) / kRunBlocks / kScaledTile.rows / 4 + 1) * 4,
      .depth = kRuns * kRunBlocks};
};

}  // namespace runtime::RUNTIME_ISA
