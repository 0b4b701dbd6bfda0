// Input rows as products of many rows convert them: in runs of 256 columns, one after another.
#pragma once

#include "kernels/simd.h"

namespace runtime::RUNTIME_ISA {

inline constexpr int kRunBlocks = 8;
// A short last tile reads past its rows. Each row's sums are its own, and those are dropped.
inline constexpr size_t kRunOverread = 1024;

// A vector for each step and row, and then whatever else the arithmetic needs.
struct RowRun {
  uint8_t* data;
  ptrdiff_t count;

  I32* at(ptrdiff_t step, ptrdiff_t row) const {
    return reinterpret_cast<I32*>(data) + step * count + row;
  }
};

// `Rows` says how long a run is, and converts one.
template <class Rows>
[[gnu::noinline]] void convert_runs(const uint8_t* const* rows, int count, int from, int blocks,
                                    uint8_t* target) {
  for (int block = 0; block < blocks; block += kRunBlocks) {
    Rows::convert(rows, from + block, lesser(kRunBlocks, blocks - block), {target, count});
    target += Rows::run_bytes(count, kRunBlocks);
  }
}

// For FormKernels::convert.
template <class Rows, int MinRows>
size_t convert_ahead(const uint8_t* const* rows, int count, int blocks, uint8_t* target,
                     size_t room) {
  const int before_last = (blocks - 1) / kRunBlocks;
  const size_t bytes = before_last * Rows::run_bytes(count, kRunBlocks) +
                       Rows::run_bytes(count, blocks - before_last * kRunBlocks) + kRunOverread;
  if (count < MinRows || bytes > room) return 0;
  convert_runs<Rows>(rows, count, 0, blocks, target);
  return bytes;
}

}  // namespace runtime::RUNTIME_ISA
