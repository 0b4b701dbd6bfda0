// AVX2 with FMA and F16C. scalar.h documents the primitives.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"

#define RUNTIME_HAS_X86_KERNELS 1

namespace runtime::avx2 {

inline constexpr const char* kName = "avx2";
inline constexpr int kLanes = 8;

struct Tile {
  int vectors;
  int rows;
};
inline constexpr Tile kBlockTile = {2, 5};
inline constexpr Tile kFixedTile = {2, 4};
inline constexpr Tile kPlainTile = {2, 5};
inline constexpr Tile kAttentionTile = {2, 6};
inline constexpr int kDirectRows = 5;
inline constexpr int kRegisters = 16;

using F32 = float __attribute__((vector_size(32)));
using I32 = int32_t __attribute__((vector_size(32)));

inline __m256i raw(I32 x) { return reinterpret_cast<__m256i>(x); }
inline I32 lanes(__m256i x) { return reinterpret_cast<I32>(x); }
inline __m128i load_8(const uint8_t* source) {
  return _mm_cvtsi64_si128(load_unaligned<int64_t>(source));
}
inline __m128i load_16(const uint8_t* source) { return load_unaligned<__m128i>(source); }

inline I32 load_u8(const uint8_t* source) { return lanes(_mm256_cvtepu8_epi32(load_8(source))); }
inline I32 load_i8(const uint8_t* source) { return lanes(_mm256_cvtepi8_epi32(load_8(source))); }
inline I32 load_u16(const uint8_t* source) { return lanes(_mm256_cvtepu16_epi32(load_16(source))); }

inline __m128i narrow(I32 x) {
  return _mm_packus_epi32(_mm256_castsi256_si128(raw(x)), _mm256_extracti128_si256(raw(x), 1));
}
inline void store_i8(uint8_t* target, I32 x) {
  const __m128i halves = narrow(x & 255);
  store_unaligned(target, _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
}
// As simd.h's, in a quarter of the instructions.
inline __m256i in_order(__m256i packed) {
  return _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}
inline void store_bytes(uint8_t* target, const I32 (&x)[4]) {
  const __m256i first = _mm256_packs_epi32(raw(x[0]), raw(x[1]));
  const __m256i second = _mm256_packs_epi32(raw(x[2]), raw(x[3]));
  store_unaligned(target, in_order(_mm256_packs_epi16(first, second)));
}
inline void store_bytes(uint8_t* target, const I32 (&x)[2]) {
  const __m256i halves = _mm256_packs_epi32(raw(x[0]), raw(x[1]));
  store_unaligned(target, _mm256_castsi256_si128(in_order(_mm256_packs_epi16(halves, halves))));
}
inline void store_u16(uint8_t* target, I32 x) { store_unaligned(target, narrow(x & 0xffff)); }

inline F32 load_f16(const uint8_t* source) { return _mm256_cvtph_ps(load_16(source)); }
inline void store_f16(uint8_t* target, F32 x) {
  store_unaligned(target, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
inline F32 load_fp8(const uint8_t* source) {
  const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(load_8(source)), 7);
  return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), shifted));
}

inline F32 multiply_add(F32 a, F32 b, F32 sum) { return _mm256_fmadd_ps(a, b, sum); }
inline F32 multiply_subtract(F32 a, F32 b, F32 sum) { return _mm256_fnmadd_ps(a, b, sum); }
inline F32 square_root(F32 x) { return _mm256_sqrt_ps(x); }
inline F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
inline F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
inline I32 round_to_int(F32 x) { return lanes(_mm256_cvtps_epi32(x)); }

// For kernels/x86: in each half, two unsigned codes times two signed bytes; in each lane, two
// halves times two; in each half, a product over 2^15, rounded.
inline I32 multiply_bytes(I32 a, I32 b) { return lanes(_mm256_maddubs_epi16(raw(a), raw(b))); }
inline I32 multiply_halves(I32 a, I32 b) { return lanes(_mm256_madd_epi16(raw(a), raw(b))); }
inline I32 multiply_fractions(I32 a, I32 b) { return lanes(_mm256_mulhrs_epi16(raw(a), raw(b))); }
inline I32 add_halves(I32 a, I32 b) { return lanes(_mm256_add_epi16(raw(a), raw(b))); }

inline I32 look_up(const uint8_t* table, I32 indices) {
  return lanes(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16(table)), raw(indices)));
}
[[gnu::always_inline]] inline I32 byte_sums(const I32 (&words)[4]) {
  const auto pairs = [](__m256i a, __m256i b) {
    const __m256i ones = _mm256_set1_epi8(1);
    return _mm256_packus_epi16(_mm256_maddubs_epi16(a, ones), _mm256_maddubs_epi16(b, ones));
  };
  const __m128i by_lane = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  const __m256i sums =
      pairs(pairs(raw(words[0]), raw(words[1])), pairs(raw(words[2]), raw(words[3])));
  return lanes(_mm256_shuffle_epi8(sums, _mm256_broadcastsi128_si256(by_lane)));
}
// In assembly, to hold the indices in ymm0: QEMU 7.2 takes ymm4 there for no index at all.
inline I32 gather(const int32_t* table, I32 indices) {
  I32 entries{};
  I32 mask = ~I32{};
  asm("vpgatherdd %1, (%2, %3, 4), %0"
      : "+&x"(entries), "+&x"(mask)
      : "r"(table), "Yz"(indices), "m"(*table));
  return entries;
}

inline constexpr bool kAnyCodeIsFree = false;

// The byte multiply-add saturates at 16 bits. Small codes can be summed there for several steps;
// full-range ones are centred, and their signs moved onto the other operand.
template <int MaxCode>
struct ByteDot {
  static constexpr bool kCentres = MaxCode > 127;
  static constexpr int kRun = kCentres ? 1 : 32767 / (2 * 127 * MaxCode);

  I32 sum;
  __m256i pairs;

  void start(I32 /*bias*/) { sum = I32{}; }
  [[gnu::always_inline]] void add(I32 codes, I32 bytes, int step = 0, int steps = 1) {
    __m256i w = raw(codes);
    __m256i x = raw(bytes);
    if constexpr (kCentres) {
      w = _mm256_xor_si256(w, _mm256_set1_epi8(-128));
      x = _mm256_sign_epi8(x, w);
      w = _mm256_abs_epi8(w);
    }
    const __m256i products = _mm256_maddubs_epi16(w, x);
    pairs = step % kRun == 0 ? products : _mm256_add_epi16(pairs, products);
    if ((step + 1) % kRun == 0 || step + 1 == steps) {
      sum += lanes(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
      // The empty statements stop the compiler from regrouping the sums, which spills them.
      asm("" : "+x"(sum));
    } else {
      asm("" : "+x"(pairs));
    }
  }
  I32 finish(I32 bias) const { return kCentres ? sum : sum + bias; }
};

// For the "avxvnni" tier. In assembly, so that no other code is compiled for that extension.
#define RUNTIME_HAS_VNNI_DOT 1
struct VnniDot {
  I32 sum;

  void start(I32 bias) { sum = bias; }
  void add(I32 codes, I32 bytes, int /*step*/ = 0, int /*steps*/ = 1) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(bytes));
  }
  I32 finish(I32 /*bias*/) const { return sum; }
};

struct PairDot {
  I32 sum{};

  void add(I32 a, I32 b) {
    sum += lanes(_mm256_madd_epi16(raw(a), raw(b)));
    asm("" : "+x"(sum));
  }
  I32 finish() const { return sum; }
};

}  // namespace runtime::avx2
