// Vector helpers over one instruction set's primitives. The kernel sources are compiled once for
// each set, in a namespace named RUNTIME_ISA, and use no library code that emits functions: the
// linker would keep one copy of those for all sets.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include RUNTIME_ISA_HEADER
#include "base/arithmetic.h"
#include "kernels/kernels.h"
#include "kernels/tuning.h"

// Where a sanitizer checks every copy of every unrolled step, they take minutes to compile.
#ifdef RUNTIME_FEW_COPIES
#define RUNTIME_INLINE
#else
#define RUNTIME_INLINE __attribute__((always_inline))
#endif

namespace runtime::RUNTIME_ISA {

// Each kernel source fills its part of the table.
void add_block_matmuls(Kernels&);
void add_rounding_matmuls(Kernels&);  // in kernels/x86
void add_plain_matmuls(Kernels&);
void add_packers(Kernels&);
void add_stored_products(Kernels&);
void add_attention(Kernels&);
void add_cache_kernels(Kernels&);
void add_sparse_kernels(Kernels&);
void add_vector_kernels(Kernels&);
void add_recurrence(Kernels&);
void add_probes(Kernels&);

using U32 = uint32_t __attribute__((vector_size(sizeof(I32))));

inline constexpr int kPanelVectors = kPanelRows / kLanes;
inline constexpr int kBlockVectors = kBlockColumns / kLanes;
inline constexpr int kBlockSteps = kBlockColumns / 4;
inline constexpr int kCacheLine = 64;

// Calls `body.operator()<I>()` for each I below N.
template <int N, class Body>
RUNTIME_INLINE inline void unroll(Body&& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) RUNTIME_INLINE {
    (body.template operator()<I>(), ...);
  }(std::make_integer_sequence<int, N>());
}

// Calls `body(row, vector)` for a whole register tile. Cheaper to compile than `unroll`.
template <int Rows, int Vectors, class Body>
RUNTIME_INLINE inline void for_each_sum(Body&& body) {
#pragma GCC unroll 16
  for (ptrdiff_t row = 0; row < Rows; ++row) {
#pragma GCC unroll 8
    for (ptrdiff_t vector = 0; vector < Vectors; ++vector) body(row, vector);
  }
}

// Cuts `total` rows into even tiles of at most `MaxRows`, calling `body.operator()<Rows>(first)`.
template <int MaxRows, class Body>
RUNTIME_INLINE inline void for_each_tile(int total, Body&& body) {
  for (int first = 0, tiles = ceil_div(total, MaxRows); tiles > 0; --tiles) {
    const int rows = tiles > MaxRows ? MaxRows : ceil_div(total - first, tiles);
    unroll<MaxRows>([&]<int I>() RUNTIME_INLINE {
      if (rows == I + 1) body.template operator()<I + 1>(first);
    });
    first += rows;
  }
}

inline F32 load_floats(const void* source) { return load_unaligned<F32>(source); }
inline I32 load_words(const void* source) { return load_unaligned<I32>(source); }
inline F32 splat(float x) { return x - F32{}; }
inline I32 splat(int32_t x) { return x - I32{}; }
inline F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }
inline F32 as_float(I32 x) { return reinterpret_cast<F32>(x); }
inline I32 as_int(F32 x) { return reinterpret_cast<I32>(x); }

inline F32 magnitude(F32 x) { return as_float(as_int(x) & INT32_MAX); }
inline I32 both_halves(I32 x) { return (x & 0xffff) | x << 16; }

inline I32 shift_right(I32 x, int bits) {
  return reinterpret_cast<I32>(reinterpret_cast<U32>(x) >> bits);
}

// Rounded to nearest, in each lane's low half.
inline I32 to_bf16(F32 x) {
  const auto bits = reinterpret_cast<U32>(x);
  return reinterpret_cast<I32>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

inline I32 lane_numbers() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return I32{I...};
  }(std::make_integer_sequence<int, kLanes>());
}

// Lane i takes lane i ^ Distance.
template <int Distance, class Vector>
inline Vector swap_lanes(Vector x) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return __builtin_shufflevector(x, x, (I ^ Distance)...);
  }(std::make_integer_sequence<int, kLanes>());
}

// Leaves the result in every lane.
template <int Distance = kLanes / 2, class Vector, class Combine>
RUNTIME_INLINE inline Vector across_lanes(Vector x, Combine combine) {
  x = combine(x, swap_lanes<Distance>(x));
  if constexpr (Distance > 1) return across_lanes<Distance / 2>(x, combine);
  return x;
}

template <class Vector>
inline Vector lane_sum(Vector x) {
  return across_lanes(x, [](Vector a, Vector b) { return a + b; });
}

inline F32 lane_max(F32 x) {
  return across_lanes(x, [](F32 a, F32 b) { return max(a, b); });
}

