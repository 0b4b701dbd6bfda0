// A few rows by block-quantized weights, which are unpacked in registers as they stream past.
#pragma once

#include "kernels/matmul/block_reader.h"
#include "kernels/matmul/block_sums.h"
#include "kernels/matmul/register_tile.h"

#ifdef RUNTIME_HAS_X86_KERNELS
#include "kernels/x86/direct_superblocks.h"
#endif

namespace runtime::RUNTIME_ISA {

// Fetches runs of panels side by side, `Bytes` of each in turn, and past their ends from the same
// runs of the caller's next panels.
template <int Bytes>
class StreamFetcher {
 public:
  StreamFetcher(const Matmul& job, ptrdiff_t run_bytes)
      : panels_(job.panels), upcoming_(job.upcoming), run_bytes_(run_bytes), how_(tuning.fetch) {}

  void start(ptrdiff_t position, ptrdiff_t streams) {
    position_ = position;
    streams_ = streams;
    left_ = 0;
  }

  RUNTIME_INLINE void step() {
    if (left_ == 0) {
      next_ = position_ < run_bytes_ ? panels_ + position_ : upcoming_ + (position_ - run_bytes_);
      position_ += Bytes;
      left_ = streams_;
    }
    prefetch_stream<Bytes>(next_, how_);
    next_ += run_bytes_;
    --left_;
  }

 private:
  const uint8_t* panels_;
  const uint8_t* upcoming_;
  ptrdiff_t run_bytes_;
  Fetch how_;
  const uint8_t* next_ = nullptr;
  ptrdiff_t position_ = 0;
  ptrdiff_t streams_ = 0;
  ptrdiff_t left_ = 0;
};

// Some blocks of some rows, which meet those of several panels.
template <Form F, int Rows>
struct DirectBlocks {
  const PanelLayout& layout;
  const Q8Block* const* rows;
  ptrdiff_t from;
  ptrdiff_t to;

  // Calls `fetch()` for each block.
  RUNTIME_INLINE void add(const uint8_t* panel, auto fetch,
                          F32 (&sums)[Rows][kPanelVectors]) const {
    for_each_block<F>(
        layout, panel, from, to, [&](const auto& blocks, ptrdiff_t index) RUNTIME_INLINE {
          fetch();
          add_block<packed_codes(F), ByteDot<F.max_code()>>(blocks, rows, index, sums);
          spill_if_crowded(sums);
        });
  }
};

#ifdef RUNTIME_HAS_X86_KERNELS
template <Form F, int Rows>
using Turn =
    std::conditional_t<has_whole_multipliers(F), DirectSuperblock<F, Rows>, DirectBlocks<F, Rows>>;
#else
template <Form F, int Rows>
using Turn = DirectBlocks<F, Rows>;
#endif

// The panels are cut into a few runs. The arithmetic stays with each for a turn of a few blocks, so
// that its sums keep their registers, while the fetches go round them block by block.
template <Form F, int Rows>
[[gnu::noinline]] void multiply_direct(const Matmul& job) {
  constexpr int kBytes = F.block_bytes() + F.header_bytes() / F.superblock;
  constexpr ptrdiff_t kTurn = kBytes > 512 ? greater(F.superblock, 4) : 8;
  const PanelLayout layout = *job.layout;
  const auto panel_bytes = static_cast<ptrdiff_t>(layout.panel_bytes);
  const ptrdiff_t run = ceil_div(job.panel_count, tuning.streams);
  const ptrdiff_t run_bytes = run * panel_bytes;
  const Q8Block* rows[Rows];
  for_each_sum<Rows, 1>([&](ptrdiff_t r, ptrdiff_t) RUNTIME_INLINE {
    rows[r] = reinterpret_cast<const Q8Block*>(job.rows[r]);
  });

  StreamFetcher<kBytes> fetcher(job, run_bytes);
  ptrdiff_t streams = ceil_div<ptrdiff_t>(job.panel_count, run);
  // The fetches lead by at least what a run gains on them in its turn. They must meet its end
  // exactly, or the next run's first lines would be missed.
  const ptrdiff_t gain = kTurn * kBytes - kTurn * kBytes / streams;
  const ptrdiff_t whole =
      round_up<ptrdiff_t>(greater<ptrdiff_t>(tuning.stream_distance, gain), kBytes);
  const ptrdiff_t distance = lesser(whole + panel_bytes % kBytes, run_bytes);
  // The scratch remembers what the last product fetched, in case that was not these panels.
  if (load_unaligned<uintptr_t>(job.scratch) != reinterpret_cast<uintptr_t>(job.panels)) {
    fetcher.start(0, streams);
#pragma GCC unroll 1
    for (ptrdiff_t left = distance / kBytes * streams; left > 0; --left) fetcher.step();
  }
  store_unaligned(job.scratch, reinterpret_cast<uintptr_t>(job.upcoming));
  for (ptrdiff_t first = 0; first < run; ++first) {
    if (first + (streams - 1) * run == job.panel_count) --streams;
    fetcher.start(first * panel_bytes + distance, streams);
    F32 totals[kMaxStreams][Rows][kPanelVectors];
    for (ptrdiff_t stream = 0; stream < streams; ++stream) {
      for_each_sum<Rows, kPanelVectors>([&](ptrdiff_t r, ptrdiff_t v)
                                            RUNTIME_INLINE { totals[stream][r][v] = F32{}; });
    }
    for (ptrdiff_t from = 0, to = kTurn - layout.skipped % F.superblock; from < layout.blocks;
         from = to, to += kTurn) {
      const Turn<F, Rows> turn{layout, rows, from, lesser<ptrdiff_t>(to, layout.blocks)};
#pragma GCC unroll 1
      for (ptrdiff_t stream = 0; stream < streams; ++stream) {
        F32 sums[Rows][kPanelVectors];
        for_each_sum<Rows, kPanelVectors>(
            [&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE { sums[r][v] = totals[stream][r][v]; });
        turn.add(
            job.panels + first * panel_bytes + stream * run_bytes,
            [&]() RUNTIME_INLINE { fetcher.step(); }, sums);
        for_each_sum<Rows, kPanelVectors>(
            [&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE { totals[stream][r][v] = sums[r][v]; });
      }
    }
    for (ptrdiff_t stream = 0; stream < streams; ++stream) {
      float* out = job.out + (first + stream * run) * kPanelRows;
      for_each_sum<Rows, kPanelVectors>([&](ptrdiff_t r, ptrdiff_t v) RUNTIME_INLINE {
        store_unaligned(out + r * job.out_stride + v * kLanes, totals[stream][r][v]);
      });
    }
  }
}

}  // namespace runtime::RUNTIME_ISA
