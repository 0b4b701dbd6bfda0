#include "kernels/matmul/slabs.h"

namespace runtime::RUNTIME_ISA {
namespace {

constexpr int kDepthGranule = 8;  // the longest superblock, whose header is then read once
constexpr int kMaxRuns = 256;
constexpr int kMaxTiles = 128;

// Cuts `total` into even pieces of at most `limit`, a multiple of `granule` as all but the last
// are.
class Pieces {
 public:
  Pieces(int total, int limit, int granule)
      : total_(total), granule_(granule), count_(ceil_div(total, limit)) {
    size_ = ceil_div(total, granule) / count_;
    larger_ = ceil_div(total, granule) % count_;
  }

  int count() const { return count_; }
  int start(int piece) const {
    return lesser(total_, (piece * size_ + lesser(piece, larger_)) * granule_);
  }
  int size(int piece) const { return start(piece + 1) - start(piece); }

 private:
  int total_;
  int granule_;
  int count_;
  int size_;
  int larger_;
};

// What to fetch during one slab, dealt out to its calls. Those with a run more come first, as a
// pattern that the branch predictor can follow.
class Runs {
 public:
  void add(const uint8_t* start, ptrdiff_t bytes, int blocks) {
    for (ptrdiff_t at = 0; at < bytes && count_ < kMaxRuns; at += ptrdiff_t{blocks} * kCacheLine)
      runs_[count_++] = start + at;
  }
  void divide(int shares) {
    per_share_ = count_ / shares;
    extra_ = count_ % shares;
  }
  Lookahead take(int shares) {
    const int first = taken_;
    const int extra = lesser(extra_, shares);
    extra_ -= extra;
    taken_ += shares * per_share_ + extra;
    return {runs_ + first, runs_ + taken_};
  }

 private:
  const uint8_t* runs_[kMaxRuns];
  int count_ = 0;
  int per_share_ = 0;
  int extra_ = 0;
  int taken_ = 0;
};

// Some rows by some blocks of the input.
struct Part {
  int first_row;
  int rows;
  int from;
  int blocks;
};

// `next` is the part that follows, against `next_panels`.
void multiply_part(const Matmul& job, const SlabKernels& kernels, Slab slab, const Part& part,
                   const Part& next, const uint8_t* next_panels, Prefetch next_converted) {
  const auto panel_bytes = static_cast<ptrdiff_t>(job.layout->panel_bytes);
  const ptrdiff_t block_bytes = panel_bytes / job.layout->blocks;
  const Pieces tiles(part.rows, kernels.tile_rows, kernels.row_granule);
  slab.from = part.from;
  slab.blocks = part.blocks;
  uint8_t* inputs = slab.input;
  const ptrdiff_t input_bytes =
      ptrdiff_t{kernels.tile_rows} * round_up(part.blocks, kDepthGranule) * kernels.input_bytes;
  int heights[kMaxTiles];
  for (int tile = 0; tile < tiles.count(); ++tile) heights[tile] = tiles.size(tile);
  const auto for_each_row_tile = [&](auto visit) RUNTIME_INLINE {
    slab.rows = job.rows + part.first_row;
    slab.input = inputs;
    for (int tile = 0; tile < tiles.count(); ++tile) {
      slab.row_count = heights[tile];
      visit();
      slab.rows += slab.row_count;
      slab.input += input_bytes;
    }
  };
  if (kernels.convert != nullptr && job.converted == nullptr)
    for_each_row_tile([&] { kernels.convert(slab); });

  const int slabs = ceil_div(job.panel_count, kernels.tile_panels);
  const int rows_per_slab = job.converted == nullptr ? ceil_div(next.rows, slabs) : 0;
  const ptrdiff_t converted_per_slab = (next_converted.end - next_converted.next) / slabs;
  for (int first = 0, fetched = 0; first < job.panel_count; first += kernels.tile_panels) {
    slab.packed = job.panels + first * panel_bytes;
    slab.panels = lesser(kernels.tile_panels, job.panel_count - first);

    Runs runs;
    const bool is_last = first + slab.panels == job.panel_count;
    const Part& then = is_last ? next : part;
    const uint8_t* weights = is_last ? next_panels : slab.packed + slab.panels * panel_bytes;
    for (ptrdiff_t panel = 0; panel < kernels.tile_panels; ++panel) {
      runs.add(weights + panel * panel_bytes + then.from * block_bytes, then.blocks * block_bytes,
               part.blocks);
    }
    for (const int end = lesser(next.rows, fetched + rows_per_slab); fetched < end; ++fetched) {
      runs.add(job.rows[next.first_row + fetched] + ptrdiff_t{next.from} * kernels.row_bytes,
               ptrdiff_t{next.blocks} * kernels.row_bytes, part.blocks);
    }
    runs.add(next_converted.next, converted_per_slab, part.blocks);
    next_converted.next += converted_per_slab;
    runs.divide(kernels.unpack_cost + tiles.count());

    slab.ahead = runs.take(kernels.unpack_cost);
    kernels.unpack(slab);
    slab.out = job.out + part.first_row * job.out_stride + ptrdiff_t{first} * kPanelRows;
    for_each_row_tile([&] {
      slab.ahead = runs.take(1);
      kernels.multiply(slab);
      slab.out += slab.row_count * slab.out_stride;
    });
  }
}

}  // namespace

void multiply_by_slabs(const Matmul& job, const SlabKernels& kernels, Unpack unpack) {
  if (job.row_count == 0) return;
  const int block_bytes = kernels.tile_panels * kernels.weight_bytes;
  const int tuned = kDepthGranule * greater(1, tuning.slab_bytes / block_bytes / kDepthGranule);
  // A last slab of a few blocks would spend most of its time on loading and storing sums.
  const int free_depth = tuned + (job.layout->blocks < tuned + kDepthGranule ? kDepthGranule : 0);
  const int depth = kernels.depth > 0 ? kernels.depth : free_depth;
  // One block more, for what a kernel keeps for the whole slab.
  const int slab_bytes = round_up((depth + 1) * block_bytes, kCacheLine);
  const int room = (static_cast<int>(kMatmulScratchBytes) - slab_bytes) /
                   greater(1, depth * kernels.input_bytes) / kernels.tile_rows;
  const int tiles = lesser(lesser(room, kMaxTiles),
                           ceil_div(kernels.row_blocks * tuning.block_rows, kernels.tile_rows));
  const Pieces rows(job.row_count, tiles * kernels.tile_rows, kernels.row_granule);
  const Pieces blocks(job.layout->blocks, depth, kDepthGranule);

  Slab slab{};
  slab.job = &job;
  slab.layout = job.layout;
  slab.unpack = unpack;
  slab.weights = job.scratch;
  slab.input = job.scratch + slab_bytes;
  slab.out_stride = job.out_stride;
  const int count = rows.count() * blocks.count();
  const auto part = [&](int index) {
    const int row = index / blocks.count();
    const int block = index % blocks.count();
    return Part{rows.start(row), rows.size(row), blocks.start(block), blocks.size(block)};
  };
  const auto share = [&](ptrdiff_t index) {
    return job.upcoming_rows.next +
           (job.upcoming_rows.end - job.upcoming_rows.next) * index / count;
  };
  for (int index = 0; index < count; ++index) {
    const bool is_last = index + 1 == count;
    multiply_part(job, kernels, slab, part(index), part(is_last ? 0 : index + 1),
                  is_last ? job.upcoming : job.panels, {share(index), share(index + 1)});
  }
}

}  // namespace runtime::RUNTIME_ISA
