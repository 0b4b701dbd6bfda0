// A few rows by block-quantized weights, which are unpacked in registers as they stream past.
// The panels are cut into a few runs. The arithmetic stays with each for a turn of a few blocks, so
// that its sums keep their registers, while the fetches go round them block by block.
#pragma once

#include "kernels/simd.h"

namespace runtime::RUNTIME_ISA {

// A block with its share of the header.
template <Form F>
constexpr int kStreamBytes = F.block_bytes() + F.header_bytes() / F.superblock;

// Fetches runs of panels side by side, a block of each in turn, and past their ends from the same
// runs of the caller's next panels.
class StreamFetcher {
 public:
  StreamFetcher(const Matmul& job, ptrdiff_t run_bytes)
      : panels_(job.panels), upcoming_(job.upcoming), run_bytes_(run_bytes), how_(tuning.fetch) {}

  void start(ptrdiff_t position, ptrdiff_t streams) {
    position_ = position;
    streams_ = streams;
    left_ = 0;
  }

  template <int Bytes>
  RUNTIME_INLINE void fetch() {
    prefetch_stream<Bytes>(next(Bytes), how_);
  }

  // Gives a function to call at each step of `block`: a burst of fetches holds up the arithmetic.
  template <int Bytes>
  RUNTIME_INLINE auto fetch_by_steps(const uint8_t* block) {
    static_assert(Bytes <= kBlockSteps * kCacheLine);
    const uint8_t* ahead = next(Bytes);
    if (how_ != Fetch::kIntoL1) {
      prefetch_stream<Bytes>(ahead, how_);
      ahead = block;
    }
    return [ahead](int step) RUNTIME_INLINE {
      constexpr int kLines = ceil_div(Bytes, kCacheLine);
      const ptrdiff_t line = ceil_div(step * kLines, kBlockSteps);
      if (line < ceil_div((step + 1) * kLines, kBlockSteps))
        __builtin_prefetch(ahead + line * kCacheLine);
    };
  }

 private:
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

  const uint8_t* panels_;
  const uint8_t* upcoming_;
  ptrdiff_t run_bytes_;
  Fetch how_;
  const uint8_t* next_ = nullptr;
  ptrdiff_t position_ = 0;
  ptrdiff_t streams_ = 0;
  ptrdiff_t left_ = 0;
};

// Where a panel's sums lie between its turns.
struct DirectSums {
  float* out;
  ptrdiff_t stride;
  bool is_first;

  template <int Rows>
  RUNTIME_INLINE void load(F32 (&sums)[Rows][kPanelVectors]) const {
    for_each_sum<Rows, kPanelVectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
      sums[r][v] = is_first ? F32{} : load_floats(out + r * stride + v * kLanes);
    });
  }

  template <int Rows>
  RUNTIME_INLINE void store(const F32 (&sums)[Rows][kPanelVectors]) const {
    const DirectSums own = *this;  // which the stores might alias
    for_each_sum<Rows, kPanelVectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
      store_unaligned(own.out + r * own.stride + v * kLanes, sums[r][v]);
    });
  }
};

// One panel of each run.
struct DirectPass {
  const Matmul* job;
  const uint8_t* const* rows;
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

// With few registers the rows go in two parts, for as long as unpacking twice is faster than a
// slab.
consteval int max_direct_rows(Form form) {
  const bool is_cheap =
      form.coding == Coding::kLinear && form.bits != 5 && form.direct_rows >= kDirectRows;
  return direct_rows(form) * (is_cheap && kRegisters <= 16 ? 2 : 1);
}

struct DirectKernels {
  int stream_bytes;
  int turn_blocks;
  int pass_rows;                                               // at most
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
