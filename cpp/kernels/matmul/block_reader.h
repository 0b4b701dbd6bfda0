// Decodes the block forms of quant/forms.h, one vector of rows at a time.
#pragma once

#include "kernels/simd.h"

namespace runtime::RUNTIME_ISA {

// `Bits` bits from bit `Offset` of each row's bytes. `planes` points at the vector's first row.
template <int Offset, int Bits>
RUNTIME_INLINE inline I32 read_field(const uint8_t* planes) {
  constexpr int kShift = Offset % 8;
  const uint8_t* plane = planes + ptrdiff_t{Offset / 8} * kBytePlane;
  I32 bits = load_u8(plane);
  if constexpr (kShift + Bits > 8) bits |= load_u8(plane + kBytePlane) << 8;
  return (kShift + Bits) % 8 == 0 ? bits >> kShift : bits >> kShift & ((1 << Bits) - 1);
}

template <Form F>
RUNTIME_INLINE inline F32 multiplier(I32 field) {
  return to_float((F.step == 2 ? field + field : field) + F.offset);
}

template <Form F>
struct Header {
  F32 scales[F.fields()];
  F32 minimums[F.has_minimum() ? F.fields() : 1];

  // A header with fields is long and rare enough for all of a form's kernels to share one copy.
  [[gnu::noinline]] void read_apart(const uint8_t* header, ptrdiff_t lane) {
    read(header, lane, false);
  }

  RUNTIME_INLINE void read(const uint8_t* header, ptrdiff_t lane, bool bf16_scales) {
    F32 scale;
    if constexpr (F.scale == ScaleType::kE8m0) {
      // 2^(e - 128), as the codes are doubled. The two smallest are subnormal.
      const I32 exponent = load_u8(header + lane);
      scale = as_float(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
    } else if (F.coding == Coding::kLinear && F.superblock <= 4 && bf16_scales) {
      scale = as_float(load_u16(header + 2 * lane) << 16);
    } else {
      scale = load_f16(header + 2 * lane) * (1.0F / F.divisor);
    }
    F32 minimum_scale = scale;
    if constexpr (F.minimum == Minimum::kOwnScale)
      minimum_scale = load_f16(header + kHalfPlane + 2 * lane);

    const uint8_t* fields = header + F.scale_bytes() * kPanelRows + lane;
    unroll<F.fields()>([&]<int G>() RUNTIME_INLINE {
      scales[G] = scale;
      if constexpr (F.multiplier_bits > 0) {
        scales[G] *= multiplier<F>(read_field<G * F.multiplier_bits, F.multiplier_bits>(fields));
      }
      if constexpr (F.has_minimum()) minimums[G] = minimum_scale;
      if constexpr (F.minimum_bits > 0) {
        constexpr int kOffset = F.fields() * F.multiplier_bits + G * F.minimum_bits;
        minimums[G] *= to_float(read_field<kOffset, F.minimum_bits>(fields));
      }
    });
  }
};

// One block of one vector of rows: its unsigned codes step by step, and each group's scale.
template <Form F>
class PackedBlock {
 public:
  RUNTIME_INLINE void open(const uint8_t* block, ptrdiff_t lane, const Header<F>& header, int index,
                           const Codebook* codebook) {
    words_ = block + 4 * lane;
    header_ = &header;
    first_field_ = F.fields() > 1 ? index * (kBlockColumns / F.group) : 0;
    codebook_ = codebook;
    if constexpr (F.coding == Coding::kGrid) read_grid(block + F.words() * kWordPlane + lane);
  }

  // Callers unroll their steps, which makes every shift and mask a constant.
  RUNTIME_INLINE I32 codes(int step) const {
    if constexpr (F.coding == Coding::kGrid) {
      return look_up(codebook_->codes, octets_[step / 2] >> (step % 2 * 4) & 0x0f0f0f0f);
    } else if constexpr (F.coding == Coding::kLookup) {
      return look_up(codebook_->codes, part<4, 0>(step));
    } else if constexpr (F.bits > F.low_bits()) {
      return part<F.low_bits(), 0>(step) | part<F.bits - F.low_bits(), F.low_bits()>(step);
    } else {
      return part<F.bits, 0>(step);
    }
  }

  RUNTIME_INLINE F32 scale(int group) const {
    const F32 scale = header_->scales[first_field_ + group];
    if constexpr (F.block_multiplier_bits > 0) {
      return scale * multiplier<F>(extras_ >> (kHighBits + F.octet_sign_bits));
    }
    return scale;
  }

  RUNTIME_INLINE F32 minimum(int group) const { return header_->minimums[first_field_ + group]; }

 private:
  static constexpr int kHighBits = F.indices * F.index_high_bits;
  static constexpr int kEntries = 256 << F.index_high_bits;

  RUNTIME_INLINE I32 word(ptrdiff_t index) const { return load_words(words_ + index * kWordPlane); }

  // The `Bits` bits of each code that lie above its `Below` lowest, in place.
  template <int Bits, int Below>
  RUNTIME_INLINE I32 part(int step) const {
    const I32 bits = word(Below + step % Bits);
    if constexpr (Bits == 8) {
      return bits;
    } else {
      constexpr int32_t kMask = (((1 << Bits) - 1) << Below) * 0x01010101;
      const int from = step / Bits * Bits;
      return (from < Below ? bits << (Below - from) : bits >> (from - Below)) & kMask;
    }
  }

  template <int Index>
  RUNTIME_INLINE I32 grid_entry() const {
    I32 index = word(Index / 4) >> (Index % 4 * 8) & 255;
    if constexpr (F.index_high_bits > 0) {
      index |= (extras_ >> (Index * F.index_high_bits) & ((1 << F.index_high_bits) - 1)) << 8;
    }
    return gather(codebook_->grid, index);
  }

