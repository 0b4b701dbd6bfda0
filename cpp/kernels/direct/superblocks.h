// A few rows by the K-quants, without VNNI. A group's multiplier stays whole, and the step that
// widens its sums applies it for nothing. That product is under 2^24, so times the superblock's
// scale it has the bits that block_sums.h gives.
#pragma once

#include "kernels/direct/direct.h"
#include "kernels/matmul/block_reader.h"
#include "kernels/x86/scaled_tiles.h"

namespace runtime::RUNTIME_ISA {

consteval bool has_whole_multipliers(Form form) {
  return !kAnyCodeIsFree && form.coding == Coding::kLinear && form.multiplier_bits > 0;
}

// The blocks of some rows that meet one superblock of each of several panels.
template <Form F, int Rows>
class DirectSuperblock {
 public:
  RUNTIME_INLINE DirectSuperblock(const PanelLayout& layout, const Q8Block* const* rows,
                                  ptrdiff_t from, ptrdiff_t to)
      : count_(to - from),
        skipped_(from == 0 ? layout.skipped : 0),
        offset_(static_cast<size_t>(layout.skipped + from) / F.superblock * F.header_bytes() +
                from * F.block_bytes()) {
    for_each_sum<Rows, 1>([&](ptrdiff_t r, ptrdiff_t)
                              RUNTIME_INLINE { rows_[r] = rows[r] + from; });
    if constexpr (F.zero > 0) {
#pragma GCC unroll 1
      for (ptrdiff_t r = 0; r < Rows; ++r) find_starts(rows[r] + from, count_, starts_[r]);
    }
  }

  // Two loops, since the integer sums and the float sums do not fit the registers together.
  RUNTIME_INLINE void add(const uint8_t* panel, StreamFetcher& fetcher,
                          const DirectSums& sums) const {
    const uint8_t* header = panel + offset_;
    uint8_t spread[kFields * kBytePlane];
    const uint8_t* fields = header + F.scale_bytes() * kPanelRows;
    if constexpr (F.multiplier_bits < 8) {
      spread_fields(fields, spread);
      fields = spread;
    }
    const uint8_t* block = header + F.header_bytes();
    Halves halves[F.superblock];
#pragma GCC unroll 1
    for (ptrdiff_t index = 0; index < count_; ++index, block += F.block_bytes())
      multiply(block, index, fetcher.fetch_by_steps<kStreamBytes<F>>(block), halves[index]);
    scale(header, fields + skipped_ * C.groups() * kBytePlane, halves, sums);
  }

 private:
  static constexpr Codes C = packed_codes(F);
  static constexpr int kFields = F.fields() * (F.has_minimum() ? 2 : 1);
  // Where a group's sums would not fit halves, it is cut in two.
  static constexpr int kParts = F.zero == 0 && centre_of(C) > 0 ? 2 : 1;
  using Halves = I32[C.groups() * kParts][Rows][kPanelVectors];
  using Starts = int32_t[C.groups()][F.superblock];

  [[gnu::noinline]] static void find_starts(const Q8Block* blocks, ptrdiff_t count,
                                            Starts& starts) {
    sum_halves_of_groups<C.groups()>(
        [&](ptrdiff_t block) RUNTIME_INLINE { return blocks[lesser(block, count - 1)].codes; },
        [&](int group, __m256i sums) RUNTIME_INLINE {
          store_unaligned(starts[group], _mm256_mullo_epi16(sums, _mm256_set1_epi16(-F.zero)));
        });
  }

  // Gives each field a byte plane, for all rows and two fields at once.
  RUNTIME_INLINE static void spread_fields(const uint8_t* planes, uint8_t* spread) {
    constexpr int kBits = F.multiplier_bits;
    const auto plane = [&](ptrdiff_t index) RUNTIME_INLINE {
      return _mm256_set_m128i(load_16(planes + (index + F.field_bytes() / 2) * kBytePlane),
                              load_16(planes + index * kBytePlane));
    };
    const auto bits = [](int from, int to) RUNTIME_INLINE {
      return _mm256_set1_epi8(static_cast<char>((1 << to) - (1 << from)));
    };
    unroll<kFields / 2>([&]<int Field>() RUNTIME_INLINE {
      constexpr int kShift = Field * kBits % 8;
      constexpr int kLow = kBits < 8 - kShift ? kBits : 8 - kShift;
      __m256i both = plane(Field * kBits / 8);
      if constexpr (kShift > 0) both = _mm256_srli_epi16(both, kShift);
      both &= bits(0, kLow);
      if constexpr (kLow < kBits)
        both |= _mm256_slli_epi16(plane(Field * kBits / 8 + 1), kLow) & bits(kLow, kBits);
      store_unaligned(spread + Field * kBytePlane, _mm256_castsi256_si128(both));
      store_unaligned(spread + (Field + kFields / 2) * kBytePlane,
                      _mm256_extracti128_si256(both, 1));
    });
  }

