// Decodes the superblock headers of quant/forms.h, one vector of rows at a time.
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
  if constexpr (kShift + Bits > 16) bits |= load_u8(plane + ptrdiff_t{2} * kBytePlane) << 16;
  return (kShift + Bits) % 8 == 0 ? bits >> kShift : bits >> kShift & ((1 << Bits) - 1);
}

template <Form F>
RUNTIME_INLINE inline F32 multiplier(I32 field, const Codebook* codebook) {
  if constexpr (F.multiplier == Multiplier::kLookup)
    return to_float((look_up(codebook->codes, field) & 255) - F.zero);
  return to_float((F.step == 2 ? field + field : field) + F.offset);
}

// What each byte of a lookup's codes gains from the flag in a field's lowest bit. A zero of 128 is
// taken off as well: the reader puts it back, in a way that a signed dot product cancels.
template <Form F>
RUNTIME_INLINE inline I32 shifts_of(I32 field) {
  constexpr int32_t kZeros = F.zero == 128 ? ~0x7f7f7f7f : 0;
  return (-(field & 1) & (F.shift & 255) * 0x01010101) | kZeros;
}

template <Form F>
struct Header {
  F32 scales[F.fields()];
  F32 minimums[F.has_minimum() ? F.fields() : 1];
  I32 flags[F.flag_bits > 0 ? F.fields() : 1];  // spread over the bytes that they belong to

  // A header with many fields is long and rare enough for a form's kernels to share one copy.
  [[gnu::noinline]] static void read_panel(Header* __restrict vectors, const uint8_t* header,
                                           const uint8_t* scale_plane, const Codebook* codebook) {
#pragma GCC unroll 1
    for (ptrdiff_t v = 0; v < kPanelVectors; ++v)
      vectors[v].read(header, scale_plane, v * kLanes, codebook, false);
  }

  RUNTIME_INLINE void read(const uint8_t* header, const uint8_t* scale_plane, ptrdiff_t lane,
                           const Codebook* codebook, bool bf16_scales) {
    const F32 scale = read_scale(scale_plane, lane, bf16_scales);
    F32 minimum_scale = scale;
    if constexpr (F.minimum == Minimum::kOwnScale)
      minimum_scale = load_f16(header + kHalfPlane + 2 * lane);

    const uint8_t* fields = header + F.scale_bytes() * kPanelRows + lane;
    unroll<F.fields()>([&]<int G>() RUNTIME_INLINE {
      scales[G] = scale;
      if constexpr (F.multiplier == Multiplier::kE4m3) {
        scales[G] *= load_fp8(fields + ptrdiff_t{G} * kBytePlane) * 128;
      } else if constexpr (F.field_bits() > 0) {
        const I32 field = read_field<G * F.field_bits(), F.field_bits()>(fields);
        if constexpr (F.multiplier_bits > 0)
          scales[G] *= multiplier<F>(field >> F.flag_bits, codebook);
        if constexpr (F.flag_bits == 1) flags[G] = shifts_of<F>(field);
        // Bit i goes to the top of byte i.
        if constexpr (F.flag_bits == 4) flags[G] = field * 0x10204080 & ~0x7f7f7f7f;
      }
      if constexpr (F.has_minimum()) minimums[G] = minimum_scale;
      if constexpr (F.minimum_bits > 0) {
        constexpr int kOffset = F.fields() * F.field_bits() + G * F.minimum_bits;
        minimums[G] *= to_float(read_field<kOffset, F.minimum_bits>(fields));
      }
    });
  }

 private:
  RUNTIME_INLINE static F32 read_scale(const uint8_t* plane, ptrdiff_t lane, bool bf16_scales) {
    if constexpr (F.scale == ScaleType::kE8m0) {
      // 2^(e - 128), as the codes are doubled. The two smallest are subnormal.
      const I32 exponent = load_u8(plane + lane);
      return as_float(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
    } else if constexpr (F.scale != ScaleType::kHalf) {
      return load_floats(plane + 4 * lane);
    } else if (F.coding == Coding::kLinear && F.superblock <= 4 && bf16_scales) {
      return as_float(load_u16(plane + 2 * lane) << 16);
    } else {
      return load_f16(plane + 2 * lane) * (1.0F / F.divisor);
    }
  }
};

}  // namespace runtime::RUNTIME_ISA
