#include "ops/attention/attention.h"

#include <algorithm>
#include <numbers>
#include <utility>

#include "base/error.h"

namespace runtime {
namespace {

constexpr int kMergedPerTask = 4;
constexpr int kMinQueries = 12;

int value_width_of(const std::shared_ptr<KeySource>& source) {
  require(source && source->cache().period() == 1, "attention needs every token's key");
  return source->value_width();
}

}  // namespace

struct Attention::Workspace : ScratchLayout {
  uint8_t* scratch;  // the source's
  float *queries, *keys, *values, *total, *segment;
  int* positions;

  Workspace(const Attention& op, uint8_t* start) : ScratchLayout(start) {
    const KeySource& source = *op.source_;
    const size_t tile = source.query_tile();
    scratch = take<uint8_t>(source.scratch_bytes());
    queries = take<float>(tile * source.key_width());
    keys = take<float>(size_t{kPageTokens} * source.key_width());
    values = take<float>(size_t{kPageTokens} * op.softmax_width_);
    total = take<float>(tile * op.softmax_width_);
    segment = take<float>(tile * op.softmax_width_);
    positions = take<int>(tile);
  }
};

Attention::Attention(std::vector<HeadPart> query, int heads, float scale,
                     std::shared_ptr<KeySource> source, Lengths lengths, ActivationsPtr partials,
                     ActivationsPtr output, AttentionExtras extras)
    : query_(std::move(query), heads),
      source_(std::move(source)),
      lengths_(lengths),
      partials_(std::move(partials)),
      writer_(heads, value_width_of(source_), std::move(output), std::move(extras)),
      scale_(scale * std::numbers::log2e_v<float>) {
  require(heads % source_->heads() == 0, "the query heads do not divide among the key heads");
  require(query_.width() == source_->key_width(), "queries and keys differ in width");
  group_ = heads / source_->heads();
  softmax_width_ = HeadWriter::softmax_width(source_->value_width());
  require_rows(partials_, softmax_width_);
}

size_t Attention::scratch_bytes() const { return Workspace(*this, nullptr).bytes(); }

void Attention::prepare(const Step& step, int workers) {
  query_.check_rows(step);
  source_->cache().check_pages(step);
  writer_.check_rows(step);
  const int key_heads = source_->heads();
  const auto tiles_of = [&](const Job& job) { return key_heads * ceil_div(job.queries, job.tile); };

  jobs_.clear();
  int total = 0;
  for (const Sequence& whole : step.sequences()) {
    const Sequence sequence = lengths_.part_of(whole);
    if (sequence.length == 0) continue;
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
  const Job& job = job_of(jobs_, stage, task);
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

  auto* positions = work.positions;
  for (int i = 0; i < tile.count; ++i) {
    const int token = (first + i) / group_;
    positions[i] = job.sequence.past + token;
    float* query = work.queries + ptrdiff_t{i} * query_.width();
    query_.read(job.sequence.first_row + token, tile.key_head * group_ + (first + i) % group_,
                query);
    source_->scale_query(tile.key_head, query);
    kernels.to_fixed_point_row(query, query_.width(), scale_);
  }

  const auto row = [&](float* rows, ptrdiff_t i) { return rows + i * softmax_width_; };
  if (job.splits > 1) {
    const int segment = task / tiles % job.splits;
    attend_segment(tile, first_key(job.sequence.past) / kSegmentTokens + segment, work, work.total);
    for (int i = 0; i < tile.count; ++i) {
      std::copy_n(row(work.total, i), softmax_width_,
                  partial(job, tile.key_head, segment, first + i));
    }
    return;
  }
  int segment = first_key(positions[0]) / kSegmentTokens;
  attend_segment(tile, segment, work, work.total);
  while (++segment * kSegmentTokens <= positions[tile.count - 1]) {
    attend_segment(tile, segment, work, work.segment);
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
  writer_.start(softmax, tile.count);

  const int32_t* pages = tile.job->sequence.pages;
  const int* positions = work.positions;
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
        source_->pack({pages[index], tile.key_head, std::min(kPageTokens, end - start)}, work.keys,
                      work.values, work.scratch, prefetch);

    query_.kernels().attend({work.queries, positions, tile.count, page.keys, page.values, start,
                             query_.width(), value_width, softmax, writer_.window()},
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
  source_->scale_result(key_head, softmax);
  writer_.finish(job.sequence.first_row + query / group_, key_head * group_ + query % group_,
                 softmax);
}

}  // namespace runtime