// Trades the odd blocks of `Size` lanes in `first` for the even ones in `second`.
template <int Size>
RUNTIME_INLINE inline void exchange_blocks(F32& first, F32& second) {
  const F32 a = first;
  const F32 b = second;
  [&]<int... I>(std::integer_sequence<int, I...>) RUNTIME_INLINE {
    first = __builtin_shufflevector(a, b, ((I & Size) != 0 ? kLanes + I - Size : I)...);
    second = __builtin_shufflevector(a, b, ((I & Size) != 0 ? kLanes + I : I + Size)...);
  }(std::make_integer_sequence<int, kLanes>());
}

template <int Size = kLanes / 2>
RUNTIME_INLINE inline void transpose(F32 (&rows)[kLanes]) {
  unroll<kLanes>([&]<int Row>() RUNTIME_INLINE {
    if constexpr ((Row & Size) == 0) exchange_blocks<Size>(rows[Row], rows[Row + Size]);
  });
  if constexpr (Size > 1) transpose<Size / 2>(rows);
}

// 2^x to a relative 2e-7, exactly 1 at 0, and 0 below 2^-100 so that no product is subnormal.
inline F32 power_of_two(F32 x) {
  const F32 clamped = min(max(splat(-101.0F), x), splat(126.0F));
  const I32 whole = round_to_int(clamped);
  const F32 fraction = clamped - to_float(whole);
  F32 series = splat(1.5403530e-4F);
  series = multiply_add(series, fraction, splat(1.3333558e-3F));
  series = multiply_add(series, fraction, splat(9.6181291e-3F));
  series = multiply_add(series, fraction, splat(5.5504109e-2F));
  series = multiply_add(series, fraction, splat(2.4022651e-1F));
  series = multiply_add(series, fraction, splat(6.9314718e-1F));
  series = multiply_add(series, fraction, splat(1.0F));
  return x < -100.0F ? F32{} : series * as_float((whole + 127) << 23);
}

inline F32 times_sigmoid(F32 x, F32 gate) {
  constexpr float kLog2E = 1.44269504F;
  return x / (1.0F + power_of_two(gate * -kLog2E));
}

// Compared as integers, so that a NaN is the largest and reaches the result through the scale.
RUNTIME_INLINE inline float largest_magnitude(const float* x, int count) {
  const auto larger = [](I32 a, I32 b) { return a > b ? a : b; };
  I32 largest{};
#pragma GCC unroll 4
  for (int i = 0; i < count; i += kLanes) largest = larger(largest, load_words(x + i) & 0x7fffffff);
  return as_float(across_lanes(largest, larger))[0];
}

// Of values that are signed bytes.
template <int Count>
RUNTIME_INLINE inline void store_bytes(uint8_t* target, const I32 (&x)[Count]) {
#pragma GCC unroll 8
  for (ptrdiff_t v = 0; v < Count; ++v) store_i8(target + v * kLanes, x[v]);
}

// Scales 32 floats to signed bytes, which it also leaves in `codes`. Returns the scale.
RUNTIME_INLINE inline float quantize_block(const float* x, uint8_t* target,
                                           I32 (&codes)[kBlockVectors]) {
  const float limit = largest_magnitude(x, kBlockColumns);
  const F32 inverse = splat(limit > 1e-30F ? 127 / limit : 0);

#pragma GCC unroll 8
  for (ptrdiff_t v = 0; v < kBlockVectors; ++v)
    codes[v] = round_to_int(load_floats(x + v * kLanes) * inverse);
  store_bytes(target, codes);
  return limit * (1.0F / 127);
}

// Into the second-level cache, for use after the work in hand.
template <int Lines = 1>
RUNTIME_INLINE inline void prefetch_line(Prefetch& prefetch) {
  if (prefetch.next >= prefetch.end) return;
#pragma GCC unroll 4
  for (int line = 0; line < Lines; ++line, prefetch.next += kCacheLine)
    __builtin_prefetch(prefetch.next, 0, 2);
}

// For a kernel that is bound by memory and will read `Bytes` at `ahead`.
template <int Bytes>
RUNTIME_INLINE inline void prefetch_stream(const uint8_t* ahead, Fetch how = tuning.fetch) {
  const auto fetch = [&]<int Locality>() RUNTIME_INLINE {
#pragma GCC unroll 16
    for (ptrdiff_t at = 0; at < Bytes; at += kCacheLine)
      __builtin_prefetch(ahead + at, 0, Locality);
  };
  if (how == Fetch::kIntoL1) return fetch.template operator()<3>();
  if (how == Fetch::kIntoL2) return fetch.template operator()<1>();
  __builtin_prefetch(ahead, 0, 1);
}

}  // namespace runtime::RUNTIME_ISA
