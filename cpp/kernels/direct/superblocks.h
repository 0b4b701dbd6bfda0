// A few rows by the K-quants, without VNNI. A group's multiplier stays whole, and the step that
// widens its sums applies it for nothing. That product is under 2^24, so times the superblock's
// scale it has the bits that block_sums.h gives.
#pragma once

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

  // Calls `fetch()` for each block.
  RUNTIME_INLINE void add(const uint8_t* panel, auto fetch,
                          F32 (&sums)[Rows][kPanelVectors]) const {
    const uint8_t* header = panel + offset_;
    F32 scales[2][kPanelVectors];  // the weights', and the minimums'
    for_each_sum<F.has_minimum() ? 2 : 1, kPanelVectors>(
        [&](ptrdiff_t i, ptrdiff_t v)
            RUNTIME_INLINE { scales[i][v] = load_f16(header + i * kHalfPlane + 2 * v * kLanes); });
    uint8_t spread[kFields * kBytePlane];
    const uint8_t* fields = header + F.scale_bytes() * kPanelRows;
    if constexpr (F.multiplier_bits < 8) {
      spread_fields(fields, spread);
      fields = spread;
    }
    fields += skipped_ * C.groups() * kBytePlane;
    const uint8_t* block = header + F.header_bytes();
#pragma GCC unroll 1
    for (ptrdiff_t index = 0; index < count_; ++index, block += F.block_bytes()) {
      fetch();
      unroll<C.groups()>([&]<int Group>() RUNTIME_INLINE {
        add_group<Group>(block, fields, scales, index, sums);
        fields += kBytePlane;
        spill_if_crowded(sums);
      });
    }
  }

 private:
  static constexpr Codes C = packed_codes(F);
  static constexpr int kFields = F.fields() * (F.has_minimum() ? 2 : 1);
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

  template <int Group>
  RUNTIME_INLINE void add_group(const uint8_t* block, const uint8_t* fields,
                                const F32 (&scales)[2][kPanelVectors], ptrdiff_t index,
                                F32 (&sums)[Rows][kPanelVectors]) const {
    // Where a group's sums would not fit halves, it is cut in two.
    constexpr int kParts = F.zero == 0 && centre_of(C) > 0 ? 2 : 1;
    constexpr Codes kPart = {C.group / kParts, C.zero, C.max, C.has_minimum};
    PackedBlock<F> weights[kPanelVectors];
    for_each_sum<1, kPanelVectors>(
        [&](ptrdiff_t, ptrdiff_t v) RUNTIME_INLINE { weights[v].open_codes(block, v * kLanes); });
    I32 dots[Rows][kPanelVectors];
    unroll<kParts>([&]<int Part>() RUNTIME_INLINE {
      I32 pairs[Rows][kPanelVectors];
      sum_in_halves<kPart, Group * kParts + Part>(
          weights, [&](ptrdiff_t r) RUNTIME_INLINE { return rows_[r][index].codes; },
          [&](ptrdiff_t r) RUNTIME_INLINE { return starts_[r][Group][index]; }, pairs);
      for_each_sum<kPanelVectors, Rows>([&](ptrdiff_t v, ptrdiff_t r) RUNTIME_INLINE {
        const I32 places = both_halves((lane_numbers() + static_cast<int>(v * kLanes)) | 0x8000);
        I32 multiplier = look_up(fields, places);
        if constexpr (F.offset != 0)
          multiplier = add_halves(multiplier, both_halves(splat(F.offset)));
        const I32 dot = multiply_halves(pairs[r][v], multiplier);
        dots[r][v] = Part == 0 ? dot : dots[r][v] + dot;
      });
    });
    for_each_sum<kPanelVectors, Rows>([&](ptrdiff_t v, ptrdiff_t r) RUNTIME_INLINE {
      const Q8Block& x = rows_[r][index];
      sums[r][v] = multiply_add(to_float(dots[r][v]) * scales[0][v], splat(x.scale), sums[r][v]);
      if constexpr (F.has_minimum()) {
        const F32 minimum =
            to_float(load_u8(fields + F.fields() * kBytePlane + v * kLanes)) * scales[1][v];
        sums[r][v] = multiply_subtract(minimum, input_sum<C, Group>(x), sums[r][v]);
      }
    });
  }

  ptrdiff_t count_;
  ptrdiff_t skipped_;
  ptrdiff_t offset_;  // of the header in a panel
  const Q8Block* rows_[Rows];
  Starts starts_[Rows];
};

}  // namespace runtime::RUNTIME_ISA
