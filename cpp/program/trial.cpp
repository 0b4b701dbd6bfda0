#include "program/trial.h"

#include <array>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "ops/activations.h"
#include "ops/linear/tiling.h"

namespace runtime {
namespace {

constexpr int kBlocks = 64;
constexpr int kFiller = 0x2c;            // as a scale of any type, neither subnormal nor large
constexpr size_t kLargePrime = 1000003;  // above any number of tasks
constexpr size_t kRowBytes = kBlocks * sizeof(Q8Block) + 64;
constexpr size_t kInputBytes = Tiling::kMaxRows * kRowBytes;
constexpr size_t kWorkBytes =
    kMatmulScratchBytes + sizeof(float) * Tiling::kMaxRows * Tiling::kMaxColumns;

}  // namespace

void set_tuning(const Tuning& chosen) {
  const auto within = [](int value, int low, int high) { return value >= low && value <= high; };
  require(within(chosen.streams, 1, kMaxStreams) && within(chosen.stream_distance, 0, 1 << 16) &&
              chosen.fetch <= Fetch::kFirstLine && within(chosen.slab_bytes, 1, 128 << 10) &&
              within(chosen.block_rows, 1, Tiling::kMaxRows),
          "a tuning is out of range");
  tuning = chosen;
}

MatmulTrial::MatmulTrial(std::shared_ptr<Pool> pool, const Kernels& kernels,
                         const std::vector<int>& nodes, size_t bytes)
    : pool_(std::move(pool)), kernels_(&kernels), bytes_(bytes / 64 * 64) {
  require(pool_ && std::cmp_equal(nodes.size(), pool_->teams()), "each team needs a node");
  require(bytes >= (size_t{2} << 20) && bytes <= (size_t{1} << 32),
          "a trial's size is out of range");
  for (int team = 0; team < pool_->teams(); ++team) {
    Arena& arena = *arenas_.emplace_back(std::make_unique<Arena>(nodes[team]));
    memory_.push_back(arena.allocate(kInputBytes + pool_->team_size(team) * (kWorkBytes + bytes_)));
  }
  pool_->run([&](Worker& worker) {
    uint8_t* input = memory_[worker.team()];
    if (worker.index() == 0) std::memset(input, kFiller, kInputBytes);
    std::memset(input + kInputBytes + worker.index() * (kWorkBytes + bytes_), kFiller,
                kWorkBytes + bytes_);
  });
}

double MatmulTrial::seconds(const Format& format, int rows, double share) {
  const FormKernels& kernel = kernels_->forms[format.form];
  require(kernel.input == Encoding::kQ8 && !format.needs_codebook,
          "a trial takes block types without a codebook");
  require(rows > 0 && rows <= Tiling::kMaxRows && share > 0 && share <= 1,
          "a trial's rows or share are out of range");
  const size_t panel_bytes = Matrix::bytes_for(format, {1, 1, kBlocks * kBlockColumns, 0});
  const PanelLayout layout{panel_bytes, kBlocks, 0, false, nullptr};
  const int panels = rows <= Tiling::kStreamingRows ? 2 * kMaxStreams : Tiling::kMaxPanels;
  const size_t task_bytes = panels * panel_bytes;
  const size_t slots = bytes_ / task_bytes;
  const size_t first = ceil_div(position_, task_bytes);
  const size_t end = first + greater<size_t>(1, std::llround(share * static_cast<double>(slots)));
  position_ = end % slots * task_bytes;

  std::atomic<double> rates = 0;
  pool_->run([&](Worker& worker) {
    worker.wait_for_all_teams();
    const auto start = std::chrono::steady_clock::now();
    uint8_t* input = memory_[worker.team()];
    uint8_t* scratch = input + kInputBytes + worker.index() * (kWorkBytes + bytes_);
    // Each far from the last, as experts are.
    const auto weights = [&](size_t task) {
      return scratch + kWorkBytes + task * kLargePrime % slots * task_bytes;
    };
    std::array<const uint8_t*, Tiling::kMaxRows> inputs;
    for (int row = 0; row < rows; ++row) inputs[row] = input + row * kRowBytes;
    for (size_t task = first; task < end; ++task) {
      kernel.matmul({&layout, weights(task), panels, inputs.data(), rows,
                     reinterpret_cast<float*>(scratch + kMatmulScratchBytes),
                     ptrdiff_t{panels} * kPanelRows, scratch, weights(task + 1)});
    }
    rates += 1 / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  });
  return std::reduce(pool_->team_sizes().begin(), pool_->team_sizes().end()) / rates;
}

}  // namespace runtime