  RUNTIME_INLINE void read_octets() {
#ifdef RUNTIME_MAX_HALF_ENTRIES
    if constexpr (kEntries <= RUNTIME_MAX_HALF_ENTRIES) return read_folded_octets();
#endif
    unroll<4>([&]<int Octet>() RUNTIME_INLINE {
      if constexpr (F.indices == 4) {
        octets_[Octet] = grid_entry<Octet>();
      } else {
        octets_[Octet] = grid_entry<2 * Octet>() | grid_entry<2 * Octet + 1>() << 4;
      }
    });
  }

#ifdef RUNTIME_MAX_HALF_ENTRIES
  // Entries `Index` and `Index + 2`, in each lane's low and high half.
  template <int Index>
  RUNTIME_INLINE I32 folded_entries() const {
    I32 indices = word(Index / 4) >> (Index % 4 * 8) & 0x00ff00ff;
    if constexpr (constexpr int kBits = F.index_high_bits; kBits > 0) {
      constexpr int32_t kMask = ((1 << kBits) - 1) << 8;
      const I32 high = extras_ << (8 - Index * kBits);
      indices |= (high & kMask) | (high << (16 - 2 * kBits) & kMask << 16);
    }
    return look_up_halves<kEntries>(codebook_->folded, indices);
  }

  RUNTIME_INLINE void read_folded_octets() {
    // Takes two octets' low halves, and their high halves.
    const auto unfold = [&](I32 lows, I32 highs, int first, int second) RUNTIME_INLINE {
      octets_[first] = (lows & 0xffff) | highs << 16;
      octets_[second] = shift_right(lows, 16) | (highs & ~0xffff);
    };
    unroll<2>([&]<int Pair>() RUNTIME_INLINE {
      if constexpr (F.indices == 4) {
        const I32 both = folded_entries<Pair>();
        unfold(both & 0x33333333, both >> 2 & 0x33333333, Pair, Pair + 2);
      } else {
        constexpr int32_t kLow = 0x0f0f0f0f;
        const I32 left = folded_entries<4 * Pair>();
        const I32 right = folded_entries<4 * Pair + 1>();
        unfold((left & kLow) | (right << 4 & ~kLow), (left >> 4 & kLow) | (right & ~kLow), 2 * Pair,
               2 * Pair + 1);
      }
    });
  }
#endif

  RUNTIME_INLINE void read_grid(const uint8_t* extra_planes) {
    I32 signs{};
    if constexpr (F.signs != Signs::kNone) signs = word(F.words() - 1);
    if constexpr (F.signs == Signs::kEvenParity) {
      extras_ = shift_right(signs, 28);
      signs &= 0x0fffffff;
      I32 parity = signs ^ signs << 16;
      parity ^= parity << 8;
      signs |= (parity ^ parity << 4) & ~0x0fffffff;
    } else {
      extras_ = read_field<0, 8 * F.extra_bytes()>(extra_planes);
    }
    read_octets();
    unroll<4>([&]<int Octet>() RUNTIME_INLINE {
      constexpr int32_t kSignBits = ~0x77777777;
      if constexpr (F.octet_sign_bits > 0) {
        constexpr int kBit = kHighBits + Octet % F.octet_sign_bits;
        octets_[Octet] |= extras_ << (31 - kBit) >> 31 & kSignBits;
      } else {
        octets_[Octet] |= signs << (3 - Octet) & kSignBits;
      }
    });
  }

  const uint8_t* words_;
  const Header<F>* header_;
  const Codebook* codebook_;
  int first_field_;
  I32 extras_;
  I32 octets_[4];
};

// Calls `visit(blocks, index)` for blocks `from` to `to` of a panel, with one
// PackedBlock for each vector of its rows.
template <Form F, class Visit>
RUNTIME_INLINE inline void for_each_block(const PanelLayout& layout, const uint8_t* panel, int from,
                                          int to, Visit&& visit) {
  const bool bf16_scales = layout.bf16_scales;
  const Codebook* codebook = layout.codebook;
  const ptrdiff_t superblocks_before = (layout.skipped + from) / F.superblock;
  int within = (layout.skipped + from) % F.superblock;
  const uint8_t* header = panel + superblocks_before * F.header_bytes() +
                          ptrdiff_t{greater(from - within, 0)} * F.block_bytes();
  const uint8_t* block =
      panel + (superblocks_before + 1) * F.header_bytes() + ptrdiff_t{from} * F.block_bytes();

  for (int index = from; index < to; within = 0, header = block, block += F.header_bytes()) {
    Header<F> headers[kPanelVectors];
    for_each_sum<1, kPanelVectors>([&](ptrdiff_t, ptrdiff_t v) RUNTIME_INLINE {
      F.fields() > 1 ? headers[v].read_apart(header, v * kLanes)
                     : headers[v].read(header, v * kLanes, bf16_scales);
    });
    const int end = F.superblock == 1 ? index + 1 : lesser(to, index + F.superblock - within);
#pragma GCC unroll 1
    for (; index < end; ++index, ++within, block += F.block_bytes()) {
      PackedBlock<F> blocks[kPanelVectors];
      for_each_sum<1, kPanelVectors>([&](ptrdiff_t, ptrdiff_t v) RUNTIME_INLINE {
        blocks[v].open(block, v * kLanes, headers[v], within, codebook);
      });
      visit(blocks, index);
    }
  }
}

}  // namespace runtime::RUNTIME_ISA
