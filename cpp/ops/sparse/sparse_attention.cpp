#include "ops/sparse/sparse_attention.h"

#include <algorithm>
#include <numbers>
#include <utility>

#include "base/error.h"

namespace runtime {
namespace {

constexpr int kMergedPerTask = 4;
constexpr int kMinHeads = 16;  // with fewer, gathering is much of a task

int value_width_of(const std::vector<std::shared_ptr<CachedKeys>>& sources) {
  require(!sources.empty() && sources.size() <= 2 && sources.front() && sources.back(),
          "attention needs one cache or two");
  return sources.front()->value_width();
}

}  // namespace

// The cached rows that a token sees: `spans` chosen runs of `span_rows`, then all from `rest`.
struct SparseAttention::List {
  int spans;
  int span_rows;
  int rest;
  int end;  // of the rows that exist, at which a chosen run may be cut short
  const int32_t* chosen = nullptr;

  int most() const { return spans * span_rows + std::max(0, end - rest); }
  int count() const {
    return spans == 0 ? most() : most() - std::max(0, start_of(spans - 1) + span_rows - end);
  }
  int operator[](int index) const {
    const int span = index / span_rows;
    if (span >= spans) return rest + index - spans * span_rows;
    return std::min(start_of(span) + index % span_rows, end - 1);
  }
  // Clamped, so that no choice can lead outside the sequence.
  int start_of(int span) const {
    return std::clamp(chosen[span], 0, rest / span_rows - 1) * span_rows;
  }
};

struct SparseAttention::Workspace : ScratchLayout {
  float *queries, *keys, *values, *total, *segment;
  int* positions;
  uint8_t* copies;

