#include "ops/attention/attention.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "base/error.h"

namespace runtime {
namespace {

constexpr int kMergedPerTask = 4;
constexpr int kMinQueries = 12;
constexpr int kNoWindow = 1 << 30;  // the longest sequence

}  // namespace

// Offsets into a worker's scratch, all multiples of a cache line.
struct Attention::Workspace {
  uint8_t* scratch;
  size_t queries, keys, values, total, segment, positions, bytes;

  Workspace(const Attention& op, uint8_t* start) : scratch(start) {
    const KeySource& source = *op.source_;
    const size_t tile = round_up(source.query_tile(), 16);
    bytes = round_up(source.scratch_bytes(), size_t{64});
    const auto take = [&](size_t floats) {
      return std::exchange(bytes, bytes + floats * sizeof(float));
    };
    queries = take(tile * source.key_width());
    keys = take(size_t{kPageTokens} * source.key_width());
    values = take(size_t{kPageTokens} * op.softmax_width_);
    total = take(tile * op.softmax_width_);
    segment = take(tile * op.softmax_width_);
    positions = take(tile);
  }

  template <class T = float>
  T* at(size_t offset) const {
    return reinterpret_cast<T*>(scratch + offset);
  }
};

Attention::Attention(std::vector<HeadPart> query, int heads, float scale,
                     std::shared_ptr<KeySource> source, Lengths lengths, ActivationsPtr partials,
                     ActivationsPtr output, AttentionExtras extras)
    : query_(std::move(query), heads),
      source_(std::move(source)),
      lengths_(lengths),
      partials_(std::move(partials)),
      output_(std::move(output)),
      extras_(std::move(extras)),
      scale_(scale * std::numbers::log2e_v<float>) {
  require(source_ && heads % source_->heads() == 0,
          "the query heads do not divide among the key heads");
  require(query_.width() == source_->key_width(), "queries and keys differ in width");
  group_ = heads / source_->heads();
  softmax_width_ = softmax_width(source_->value_width());
  require_rows(partials_, softmax_width_);
  require(output_ && output_->width() == int64_t{heads} * source_->value_width() &&
              output_->takes_pieces_of(source_->value_width()),
          "attention's output does not fit its heads");
  require(extras_.window >= 0, "the window is out of range");
  if (extras_.window == 0 || extras_.window > kNoWindow) extras_.window = kNoWindow;
  require(extras_.sinks.empty() || std::cmp_equal(extras_.sinks.size(), heads),
          "there must be a sink for each head");
  require(!extras_.gate || (extras_.gate->has(Encoding::kF32) && extras_.gate_column >= 0 &&
                            extras_.gate_column <= extras_.gate->width() - output_->width()),
          "the gate does not cover attention's output");
}

size_t Attention::scratch_bytes() const { return Workspace(*this, nullptr).bytes; }

void Attention::prepare(const Step& step, int workers) {
  query_.check_rows(step);
  source_->cache().check_pages(step);
  require(output_->rows_in(step) == step.rows(), "attention needs every token's row");
  require(!extras_.gate || extras_.gate->rows_in(step) == step.rows(),
          "attention needs every token's row");
  const int key_heads = source_->heads();
  const auto tiles_of = [&](const Job& job) { return key_heads * ceil_div(job.queries, job.tile); };

  jobs_.clear();
  int total = 0;
  for (const Sequence& sequence : step.sequences()) {
    if (!lengths_.contains(sequence.length)) continue;
    const int queries = sequence.length * group_;
    const int tile = ceil_div(queries, ceil_div(queries, source_->query_tile()));
    Job& job = jobs_.emplace_back(Job{sequence, queries, tile, 1, 0, {}});
    job.sequence.pages = step.pages(sequence, source_->cache().pool());
    total += tiles_of(job);
  }

  // More tasks come first from segments, which cost little, then from smaller tiles.
  const bool too_few = total < kTasksPerWorker * workers;
  int64_t partials = 0;
  tasks_[0] = tasks_[1] = 0;
  for (Job& job : jobs_) {
    const int segments = ceil_div(job.sequence.past + job.sequence.length, kSegmentTokens) -
                         first_key(job.sequence.past) / kSegmentTokens;
    const int64_t needed = int64_t{key_heads} * segments * job.queries;
    if (too_few && segments > 1 && partials + needed <= partials_->capacity()) {
      job.splits = segments;
      job.first_partial = static_cast<int>(std::exchange(partials, partials + needed));
    }
    while (tiles_of(job) * job.splits * jobs_.size() < size_t{2} * workers &&
           job.tile >= 2 * kMinQueries) {
      job.tile = ceil_div(job.tile, 2);
    }
    std::ranges::copy(tasks_, job.first_task);
    tasks_[0] += tiles_of(job) * job.splits;
    if (job.splits > 1) tasks_[1] += ceil_div(key_heads * job.queries, kMergedPerTask);
  }
}

void Attention::run(const Step& /*step*/, int stage, int task, uint8_t* scratch) {
  const Job& job = *(std::ranges::partition_point(
                         jobs_, [&](const Job& j) { return j.first_task[stage] <= task; }) -
                     1);
  if (stage == 0) {
    attend(job, task - job.first_task[0], scratch);
  } else {
    merge(job, task - job.first_task[1], reinterpret_cast<float*>(scratch));
  }
}

void Attention::attend(const Job& job, int task, uint8_t* scratch) const {
  const int tiles = ceil_div(job.queries, job.tile);
  const int first = task % tiles * job.tile;
  const Tile tile{&job, task / tiles / job.splits, first, std::min(job.tile, job.queries - first)};
  const Workspace work(*this, scratch);
  const Kernels& kernels = query_.kernels();

  auto* positions = work.at<int>(work.positions);
  for (int i = 0; i < tile.count; ++i) {
    const int token = (first + i) / group_;
    positions[i] = job.sequence.past + token;
    float* query = work.at(work.queries) + ptrdiff_t{i} * query_.width();
    query_.read(job.sequence.first_row + token, tile.key_head * group_ + (first + i) % group_,
                query);
    source_->scale_query(tile.key_head, query);
    kernels.to_fixed_point_row(query, query_.width(), scale_);
  }

  const auto row = [&](size_t offset, ptrdiff_t i) { return work.at(offset) + i * softmax_width_; };
  if (job.splits > 1) {
    const int segment = task / tiles % job.splits;
    attend_segment(tile, first_key(job.sequence.past) / kSegmentTokens + segment, work,
                   work.at(work.total));
    for (int i = 0; i < tile.count; ++i) {
      std::copy_n(row(work.total, i), softmax_width_,
                  partial(job, tile.key_head, segment, first + i));
    }
    return;
  }
  int segment = first_key(positions[0]) / kSegmentTokens;
  attend_segment(tile, segment, work, work.at(work.total));
  while (++segment * kSegmentTokens <= positions[tile.count - 1]) {
    attend_segment(tile, segment, work, work.at(work.segment));
    for (int i = 0; i < tile.count; ++i) {
      kernels.merge_softmax(row(work.segment, i), softmax_width_ - kSoftmaxTail,
                            row(work.total, i));
    }
  }
  for (int i = 0; i < tile.count; ++i) finish(job, tile.key_head, first + i, row(work.total, i));
}

void Attention::attend_segment(const Tile& tile, int segment, const Workspace& work,
                               float* softmax) const {
  const int value_width = softmax_width_ - kSoftmaxTail;
  std::fill_n(softmax, tile.count * softmax_width_, 0.0F);
  for (ptrdiff_t i = 0; i < tile.count; ++i) softmax[i * softmax_width_ + value_width] = kNoScore;

  const int32_t* pages = tile.job->sequence.pages;
  const int* positions = work.at<int>(work.positions);
  const int end = positions[tile.count - 1] + 1;
  const int segment_end = std::min(end, (segment + 1) * kSegmentTokens);
  const int first_page = first_key(positions[0]) / kPageTokens;
  for (int start = std::max(segment * kSegmentTokens, first_page * kPageTokens);
       start < segment_end; start += kPageTokens) {
    const int index = start / kPageTokens;
    Prefetch prefetch = start + kPageTokens < end
                            ? source_->memory_of(pages[index + 1], tile.key_head)
                            : source_->memory_of(pages[first_page], tile.key_head + 1);
    const PackedPage page =
        source_->pack({pages[index], tile.key_head, std::min(kPageTokens, end - start)},
                      work.at(work.keys), work.at(work.values), work.scratch, prefetch);

    query_.kernels().attend({work.at(work.queries), positions, tile.count, page.keys, page.values,
                             start, query_.width(), value_width, softmax, extras_.window},
                            prefetch);
  }
}

void Attention::merge(const Job& job, int task, float* total) const {
  const int end = std::min((task + 1) * kMergedPerTask, source_->heads() * job.queries);
  for (int index = task * kMergedPerTask; index < end; ++index) {
    const int key_head = index / job.queries;
    const int query = index % job.queries;
    std::copy_n(partial(job, key_head, 0, query), softmax_width_, total);
    for (int segment = 1; segment < job.splits; ++segment) {
      query_.kernels().merge_softmax(partial(job, key_head, segment, query),
                                     softmax_width_ - kSoftmaxTail, total);
    }
    finish(job, key_head, query, total);
  }
}

float* Attention::partial(const Job& job, int key_head, int segment, int query) const {
  return partials_->floats(job.first_partial + (key_head * job.splits + segment) * job.queries +
                           query);
}

void Attention::finish(const Job& job, int key_head, int query, float* softmax) const {
  const int width = source_->value_width();
  const int row = job.sequence.first_row + query / group_;
  const int head = key_head * group_ + query % group_;
  const float* tail = softmax + softmax_width_ - kSoftmaxTail;
  float total = tail[1];
  if (!extras_.sinks.empty())
    total += std::exp2(extras_.sinks[head] * std::numbers::log2e_v<float> - tail[0]);
  query_.kernels().scale(softmax, 1 / total, width, softmax);
  source_->scale_result(key_head, softmax);
  if (extras_.gate) {
    const float* gate = extras_.gate->floats(row) + extras_.gate_column + head * width;
    query_.kernels().sigmoid_multiply(softmax, gate, width);
  }
  output_->store(row, head * width, softmax, width);
}

}  // namespace runtime
