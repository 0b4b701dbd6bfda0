// Arithmetic on the four codes of each lane, for the codings of quant/forms.h that need more than
// masks and one lookup.
#pragma once

#include "kernels/simd.h"

namespace runtime::RUNTIME_ISA {

using I8 = int8_t __attribute__((vector_size(sizeof(I32))));
using U8 = uint8_t __attribute__((vector_size(sizeof(I32))));
using U16 = uint16_t __attribute__((vector_size(sizeof(I32))));

RUNTIME_INLINE inline I32 add_bytes(I32 a, I32 b) {
  return reinterpret_cast<I32>(reinterpret_cast<U8>(a) + reinterpret_cast<U8>(b));
}

// Signed bytes as codes with a zero of 128. In x86's own type for an xor, so that the compiler
// cancels it against that of a signed dot product.
RUNTIME_INLINE inline I32 centred(I32 bytes) {
  using U64 = unsigned long long __attribute__((vector_size(sizeof(I32))));
  return reinterpret_cast<I32>(reinterpret_cast<U64>(bytes) ^ 0x8080808080808080);
}

RUNTIME_INLINE inline I32 by_top_bit(I32 choice, I32 if_set, I32 if_clear) {
  return reinterpret_cast<I32>(reinterpret_cast<I8>(choice) < 0 ? reinterpret_cast<I8>(if_set)
                                                                : reinterpret_cast<I8>(if_clear));
}

// Each index is a nibble of `low` under the top bit of that byte of `top`.
RUNTIME_INLINE inline I32 look_up_32(const uint8_t* table, I32 low, I32 top) {
  return by_top_bit(top, look_up(table + 16, low), look_up(table, low));
}

// Of each lane's bytes, a0 b0 a1 b1 for the first half and a2 b2 a3 b3 for the second. The two
// stages are each one instruction in every set.
RUNTIME_INLINE inline I32 interleave(I32 a, I32 b, int half) {
  constexpr int kBytes = sizeof(I32);
  const auto zip = [&]<int From, int... I>(std::integer_sequence<int, I...>) RUNTIME_INLINE {
    return reinterpret_cast<F32>(
        __builtin_shufflevector(reinterpret_cast<U8>(a), reinterpret_cast<U8>(b),
                                (I / 16 * 16 + From + I % 16 / 2 + I % 2 * kBytes)...));
  };
  const F32 low = zip.operator()<0>(std::make_integer_sequence<int, kBytes>());
  const F32 high = zip.operator()<8>(std::make_integer_sequence<int, kBytes>());
  const auto pick = [&]<int Half, int... I>(std::integer_sequence<int, I...>) RUNTIME_INLINE {
    return as_int(
        __builtin_shufflevector(low, high, (I / 4 * 4 + I % 2 * 2 + Half + I / 2 % 2 * kLanes)...));
  };
  return half == 0 ? pick.operator()<0>(std::make_integer_sequence<int, kLanes>())
                   : pick.operator()<1>(std::make_integer_sequence<int, kLanes>());
}

// The signed weights of a seed's columns `first` to `first + 3`.
RUNTIME_INLINE inline I32 trellis_codes(I32 seed, int first) {
  constexpr uint32_t kSquare = kTrellisFactor * kTrellisFactor;
  uint32_t factor = first == 0 ? 1 : kSquare * kSquare;
  I32 products[4];
  unroll<4>([&]<int I>() RUNTIME_INLINE {
    factor *= kTrellisFactor;
    products[I] = reinterpret_cast<I32>(reinterpret_cast<U32>(seed) * factor) & 0x3f3f3f3f;
  });
  return reinterpret_cast<I32>(reinterpret_cast<U8>(byte_sums(products)) - 126);
}

// The sizes of signed bytes, with the signs of `signs`.
RUNTIME_INLINE inline I32 with_signs(I32 bytes, I32 signs) {
  return by_top_bit(bytes ^ signs, reinterpret_cast<I32>(-reinterpret_cast<U8>(bytes)), bytes);
}

// Digit `place` after the point, in base 3, of each byte taken as a fraction of 256.
RUNTIME_INLINE inline I32 ternary_digits(I32 fractions, int place) {
#pragma GCC unroll 4
  for (int i = 0; i < place; ++i) fractions = add_bytes(fractions, add_bytes(fractions, fractions));
  const auto bytes = reinterpret_cast<I8>(centred(fractions));
  return reinterpret_cast<I32>(-(bytes > 85 - 128) - (bytes > 170 - 128));
}

}  // namespace runtime::RUNTIME_ISA
