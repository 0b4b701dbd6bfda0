// Every block form unpacks to bytes under float scales, so that one GEMM serves them all.
#pragma once

#include "kernels/simd.h"

namespace runtime::RUNTIME_ISA {

// All that the arithmetic needs to know of a form.
struct Codes {
  int group;
  int zero;
  int max;
  bool has_minimum;

  consteval int groups() const { return kBlockColumns / group; }
};

consteval Codes packed_codes(Form form) {
  return {form.group, form.zero, form.max_code(), form.has_minimum()};
}

// Where it is free, unpacking moves the zero to 128: fewer GEMMs, and biases need no shift.
consteval Codes unpacked_codes(Form form) {
  if (!kAnyCodeIsFree) return packed_codes(form);
  return {form.group, form.has_minimum() ? 0 : 128, 255, form.has_minimum()};
}

template <Codes C>
struct UnpackedBlock {
  I32 steps[kBlockSteps];
  F32 factors[C.groups() * (C.has_minimum ? 2 : 1)];

  RUNTIME_INLINE I32 codes(int step) const { return steps[step]; }
  RUNTIME_INLINE F32 scale(int group) const { return factors[group]; }
  RUNTIME_INLINE F32 minimum(int group) const { return factors[C.groups() + group]; }
};

// -128 times the sum of one group of a block's codes.
template <Codes C, int Group>
RUNTIME_INLINE inline I32 full_bias(const Q8Block& x) {
  if constexpr (C.groups() == 1) return splat(x.bias);
  return Group == 0 ? splat(x.first_half_bias) : splat(x.bias) - splat(x.first_half_bias);
}

template <Codes C, int Group>
RUNTIME_INLINE inline I32 bias(const Q8Block& x) {
  if constexpr (C.zero == 0) return I32{};
  return full_bias<C, Group>(x) >> (7 - __builtin_ctz(C.zero | 128));
}

template <Codes C, int Group>
RUNTIME_INLINE inline F32 input_sum(const Q8Block& x) {
  if constexpr (C.groups() == 1) return splat(x.sum);
  return to_float(full_bias<C, Group>(x)) * (x.scale * (-1.0F / 128));
}

// Adds one group's integer dot products to a running sum.
template <Codes C, int Group, class Block>
RUNTIME_INLINE inline F32 add_group(I32 dot, const Block& weights, const Q8Block& x, F32 sum) {
  sum = multiply_add(to_float(dot) * weights.scale(Group), splat(x.scale), sum);
  if constexpr (C.has_minimum)
    return multiply_subtract(weights.minimum(Group), input_sum<C, Group>(x), sum);
  return sum;
}

}  // namespace runtime::RUNTIME_ISA