  Workspace(const SparseAttention& op, uint8_t* scratch) : ScratchLayout(scratch) {
    const size_t tile = op.sources_.front()->query_tile();
    queries = take<float>(tile * op.query_.width());
    keys = take<float>(size_t{kPageTokens} * op.query_.width());
    values = take<float>(size_t{kPageTokens} * op.softmax_width_);
    total = take<float>(tile * op.softmax_width_);
    segment = take<float>(tile * op.softmax_width_);
    positions = take<int>(tile);
    copies = take<uint8_t>(
        std::max(op.sources_.front()->gather_bytes(), op.sources_.back()->gather_bytes()));
  }
};

SparseAttention::SparseAttention(std::vector<HeadPart> query, int heads, float scale,
                                 std::vector<std::shared_ptr<CachedKeys>> sources,
                                 ActivationsPtr choices, ChoiceRule rule, int first_position,
                                 ActivationsPtr partials, ActivationsPtr output,
                                 AttentionExtras extras)
    : query_(std::move(query), heads),
      heads_(heads),
      scale_(scale * std::numbers::log2e_v<float>),
      sources_(std::move(sources)),
      choices_(std::move(choices)),
      rule_(rule),
      first_position_(first_position),
      partials_(std::move(partials)),
      writer_(heads, value_width_of(sources_), std::move(output), std::move(extras)) {
  const CachedKeys& first = *sources_.front();
  const Cache& last = sources_.back()->cache();
  require(heads % first.heads() == 0, "the query heads do not divide among the key heads");
  group_ = heads / first.heads();
  softmax_width_ = HeadWriter::softmax_width(first.value_width());
  require_rows(partials_, softmax_width_);
  require(first.cache().period() == 1, "a token must see itself");
  const bool has_window = writer_.window() < HeadWriter::kNoWindow;
  if (choices_) {
    rule_.check(choices_);
    require(rule_.groups == 1 || rule_.groups == first.heads(), "a key head lacks its choice");
    require(
        rule_.block * rule_.period % last.period() == 0 && !(has_window && sources_.size() == 1),
        "the choices do not fit their cache");
  }
  const bool takes_pages = !has_window && sources_.size() == 1 &&
                           (!choices_ || rule_.block * rule_.period % kPageTokens == 0);
  for (const auto& source : sources_) {
    require(source->key_width() == query_.width() && source->heads() == first.heads() &&
                source->value_width() == first.value_width(),
            "queries and keys differ in shape");
    require(takes_pages || source->cache().type() != CacheType::kFixed,
            "fixed-point pages can only be read whole");
  }
}

size_t SparseAttention::scratch_bytes() const { return Workspace(*this, nullptr).bytes(); }

SparseAttention::List SparseAttention::list_of(size_t source, int position) const {
  const int period = sources_[source]->cache().period();
  const int end = (position + 1) / period;
  if (!choices_ || source + 1 < sources_.size() || position < rule_.dense_length())
    return {0, 1, source == 0 ? std::max(0, end - writer_.window()) : 0, end};
  const int span_rows = rule_.block * rule_.period / period;
  return {rule_.top_k, span_rows, rule_.spans(position) * span_rows, end};
}

int SparseAttention::segments_of(int position) const {
  int segments = 0;
  for (size_t source = 0; source < sources_.size(); ++source)
    segments += ceil_div(list_of(source, position).most(), kSegmentTokens);
  return segments;
}

void SparseAttention::prepare(const Step& step, int workers) {
  query_.check_rows(step);
  writer_.check_rows(step);
  if (choices_) choices_->rows_in(step);
  for (const auto& source : sources_) source->cache().check_pages(step);
  rows_.clear();
  splits_ = 1;
  for (int row = 0; row < step.rows(); ++row) {
    if (step.position(row) < first_position_) continue;
    rows_.push_back(row);
    splits_ = std::max(splits_, segments_of(step.position(row)));
  }

  // More tasks come first from segments, which cost little, then from fewer heads in each.
  const int64_t queries = std::ssize(rows_) * heads_;
  if (queries / group_ >= kTasksPerWorker * workers || queries * splits_ > partials_->capacity())
    splits_ = 1;
  tile_ = ceil_div(group_, ceil_div(group_, sources_.front()->query_tile()));
  while (tasks(0) < 2 * workers && tile_ >= 2 * kMinHeads) tile_ = ceil_div(tile_, 2);
}

int SparseAttention::tasks(int stage) const {
  const int tokens = static_cast<int>(rows_.size());
  if (stage == 1) return splits_ > 1 ? ceil_div(tokens * heads_, kMergedPerTask) : 0;
  return heads_ / group_ * tokens * splits_ * ceil_div(group_, tile_);
}

// Neighbouring tasks share a key head, and neighbouring tokens choose much the same rows.
void SparseAttention::run(const Step& step, int stage, int task, uint8_t* scratch) {
  if (stage == 1) {
    merge(task, reinterpret_cast<float*>(scratch));
    return;
  }
  const int tiles = ceil_div(group_, tile_);
  const int tokens = static_cast<int>(rows_.size());
  const int first = task % tiles * tile_;
  const int segment = task / tiles % splits_;
  const int list = task / tiles / splits_;
  const Tile tile{list % tokens, list / tokens, list / tokens * group_ + first,
                  std::min(tile_, group_ - first)};
  const Workspace work(*this, scratch);
  attend(step, tile, segment, splits_ > 1 ? segment + 1 : INT32_MAX, work);
  for (int i = 0; i < tile.count; ++i) {
    float* total = work.total + i * softmax_width_;
    if (splits_ > 1) {
      std::copy_n(total, softmax_width_, partial(tile.token, segment, tile.first + i));
    } else {
      writer_.finish(rows_[tile.token], tile.first + i, total);
    }
  }
}

// Leaves the softmaxes of these segments in `work.total`.
void SparseAttention::attend(const Step& step, const Tile& tile, int first_segment, int end_segment,
                             const Workspace& work) const {
  const Kernels& kernels = query_.kernels();
  const int row = rows_[tile.token];
  writer_.start(work.total, tile.count);
  int before = 0;  // the segments of an earlier list
  for (size_t index = 0; index < sources_.size(); ++index) {
    const CachedKeys& source = *sources_[index];
    List list = list_of(index, step.position(row));
    if (list.spans > 0) list.chosen = rule_.in(*choices_, row, tile.key_head % rule_.groups) + 1;
    const int segments = ceil_div(list.most(), kSegmentTokens);
    const int first = std::max(0, first_segment - before);
    const int end = std::min(segments, end_segment - before);
    for (int i = 0; first < end && i < tile.count; ++i) {
      float* query = work.queries + i * query_.width();
      query_.read(row, tile.first + i, query);
      source.scale_query(tile.key_head, query);
      kernels.to_fixed_point_row(query, query_.width(), scale_);
    }
    for (int segment = first; segment < end; ++segment) {
      const bool is_first = before + segment == first_segment;
      float* softmax = is_first ? work.total : work.segment;
      if (!is_first) writer_.start(softmax, tile.count);
      attend_rows(step, tile, source, list, segment * kSegmentTokens, work, softmax);
      for (int i = 0; i < tile.count; ++i, softmax += softmax_width_) {
        source.scale_result(tile.key_head, softmax);
        if (is_first) continue;
        kernels.merge_softmax(softmax, softmax_width_ - kSoftmaxTail,
                              work.total + i * softmax_width_);
      }
    }
    before += segments;
  }
}

void SparseAttention::attend_rows(const Step& step, const Tile& tile, const CachedKeys& source,
                                  const List& list, int first, const Workspace& work,
                                  float* softmax) const {
  const int32_t* pages = step.table(rows_[tile.token], source.cache().pool());
  const int length = list.count();
  const auto find = [&](int start, GatheredRows& rows) {
    rows.find(source.cache(), pages, tile.key_head, std::clamp(length - start, 0, kPageTokens),
              [&](int i) { return list[start + i]; });
  };
  GatheredRows rows;
  find(first, rows);
  for (int start = first; start < std::min(length, first + kSegmentTokens); start += kPageTokens) {
    std::fill_n(work.positions, tile.count, rows.count() - 1);
    const PackedPage page = source.gather(rows, work.keys, work.values, work.copies);
    find(start + kPageTokens, rows);
    Prefetch prefetch = rows.memory();
    query_.kernels().attend({work.queries, work.positions, tile.count, page.keys, page.values, 0,
                             query_.width(), softmax_width_ - kSoftmaxTail, softmax, kPageTokens},
                            prefetch);
  }
}

void SparseAttention::merge(int task, float* total) const {
  const int end = std::min((task + 1) * kMergedPerTask, static_cast<int>(rows_.size()) * heads_);
  for (int index = task * kMergedPerTask; index < end; ++index) {
    const int token = index / heads_;
    const int head = index % heads_;
    std::copy_n(partial(token, 0, head), softmax_width_, total);
    for (int segment = 1; segment < splits_; ++segment) {
      query_.kernels().merge_softmax(partial(token, segment, head), softmax_width_ - kSoftmaxTail,
                                     total);
    }
    writer_.finish(rows_[token], head, total);
  }
}

float* SparseAttention::partial(int token, int segment, int head) const {
  return partials_->floats((token * splits_ + segment) * heads_ + head);
}

}  // namespace runtime
