// Races oneDNN against our kernel on one task of a prefill.
#include <algorithm>
#include <cstring>
#include <ctime>
#include <limits>
#include <vector>

#include "onednn/matmul.h"
#include "threads/arena.h"

namespace runtime {
namespace {

// The thread's own time, which a busy machine disturbs least.
template <class Work>
double seconds_for(const Work& work) {
  timespec start{};
  timespec end{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
  work();
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end);
  return static_cast<double>(end.tv_sec - start.tv_sec) + 1e-9 * (end.tv_nsec - start.tv_nsec);
}

// Bits that are ordinary numbers as F32 and as BF16, and as bytes can overflow a 16-bit sum.
void fill_with_noise(uint8_t* data, size_t bytes, uint64_t& state) {
  for (size_t at = 0; at < bytes; at += sizeof state) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    const uint64_t word = ((state ^ state >> 32) & 0x81ff81ff81ff81ff) | 0x3e003e003e003e00;
    std::memcpy(data + at, &word, sizeof word);
  }
}

}  // namespace

double OneDnnMatmul::speedup() const {
  constexpr int kRows = 2 * kMinRows;
  constexpr int kPanels = 8;
  constexpr int kOutputs = kPanels * kPanelRows;
  constexpr int kRounds = 3;
  Arena arena;
  uint64_t state = 1;
  const size_t panel_bytes = Matrix::bytes_for(*format_, {1, kPanelRows, columns_, 0});
  const PanelLayout layout{panel_bytes, columns_ / kBlockColumns, 0, false, nullptr};
  uint8_t* panels = arena.allocate(kPanels * panel_bytes);
  fill_with_noise(panels, kPanels * panel_bytes, state);

  std::vector<float> values(columns_);
  const size_t float_bytes = values.size() * sizeof(float);
  std::vector<const uint8_t*> rows(kRows);
  for (const uint8_t*& row : rows) {
    uint8_t* encoded = arena.allocate(float_bytes + 64);  // not all in one cache set
    fill_with_noise(reinterpret_cast<uint8_t*>(values.data()), float_bytes, state);
    kernels_->encode[static_cast<int>(kernel_->input)](values.data(), columns_, encoded);
    row = encoded;
  }

  uint8_t* scratch = arena.allocate(kMatmulScratchBytes);
  const auto job_into = [&](std::vector<float>& out) {
    return Matmul{&layout,    panels,   kPanels, rows.data(), kRows,
                  out.data(), kOutputs, scratch, panels};
  };
  std::vector<float> ours(size_t{kRows} * kOutputs);
  std::vector<float> theirs(ours.size());
  double our_time = std::numeric_limits<double>::infinity();
  double their_time = our_time;
  for (int round = 0; round < kRounds; ++round) {
    bool ran = false;
    their_time = std::min(their_time, seconds_for([&] { ran = multiply(job_into(theirs)); }));
    our_time = std::min(our_time, seconds_for([&] { kernel_->matmul(job_into(ours)); }));
    if (!ran || ours != theirs) return 0;
  }
  return our_time / their_time;
}

}  // namespace runtime
