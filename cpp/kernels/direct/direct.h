// A few rows by block-quantized weights, which are unpacked in registers as they stream past.
// The panels are cut into a few runs. The arithmetic stays with each for a turn of a few blocks, so
// that its sums keep their registers, while the fetches go round them block by block.
#pragma once

#include "kernels/simd.h"

namespace runtime::RUNTIME_ISA {

// Fetches runs of panels side by side, a block of each in turn, and past their ends from the same
// runs of the caller's next panels.
class StreamFetcher {
 public:
  StreamFetcher(const Matmul& job, ptrdiff_t run_bytes)
      : panels_(job.panels), upcoming_(job.upcoming), run_bytes_(run_bytes) {}

  void start(ptrdiff_t position, ptrdiff_t streams) {
    position_ = position;
    streams_ = streams;
    left_ = 0;
  }

  RUNTIME_INLINE const uint8_t* next(ptrdiff_t bytes) {
    if (left_ == 0) {
      next_ = position_ < run_bytes_ ? panels_ + position_ : upcoming_ + (position_ - run_bytes_);
      position_ += bytes;
      left_ = streams_;
    }
    const uint8_t* block = next_;
    next_ += run_bytes_;
    --left_;
    return block;
  }

 private:
  const uint8_t* panels_;
  const uint8_t* upcoming_;
  ptrdiff_t run_bytes_;
  const uint8_t* next_ = nullptr;
  ptrdiff_t position_ = 0;
  ptrdiff_t streams_ = 0;
  ptrdiff_t left_ = 0;
};

// One panel of each run.
struct DirectPass {
  const Matmul* job;
  const uint8_t* panel;  // the first run's
  ptrdiff_t run_bytes;
  ptrdiff_t streams;
  StreamFetcher fetcher;
  float* out;
  ptrdiff_t run_outputs;
};

consteval int direct_rows(Form form) {
#ifndef RUNTIME_MAX_HALF_ENTRIES
  // Gathers take so long that a slab is as fast.
  if (form.coding == Coding::kGrid) form.direct_rows = lesser(form.direct_rows, 2);
#endif
  return form.is_plain() ? 0 : lesser(form.direct_rows, kDirectRows);
}

struct DirectKernels {
  int block_bytes;  // with a share of the header
  int turn_blocks;
  void (*passes[greater(kDirectRows, 1)])(const DirectPass&);  // [rows - 1]
};

// The forms are shared out among a few sources, which compile side by side.
enum class DirectSource : uint8_t { kLinear, kLookups, kGrids };

consteval DirectSource source_of(Form form) {
  if (form.coding == Coding::kLinear) return DirectSource::kLinear;
  return form.coding == Coding::kGrid ? DirectSource::kGrids : DirectSource::kLookups;
}

struct DirectTable {
  DirectKernels forms[forms::kCount];
};
extern const DirectTable kDirectLinear;
extern const DirectTable kDirectLookups;
extern const DirectTable kDirectGrids;

void multiply_direct(const Matmul&, const DirectKernels&);

template <Form F>
void multiply_direct(const Matmul& job) {
  constexpr const DirectTable* kTables[] = {&kDirectLinear, &kDirectLookups, &kDirectGrids};
  multiply_direct(job, kTables[static_cast<int>(source_of(F))]->forms[forms::index_of(F)]);
}

}  // namespace runtime::RUNTIME_ISA
