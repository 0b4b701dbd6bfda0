// Decodes the block forms of quant/forms.h, one vector of rows at a time.
#pragma once

#include "kernels/matmul/byte_codes.h"
#include "kernels/matmul/header_reader.h"

namespace runtime::RUNTIME_ISA {

// One block of one vector of rows: its unsigned codes step by step, and each group's scale.
template <Form F>
class PackedBlock {
 public:
  RUNTIME_INLINE void open(const uint8_t* block, ptrdiff_t lane, const Header<F>& header,
                           ptrdiff_t index, const Codebook* codebook) {
    open_codes(block, lane);
    header_ = &header;
    first_field_ = F.fields() > 1 ? index * (kBlockColumns / F.group) : 0;
    codebook_ = codebook;
    const uint8_t* extra_planes = block + F.words() * kWordPlane + lane;
    if constexpr (F.extra_bytes() > 0) extras_ = read_field<0, 8 * F.extra_bytes()>(extra_planes);
    if constexpr (F.spare_bits) extras_ = spare_bits();
    if constexpr (F.coding == Coding::kGrid) read_grid();
    if constexpr (F.coding == Coding::kPairs || F.coding == Coding::kTrits)
      extras_ |= extras_ << 12;
  }

  // Enough for the codes of a linear form.
  RUNTIME_INLINE void open_codes(const uint8_t* block, ptrdiff_t lane) {
    words_ = block + 4 * lane;
  }

  // Callers unroll their steps, which makes every shift and mask a constant.
  RUNTIME_INLINE I32 codes(int step) const {
    if constexpr (F.coding == Coding::kGrid) {
      return look_up(codebook_->codes, octets_[step / 2] >> (step % 2 * 4) & 0x0f0f0f0f);
    } else if constexpr (F.coding == Coding::kLookup) {
      return looked_up(step);
    } else if constexpr (F.coding == Coding::kPairs) {
      const I32 low = word(step / 4) >> (step / 2 % 2 * 4) & 0x0f0f0f0f;
      const I32 top = extras_ << (7 - step / 2);
      return interleave(look_up_32(codebook_->codes, low, top),
                        look_up_32(codebook_->codes + 32, low, top), step % 2);
    } else if constexpr (F.coding == Coding::kTrellis) {
      const I32 codes =
          trellis_codes(seed(step * F.indices / 8), F.indices == 4 ? step % 2 * 4 : 0);
      return centred(F.signs == Signs::kNone ? codes : with_signs(codes, word(2) << (7 - step)));
    } else if constexpr (F.coding == Coding::kTrits) {
      if (step < 5) return ternary_digits(word(0), step);
      return ternary_digits((extras_ & 0x0f0f0f0f) << 3 | header_->flags[first_field_], step - 5);
    } else if constexpr (F.bits > F.low_bits()) {
      return part<F.low_bits(), 0>(step) | part<F.bits - F.low_bits(), F.low_bits()>(step);
    } else {
      return part<F.bits, 0>(step);
    }
  }

