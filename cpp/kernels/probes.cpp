// Loops that do nothing but read or multiply: the machine's limits for decode and for prefill.
#include "kernels/simd.h"

namespace runtime::RUNTIME_ISA {
namespace {

int32_t read_memory(const uint8_t* data, size_t bytes, int streams) {
  const size_t run = bytes / streams / kCacheLine * kCacheLine;
  I32 checksum{};
  for (size_t at = 0; at < run; at += kCacheLine) {
    for (const uint8_t* line = data + at; line < data + run * streams; line += run) {
      prefetch_stream<kCacheLine>(line);
      for (size_t part = 0; part < kCacheLine; part += sizeof(I32))
        checksum ^= load_words(line + part);
    }
  }
  return lane_sum(checksum)[0];
}

double multiply_in_registers(int rounds) {
  constexpr int kChains = 12;
  // Volatile, so that the products are not worked out once.
  const volatile I32 opaque = splat(1);
  const I32 codes[] = {opaque, opaque, opaque};
  ByteDot<127> dots[kChains];
  unroll<kChains>([&]<int I>() RUNTIME_INLINE { dots[I].start(opaque); });
  for (int round = 0; round < rounds; ++round) {
    const I32 bytes[] = {opaque, opaque, opaque, opaque};
    unroll<kChains>([&]<int I>() RUNTIME_INLINE { dots[I].add(codes[I % 3], bytes[I / 3]); });
  }
  I32 total{};
  unroll<kChains>([&]<int I>() RUNTIME_INLINE { total ^= dots[I].finish(I32{}); });
  [[maybe_unused]] const volatile int32_t result = total[0];
  return 8.0 * kLanes * kChains * rounds;
}

}  // namespace

void add_probes(Kernels& kernels) {
  kernels.read_memory = read_memory;
  kernels.multiply_in_registers = multiply_in_registers;
}

}  // namespace runtime::RUNTIME_ISA
