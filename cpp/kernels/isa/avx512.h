// AVX-512 with VNNI, and BF16 where the CPU has it. scalar.h documents the primitives.
#pragma once

#include "kernels/isa/avx512_vectors.h"

#define RUNTIME_HAS_BF16_DOT 1

namespace runtime::avx512 {

inline constexpr const char* kName = "avx512";
constexpr size_t stream_distance() { return 8192; }
// Zen 4, the one core of family 19h with AVX-512, streams far faster that way.
inline bool streams_into_l2() { return __builtin_cpu_is("amdfam19h"); }

// In assembly, so that no other code is compiled for an extension that the CPU may lack.
inline F32 bf16_dot(I32 a, I32 b, F32 sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

inline constexpr bool kAnyCodeIsFree = true;

template <int MaxCode>
struct ByteDot {
  I32 sum;

  void start(I32 bias) { sum = bias; }
  // In assembly: with the intrinsic, GCC 12 copies every sum between registers.
  void add(I32 codes, I32 bytes, int /*step*/ = 0, int /*steps*/ = 1) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(bytes));
  }
  // For a tile one vector wide: its bytes are used once, so need no register.
  void add_from_memory(I32 codes, const int8_t* bytes) {
    asm("vpdpbusd %2%{1to16%}, %1, %0"
        : "+v"(sum)
        : "v"(codes), "m"(*reinterpret_cast<const int8_t (*)[4]>(bytes)));
  }
  I32 finish(I32 /*bias*/) const { return sum; }
};

struct PairDot {
  I32 sum{};

  void add(I32 a, I32 b) { asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); }
  I32 finish() const { return sum; }
};

}  // namespace runtime::avx512
