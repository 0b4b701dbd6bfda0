#include "ops/attention/tiled_attention.h"

#include <algorithm>
#include <numbers>
#include <tuple>
#include <utility>

#include "base/error.h"

namespace runtime {
namespace {

constexpr int kStackLevels = 12;  // for the widest tile; past 65,536 keys, tiles narrow instead
constexpr int kMergeLevels = 32;
// What a core multiplies in the time of a barrier, and of reading a byte from memory.
constexpr double kBarrierMacs = 250e3;
constexpr double kByteMacs = 8;
constexpr double kMeetingBarriers = 0.65;  // a meeting starts no tasks, so it costs less

}  // namespace

TiledAttention::Workspace::Workspace(const TiledAttention& op, uint8_t* start)
    : ScratchLayout(start) {
  const size_t tile = op.rule_.max_tile;
  const size_t width = op.softmax_width_;
  scratch = take<uint8_t>(op.source_scratch_bytes());
  queries = take<float>(tile * op.query_.width());
  keys = take<float>(size_t{kPageTokens} * op.query_.width());
  values = take<float>(kPageTokens * width);
  positions = take<int>(tile);
  softmaxes = take<float>(std::max(op.rule_.stack_rows, kMergeLevels) * width);
}

TiledAttention::TiledAttention(std::vector<HeadPart> query, int heads, float scale,
                               const KeySource& source, ActivationsPtr partials,
                               ActivationsPtr output, AttentionExtras extras, int content)
    : query_(std::move(query), heads),
      writer_(heads, source.value_width(), std::move(output), std::move(extras)),
      softmax_width_(HeadWriter::softmax_width(source.value_width())),
      scale_(scale * std::numbers::log2e_v<float>),
      content_(content),
      group_(heads / source.heads()),
      page_bytes_(kPageTokens * source.cache().row_bytes()),
      partials_(std::move(partials)) {
  require(source.value_width() > 0, "attention needs values");
  require(source.cache().period() == 1, "attention needs every token's key");
  require(heads % source.heads() == 0, "the query heads do not divide among the key heads");
  require(query_.width() == source.key_width(), "queries and keys differ in width");
  require_rows(partials_, softmax_width_);
  const double page_macs = kPageTokens * (query_.width() + source.value_width());
  rule_ = {.key_heads = source.heads(),
           .max_tile = source.query_tile(),
           .stack_rows = kStackLevels * source.query_tile(),
           .partial_rows = partials_->capacity(),
           .max_pieces = writer_.max_pieces(),
           .pack_time = source.pack_time(),
           .fetch_time = kByteMacs * static_cast<double>(page_bytes_) / page_macs,
           .barrier_time = kBarrierMacs / page_macs};
}

size_t TiledAttention::scratch_bytes() const { return Workspace(*this, nullptr).bytes(); }

bool TiledAttention::is_shaped_like(const TiledAttention& other) const {
  const auto shape = [](const TiledAttention& op) {
    return std::tuple(op.query_.width(), op.softmax_width_, op.scale_, op.group_, op.page_bytes_,
                      op.rule_.key_heads, op.rule_.pack_time, op.rule_.max_pieces,
                      op.writer_.window());
  };
  return shape(*this) == shape(other);
}

// All the teams meet or none, so all must be alike and have equally many copies of their cache.
void TiledAttention::introduce(std::span<Op* const> twins, int /*team*/) {
  std::vector<const TiledAttention*> all;
  for (const Op* op : twins) {
    const auto* twin = dynamic_cast<const TiledAttention*>(op);
    if (twin == nullptr || twin->content_ == 0 || !is_shaped_like(*twin) || !lists_jobs_like(*twin))
      return;
    all.push_back(twin);
  }
  const auto copies_of = [&](const TiledAttention* op) {
    return std::ranges::count(all, op->content_, &TiledAttention::content_);
  };
  if (std::ranges::any_of(all, [&](auto* op) { return copies_of(op) != copies_of(this); })) return;
  twins_.clear();
  for (const TiledAttention* op : all) {
    if (op == this) rank_ = static_cast<int>(twins_.size());
    if (op->content_ == content_) twins_.push_back(op);
    rule_.partial_rows = std::min(rule_.partial_rows, op->partials_->capacity());
  }
}

// With a whole tile of queries of its own, a team is bound by arithmetic and not by its memory.
// And a short text's pages weigh less than the queries and results that would cross between teams.
bool TiledAttention::may_pool(const AttentionJob& job) const {
  const int64_t queries = int64_t{job.sequence.length} * group_;
  const int64_t sent = queries * (query_.width() + softmax_width_) * int64_t{sizeof(float)};
  return twins_.size() > 1 && queries < rule_.max_tile && page_bytes_ * job.pages() > 2 * sent;
}

double TiledAttention::split(bool pools, int workers) {
  for (AttentionJob& job : jobs_) {
    job.teams = pools && may_pool(job) ? static_cast<int>(twins_.size()) : 1;
    job.queries = job.sequence.length * group_ * job.teams;
  }
  return split_jobs(jobs_, rule_, workers);
}

void TiledAttention::prepare(const Step& step, int workers) {
  query_.check_rows(step);
  writer_.check_rows(step);
  jobs_.clear();
  list_jobs(step, jobs_);

  // Teams that share keys must cut them alike, so all reckon with the smallest team's workers.
  const int common_workers = std::max(1, rule_.partial_rows / kPartialsPerWorker);
  is_pooled_ = std::ranges::any_of(jobs_, [&](const auto& job) { return may_pool(job); });
  if (is_pooled_) {
    const double apart = split(false, common_workers);
    is_pooled_ = split(true, common_workers) + 2 * kMeetingBarriers * rule_.barrier_time < apart;
  }
  if (!is_pooled_) split(false, workers);
  deal_tasks(jobs_, rule_.key_heads, rank_);

  tasks_[0] = tasks_[1] = 0;
  for (AttentionJob& job : jobs_) {
    std::ranges::copy(tasks_, job.first_task);
    tasks_[0] += job.end_own - job.first_own;
    if (job.has_partials()) tasks_[1] += rule_.key_heads * job.queries / job.teams * job.pieces;
  }
}

TiledAttention::Task TiledAttention::task_of(const AttentionJob& job, int number) const {
  number += job.first_own - job.first_task[0];
  const int tiles = job.tiles();
  const int first = number % tiles * job.tile;
  const int lane = number / tiles % job.lanes;
  return {{&job, number / tiles / job.lanes, first, std::min(job.tile, job.queries - first)},
          job.first_run() + lane,
          job.first_run() + (lane + 1 == job.lanes ? job.lane_runs() : lane + 1)};
}

TiledAttention::Owner TiledAttention::owner_of(const Tile& tile, int i) const {
  const int query = tile.first + i;
  const int teams = tile.job->teams;
  if (teams == 1) return {this, query};
  return {twins_[query / group_ % teams], token_of(tile, i) * group_ + query % group_};
}

void TiledAttention::run(const Step& step, int stage, int task, uint8_t* scratch) {
  const AttentionJob& job = job_of(jobs_, stage, task);
  Workspace work(*this, scratch);
  if (stage == 1) {
    merge(step, tile_to_merge(job, task), (task - job.first_task[1]) % job.pieces, work);
    return;
  }
  const auto [tile, first_run, end_run] = task_of(job, task);
  for (int run = first_run; run < end_run; ++run) {
    attend(step, tile, job.start_of(run), job.start_of(run + 1), work);
    float* softmax = work.softmaxes;
    for (int i = 0; i < tile.count; ++i, softmax += softmax_width_) {
      const auto [owner, query] = owner_of(tile, i);
      if (job.has_partials()) {
        std::copy_n(softmax, softmax_width_, owner->partial(job, tile.key_head, query, run));
      } else {
        owner->finish(job, tile.key_head, query, softmax);
      }
    }
  }
}

void TiledAttention::read_queries(const Tile& tile, const KeySource& source,
                                  Workspace& work) const {
  if (std::exchange(work.scaled_for, &source) == &source) return;
  float* row = work.queries;
  for (int i = 0; i < tile.count; ++i, row += query_.width()) {
    const auto [owner, query] = owner_of(tile, i);
    owner->query_.read(tile.job->sequence.first_row + query / group_,
                       tile.key_head * group_ + query % group_, row);
    source.scale_query(tile.key_head, row);
    query_.kernels().to_fixed_point_row(row, query_.width(), scale_);
  }
}

void TiledAttention::attend_page(const Tile& tile, const PackedPage& page, const Leaf& leaf,
                                 int window, PendingSubtrees& pending, float* softmaxes,
                                 const Workspace& work, Prefetch& prefetch) const {
  const int depth = pending.depth();
  query_.kernels().attend(
      {work.queries, work.positions, tile.count, page.keys, page.values, leaf.first_position,
       query_.width(), softmax_width_ - kSoftmaxTail, window, softmaxes, depth,
       pending.add(leaf.number, leaf.is_last), page.rows, page.value_column},
      prefetch);
}

void TiledAttention::scale_results(const Tile& tile, const KeySource& source,
                                   float* softmaxes) const {
  for (ptrdiff_t i = 0; i < tile.count; ++i)
    source.scale_result(tile.key_head, softmaxes + i * softmax_width_);
}

float* TiledAttention::partial(const AttentionJob& job, int key_head, int query, int run) const {
  const int index = key_head * (job.queries / job.teams) + query;
  return partials_->floats(job.first_partial + index * job.runs() + run - job.first_run());
}

// The subtree of `count` runs, some of which are the job's. It is a partial result, or in `room`.
const float* TiledAttention::merged(const Query& query, int first_run, int count,
                                    float* room) const {
  const AttentionJob& job = *query.job;
  const int width = piece_width(job);
  if (count == 1) {
    const ptrdiff_t index = first_run - job.first_run();
    const float* whole = index < job.lane_runs()
                             ? query.partials + index * partials_->float_stride()
                             : query.deferred;
    if (job.pieces == 1) return whole;
    std::copy_n(whole + ptrdiff_t{query.piece} * width, width, room);
    std::copy_n(whole + softmax_width_ - kSoftmaxTail, kSoftmaxTail, room + width);
    return room;
  }
  const int middle = first_run + count / 2;
  const auto half = [&](int first, float* place) { return merged(query, first, count / 2, place); };
  if (middle <= job.first_run()) return half(middle, room);
  const float* earlier = half(first_run, room);
  if (middle >= job.first_run() + job.runs()) return earlier;
  query_.kernels().merge_softmaxes(earlier, half(middle, room + softmax_width_), 1, width, room);
  return room;
}

// One query of this team.
TiledAttention::Tile TiledAttention::tile_to_merge(const AttentionJob& job, int task) const {
  const int queries = job.queries / job.teams;
  const int index = (task - job.first_task[1]) / job.pieces;
  const int query = index % queries;
  const int first = (query / group_ * job.teams + rank_ % job.teams) * group_ + query % group_;
  return {&job, index / queries, first, 1};
}

void TiledAttention::merge(const Step& step, const Tile& tile, int piece, Workspace& work) const {
  const AttentionJob& job = *tile.job;
  const int end_run = job.first_run() + job.runs();
  if (job.defers_last_run) attend(step, tile, job.start_of(end_run - 1), job.end_page, work);
  const int query = owner_of(tile, 0).query;
  float* total = work.softmaxes + softmax_width_;
  // There are two runs at least, so the result is in the room.
  merged({&job, partial(job, tile.key_head, query, job.first_run()), work.softmaxes, piece}, 0,
         static_cast<int>(std::bit_ceil(0U + end_run)), total);
  finish(job, tile.key_head, query, total, piece, job.pieces);
}

void TiledAttention::finish(const AttentionJob& job, int key_head, int query, float* softmax,
                            int piece, int pieces) const {
  writer_.finish(job.sequence.first_row + query / group_, key_head * group_ + query % group_,
                 softmax, piece, pieces);
}

Cost TiledAttention::cost(const Step& /*step*/, int stage, int task) const {
  const AttentionJob& job = job_of(jobs_, stage, task);
  // Tiles that read the same pages are neighbours, so those come from memory once for them all.
  const auto shared_by = [](int readers, Cost pages) {
    pages.shared_bytes += pages.memory_bytes * (readers - 1) / readers;
    pages.memory_bytes /= readers;
    return pages;
  };
  if (stage == 1) {
    const Cost merging =
        Cost::of_floats((job.lane_runs() + 1.0) * (piece_width(job) + kSoftmaxTail));
    if (!job.defers_last_run) return merging;
    const int first_page = job.start_of(job.first_run() + job.lane_runs());
    return merging + Cost::of_floats(query_.width()) +
           shared_by(job.queries / job.teams * job.pieces,
                     attend_cost(tile_to_merge(job, task), first_page, job.end_page));
  }
  const auto [tile, first_run, end_run] = task_of(job, task);
  Cost rows =
      Cost::of_floats(tile.count * (query_.width() + (end_run - first_run) * softmax_width_));
  rows.remote_bytes = rows.row_bytes * (job.teams - 1) / job.teams;
  rows.row_bytes -= rows.remote_bytes;
  return rows + shared_by(std::min(job.tiles(), job.end_own - job.first_own),
                          attend_cost(tile, job.start_of(first_run), job.start_of(end_run)));
}

}  // namespace runtime