  RUNTIME_INLINE void multiply(const uint8_t* block, ptrdiff_t index, auto fetch,
                               Halves& halves) const {
    constexpr Codes kPart = {C.group / kParts, C.zero, C.max, C.has_minimum};
    PackedBlock<F> weights[kPanelVectors];
    for_each_sum<1, kPanelVectors>(
        [&](ptrdiff_t, ptrdiff_t v) RUNTIME_INLINE { weights[v].open_codes(block, v * kLanes); });
    unroll<C.groups() * kParts>([&]<int Part>() RUNTIME_INLINE {
      I32 pairs[Rows][kPanelVectors];
      sum_in_halves<kPart, Part>(
          weights, [&](ptrdiff_t r) RUNTIME_INLINE { return rows_[r][index].codes; },
          [&](ptrdiff_t r) RUNTIME_INLINE { return starts_[r][Part / kParts][index]; }, pairs,
          fetch);
      for_each_sum<Rows, kPanelVectors>([&](ptrdiff_t r, ptrdiff_t v)
                                            RUNTIME_INLINE { halves[Part][r][v] = pairs[r][v]; });
    });
  }

  RUNTIME_INLINE void scale(const uint8_t* header, const uint8_t* fields, const Halves* halves,
                            const DirectSums& place) const {
    F32 scales[2][kPanelVectors];  // the weights', and the minimums'
    for_each_sum<F.has_minimum() ? 2 : 1, kPanelVectors>(
        [&](ptrdiff_t i, ptrdiff_t v)
            RUNTIME_INLINE { scales[i][v] = load_f16(header + i * kHalfPlane + 2 * v * kLanes); });
    F32 sums[Rows][kPanelVectors];
    place.load(sums);
#pragma GCC unroll 1
    for (ptrdiff_t index = 0; index < count_; ++index) {
      unroll<C.groups()>([&]<int Group>() RUNTIME_INLINE {
        // The empty statements keep this order, and leave the registers to the sums.
        asm volatile("" : "+m"(scales) : : "memory");
        I32 multipliers[kPanelVectors];
        for_each_sum<1, kPanelVectors>([&](ptrdiff_t, ptrdiff_t v) RUNTIME_INLINE {
          const I32 places = both_halves((lane_numbers() + static_cast<int>(v * kLanes)) | 0x8000);
          multipliers[v] = look_up(fields, places);
          if constexpr (F.offset != 0)
            multipliers[v] = add_halves(multipliers[v], both_halves(splat(F.offset)));
        });
        for_each_sum<Rows, kPanelVectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
          I32 dot = multiply_halves(halves[index][Group * kParts][r][v], multipliers[v]);
          if constexpr (kParts == 2)
            dot += multiply_halves(halves[index][2 * Group + 1][r][v], multipliers[v]);
          sums[r][v] =
              multiply_add(to_float(dot) * scales[0][v], splat(rows_[r][index].scale), sums[r][v]);
          asm volatile("" : "+v"(sums[r][v]));
        });
        if constexpr (F.has_minimum()) {
          for_each_sum<Rows, kPanelVectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
            const F32 minimum =
                to_float(load_u8(fields + F.fields() * kBytePlane + v * kLanes)) * scales[1][v];
            sums[r][v] =
                multiply_subtract(minimum, input_sum<C, Group>(rows_[r][index]), sums[r][v]);
            asm volatile("" : "+v"(sums[r][v]));
          });
        }
        fields += kBytePlane;
      });
    }
    place.store(sums);
  }

  ptrdiff_t count_;
  ptrdiff_t skipped_;
  ptrdiff_t offset_;  // of the header in a panel
  const Q8Block* rows_[Rows];
  Starts starts_[Rows];
};

}  // namespace runtime::RUNTIME_ISA
