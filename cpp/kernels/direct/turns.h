// The part of direct.h's products that is compiled for each form and number of rows.
#pragma once

#include "kernels/direct/direct.h"
#include "kernels/matmul/block_reader.h"
#include "kernels/matmul/block_sums.h"
#include "kernels/matmul/register_tile.h"

#ifdef RUNTIME_HAS_X86_KERNELS
#include "kernels/direct/superblocks.h"
#endif

namespace runtime::RUNTIME_ISA {

// Some blocks of some rows, which meet those of several panels.
template <Form F, int Rows>
struct DirectBlocks {
  const PanelLayout& layout;
  const Q8Block* const* rows;
  ptrdiff_t from;
  ptrdiff_t to;

  RUNTIME_INLINE void add(const uint8_t* panel, StreamFetcher& fetcher,
                          const DirectSums& place) const {
    F32 sums[Rows][kPanelVectors];
    place.load(sums);
    for_each_block<F>(
        layout, panel, from, to, [&](const auto& blocks, ptrdiff_t index) RUNTIME_INLINE {
          fetcher.fetch<kStreamBytes<F>>();
          add_block<packed_codes(F), ByteDot<F.max_code()>>(blocks, rows, index, sums);
          spill_if_crowded(sums);
        });
    place.store(sums);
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

template <Form F>
constexpr int kTurnBlocks = kStreamBytes<F> > 512 ? greater(F.superblock, 4) : 8;

template <Form F, int Rows>
void take_turns(const DirectPass& shared) {
  const DirectPass pass = shared;
  const PanelLayout layout = *pass.job->layout;
  const ptrdiff_t out_stride = pass.job->out_stride;
  StreamFetcher fetcher = pass.fetcher;
  const Q8Block* rows[Rows];
  for_each_sum<Rows, 1>([&](ptrdiff_t r, ptrdiff_t) RUNTIME_INLINE {
    rows[r] = reinterpret_cast<const Q8Block*>(pass.rows[r]);
  });
  // A lone run has no turn to give, so its sums stay in their registers to the end of the panel.
  const bool is_whole = pass.streams == 1 && std::is_same_v<Turn<F, Rows>, DirectBlocks<F, Rows>>;
  for (ptrdiff_t from = 0,
                 to = is_whole ? layout.blocks : kTurnBlocks<F> - layout.skipped % F.superblock;
       from < layout.blocks; from = to, to += kTurnBlocks<F>) {
    const Turn<F, Rows> turn{layout, rows, from, lesser<ptrdiff_t>(to, layout.blocks)};
#pragma GCC unroll 1
    for (ptrdiff_t stream = 0; stream < pass.streams; ++stream) {
      turn.add(pass.panel + stream * pass.run_bytes, fetcher,
               {pass.out + stream * pass.run_outputs, out_stride, from == 0});
    }
  }
}

template <Form F, bool Wanted>
consteval DirectKernels direct_kernels() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return DirectKernels{
        kStreamBytes<F>, kTurnBlocks<F>, direct_rows(F), {take_turns<F, I + 1>...}};
  }(std::make_integer_sequence<int, Wanted ? direct_rows(F) : 0>());
}

template <DirectSource Source>
consteval DirectTable direct_table() noexcept {
  return []<int... I>(std::integer_sequence<int, I...>) consteval {
    return DirectTable{direct_kernels<forms::kAll[I], source_of(forms::kAll[I]) == Source>()...};
  }(std::make_integer_sequence<int, forms::kCount>());
}

}  // namespace runtime::RUNTIME_ISA
