#pragma once

namespace runtime {

// Static, so that a copy compiled for one instruction set is never linked into another's code.

template <class T>
static constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
static constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
static constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
static constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
static inline T load_unaligned(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof(T));
  return value;
}

template <class T>
static inline void store_unaligned(void* target, T value) {
  __builtin_memcpy(target, &value, sizeof(T));
}

}  // namespace runtime
