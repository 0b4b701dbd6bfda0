#include "kernels/direct/direct.h"

namespace runtime::RUNTIME_ISA {

void multiply_direct(const Matmul& job, const DirectKernels& kernels) {
  const ptrdiff_t bytes = kernels.stream_bytes;
  const auto panel_bytes = static_cast<ptrdiff_t>(job.layout->panel_bytes);
  const ptrdiff_t run = ceil_div(job.panel_count, tuning.streams);
  const ptrdiff_t run_bytes = run * panel_bytes;
  DirectPass pass{.job = &job,
                  .rows = job.rows,
                  .panel = job.panels,
                  .run_bytes = run_bytes,
                  .streams = ceil_div<ptrdiff_t>(job.panel_count, run),
                  .fetcher = {job, run_bytes},
                  .out = job.out,
                  .run_outputs = run * kPanelRows};
  // The fetches lead by at least what a run gains on them in its turn. They must meet its end
  // exactly, or the next run's first lines would be missed.
  const ptrdiff_t turn_bytes = kernels.turn_blocks * bytes;
  const ptrdiff_t gain = turn_bytes - turn_bytes / pass.streams;
  // Five rows stream fastest with half as much again.
  const ptrdiff_t wanted = ptrdiff_t{tuning.stream_distance} * (7 + job.row_count) / 8;
  const ptrdiff_t whole = round_up(greater(wanted, gain), bytes);
  const ptrdiff_t distance = lesser(whole + panel_bytes % bytes, run_bytes);
  // The scratch remembers what the last product fetched, in case that was not these runs.
  const auto mark = [&](const uint8_t* panels) {
    return reinterpret_cast<uintptr_t>(panels) + run_bytes;
  };
  if (load_unaligned<uintptr_t>(job.scratch) != mark(job.panels)) {
    const ptrdiff_t spacing = tuning.fetch == Fetch::kFirstLine ? bytes : kCacheLine;
    for (ptrdiff_t at = 0; at < distance; at += spacing) {
      for (ptrdiff_t stream = 0; stream < pass.streams; ++stream)
        prefetch_stream<kCacheLine>(job.panels + stream * run_bytes + at);
    }
  }
  store_unaligned(job.scratch, mark(job.upcoming));
  const int all_parts = ceil_div(job.row_count, kernels.pass_rows);
  for (ptrdiff_t first = 0; first < run; ++first) {
    if (first + (pass.streams - 1) * run == job.panel_count) --pass.streams;
    pass.fetcher.start(first * panel_bytes + distance, pass.streams);
    for (int row = 0, parts = all_parts; parts > 0; --parts) {
      const int count = parts == 1 ? job.row_count - row : ceil_div(job.row_count - row, parts);
      pass.rows = job.rows + row;
      pass.out = job.out + row * job.out_stride + first * kPanelRows;
      kernels.passes[count - 1](pass);
      row += count;
    }
    pass.panel += panel_bytes;
  }
}

}  // namespace runtime::RUNTIME_ISA