  RUNTIME_INLINE F32 scale(int group) const {
    const F32 scale = header_->scales[first_field_ + group];
    if constexpr (F.spare_bits) return scale * multiplier<F>(extras_ >> 1, codebook_);
    if constexpr (F.block_multiplier_bits > 0) {
      return scale * multiplier<F>(extras_ >> (kHighBits + F.octet_sign_bits), codebook_);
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

  // Word i gives bit i from its low half, and bit 4 + i from its high half.
  RUNTIME_INLINE I32 spare_bits() const {
    I32 bits{};
    unroll<4>([&]<int I>() RUNTIME_INLINE { bits |= (word(I) & 0x10001) << I; });
    return (bits | bits >> 12) & 255;
  }

  RUNTIME_INLINE I32 looked_up(int step) const {
    const uint8_t* table = codebook_->codes;
    I32 codes;
    if constexpr (F.spare_bits) {
      const I32 stored = word(step % 4) & ~0x10001;
      codes = look_up(table, (stored ^ shift_right(stored, 1)) >> (step / 4 * 4) & 0x0f0f0f0f);
    } else if constexpr (F.bits == 6) {
      const I32 low = part<4, 0>(step);
      const I32 top = word(4 + step % 2) << (6 - step / 2 * 2);
      codes = by_top_bit(top, look_up_32(table + 32, low, top + top),
                         look_up_32(table, low, top + top));
    } else if constexpr (F.bits == 5) {
      codes = look_up_32(table, part<4, 0>(step), word(4) << (7 - step));
    } else {
      codes = look_up(
          table, F.bits == 3 ? part<2, 0>(step) | part<1, 2>(step) : part<F.low_bits(), 0>(step));
    }
    if constexpr (F.shift == 0) return codes;
    const I32 shifts =
        F.spare_bits ? shifts_of<F>(extras_) : header_->flags[first_field_ + 4 * step / F.group];
    return F.zero == 128 ? centred(add_bytes(codes, shifts)) : add_bytes(codes, shifts);
  }

  // A low byte under its extra bits.
  RUNTIME_INLINE I32 wide_index(int number) const {
    const I32 low = word(number / 4) >> (number % 4 * 8) & 255;
    if constexpr (F.index_high_bits == 0) return low;
    return low | (extras_ >> (number * F.index_high_bits) & ((1 << F.index_high_bits) - 1)) << 8;
  }

  RUNTIME_INLINE I32 seed(int number) const {
    if constexpr (F.index_high_bits > 0) return wide_index(number) + kTrellisStart;
    const I32 half =
        number % 2 == 0 ? word(number / 2) & 0xffff : shift_right(word(number / 2), 16);
    if constexpr (F.spare_bits) return (half >> 1) + ((extras_ & 1) * F.shift + kTrellisStart);
    return half + kTrellisStart;
  }

  template <int Index>
  RUNTIME_INLINE I32 grid_entry() const {
    return gather(codebook_->grid, wide_index(Index));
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

  RUNTIME_INLINE void read_grid() {
    I32 signs{};
    if constexpr (F.signs != Signs::kNone) signs = word(F.words() - 1);
    if constexpr (F.signs == Signs::kEvenParity) {
      extras_ = shift_right(signs, 28);
      signs &= 0x0fffffff;
      I32 parity = signs ^ signs << 16;
      parity ^= parity << 8;
      signs |= (parity ^ parity << 4) & ~0x0fffffff;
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
  ptrdiff_t first_field_;
  I32 extras_;
  I32 octets_[4];
};

// Calls `visit(blocks, index)` for blocks `from` to `to` of a panel, with one PackedBlock for each
// vector of its rows.
template <Form F, class Visit>
RUNTIME_INLINE inline void for_each_block(const PanelLayout& layout, const uint8_t* panel,
                                          ptrdiff_t from, ptrdiff_t to, Visit&& visit) {
  const bool bf16_scales = layout.bf16_scales;
  const Codebook* codebook = layout.codebook;
  const uint8_t* row_scales = panel;
  panel += F.row_scale_bytes();
  const size_t position = layout.skipped + from;
  const size_t superblocks_before = position / F.superblock;
  ptrdiff_t within = position % F.superblock;
  const uint8_t* header = panel + superblocks_before * F.header_bytes() +
                          greater<ptrdiff_t>(from - within, 0) * F.block_bytes();
  const uint8_t* block =
      panel + (superblocks_before + 1) * F.header_bytes() + from * F.block_bytes();

  for (ptrdiff_t index = from; index < to; within = 0, header = block, block += F.header_bytes()) {
    Header<F> headers[kPanelVectors];
    const uint8_t* scales = F.scale == ScaleType::kRow ? row_scales : header;
    if constexpr (F.fields() > 4) {
      Header<F>::read_panel(headers, header, scales, codebook);
    } else {
      for_each_sum<1, kPanelVectors>([&](ptrdiff_t, ptrdiff_t v) RUNTIME_INLINE {
        headers[v].read(header, scales, v * kLanes, codebook, bf16_scales);
      });
    }
    const ptrdiff_t end = F.superblock == 1 ? index + 1 : lesser(to, index + F.superblock - within);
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
