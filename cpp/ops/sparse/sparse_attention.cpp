#include "ops/sparse/sparse_attention.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/error.h"

namespace runtime {
namespace {

const KeySource& first_source(const std::vector<std::shared_ptr<CachedKeys>>& sources) {
  require(!sources.empty() && sources.size() <= 2 && sources.front() && sources.back(),
          "attention needs one cache or two");
  return *sources.front();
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

SparseAttention::SparseAttention(std::vector<HeadPart> query, int heads, float scale,
                                 std::vector<std::shared_ptr<CachedKeys>> sources,
                                 ActivationsPtr choices, ChoiceRule rule, int first_position,
                                 ActivationsPtr partials, ActivationsPtr output,
                                 AttentionExtras extras, int content, int block)
    : TiledAttention(std::move(query), heads, scale, first_source(sources), std::move(partials),
                     std::move(output), std::move(extras), content),
      sources_(std::move(sources)),
      choices_(std::move(choices)),
      rule_(rule),
      first_position_(first_position),
      block_(block) {
  const CachedKeys& first = *sources_.front();
  const Cache& last = sources_.back()->cache();
  const bool has_window = writer_.window() < HeadWriter::kNoWindow;
  require(block == 0 || (block > 0 && !choices_ && sources_.size() == 2 && last.period() == 1),
          "a block needs a cache of its own, and no indexer");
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

bool SparseAttention::lists_jobs_like(const TiledAttention& other) const {
  const auto lists = [](const SparseAttention& op) {
    return std::tuple(op.first_position_, op.sources_.size(), op.sources_.back()->cache().period(),
                      op.choices_ != nullptr, op.rule_.dense_length(), op.rule_.top_k, op.block_);
  };
  const auto* twin = dynamic_cast<const SparseAttention*>(&other);
  return twin != nullptr && lists(*twin) == lists(*this);
}

size_t SparseAttention::source_scratch_bytes() const {
  return std::max(sources_.front()->scratch_bytes(), sources_.back()->scratch_bytes());
}

SparseAttention::List SparseAttention::list_of(size_t source, int row, int position) const {
  if (block_ > 0) {
    const int start = position - row % block_;
    if (source == 0) return {0, 1, std::max(0, start - writer_.window()), start};
    return {0, 1, start, start + block_};
  }
  const int period = sources_[source]->cache().period();
  const int end = (position + 1) / period;
  if (!choices_ || source + 1 < sources_.size() || position < rule_.dense_length())
    return {0, 1, source == 0 ? std::max(0, end - writer_.window()) : 0, end};
  const int span_rows = rule_.block * rule_.period / period;
  return {rule_.top_k, span_rows, rule_.spans(position) * span_rows, end};
}

void SparseAttention::list_jobs(const Step& step, std::vector<AttentionJob>& jobs) const {
  if (choices_) choices_->rows_in(step);
  for (const auto& source : sources_) source->cache().check_pages(step);
  for (const Sequence& sequence : step.sequences())
    require(block_ == 0 || sequence.length == block_, "a sequence's rows are not one block");
  for (int row = 0; row < step.rows(); ++row) {
    const int position = step.position(row);
    if (position < first_position_) continue;
    const int first = list_of(0, row, position).most();
    const int second = sources_.size() > 1 ? list_of(1, row, position).most() : 0;
    jobs.push_back({{row, 1, position, nullptr},
                    kSecondList - ceil_div(first, kPageTokens),
                    kSecondList + ceil_div(second, kPageTokens),
                    AttentionJob::share_of_last_page(second > 0 ? second : first)});
  }
}

SparseAttention::Part SparseAttention::part_of(const AttentionJob& job, size_t source,
                                               int first_page, int end_page) {
  if (source == 0) return {job.first_page, first_page, std::min(end_page, kSecondList)};
  return {kSecondList, std::max(first_page, kSecondList), end_page};
}

void SparseAttention::attend(const Step& step, const Tile& tile, int first_page, int end_page,
                             Workspace& work) const {
  float* softmaxes = work.softmaxes;
  for (size_t index = 0; index < sources_.size(); ++index) {
    const Part part = part_of(*tile.job, index, first_page, end_page);
    if (part.first >= part.end) continue;
    attend_list(step, tile, index, part, softmaxes, work);
    if (softmaxes != work.softmaxes) {
      query_.kernels().merge_softmaxes(work.softmaxes, softmaxes, tile.count,
                                       softmax_width_ - kSoftmaxTail, work.softmaxes);
    }
    softmaxes += ptrdiff_t{tile.count} * softmax_width_;
  }
}

void SparseAttention::attend_list(const Step& step, const Tile& tile, size_t index,
                                  const Part& part, float* softmaxes, Workspace& work) const {
  const CachedKeys& source = *sources_[index];
  const int row = tile.job->sequence.first_row;
  List list = list_of(index, row, step.position(row));
  if (list.spans > 0) list.chosen = rule_.in(*choices_, row, tile.key_head % rule_.groups) + 1;
  const int length = list.count();
  const int32_t* pages = step.table(row, source.cache().pool());
  GatheredRows rows;
  const auto find = [&](int number) {
    const int start = (number - part.origin) * kPageTokens;
    rows.find(source.cache(), pages, tile.key_head, std::clamp(length - start, 0, kPageTokens),
              [&](int i) { return list[start + i]; });
  };
  read_queries(tile, source, work);
  std::fill_n(work.positions, tile.count, length - 1);
  find(part.first);
  PendingSubtrees pending;
  for (int number = part.first; number < part.end; ++number) {
    const PackedPage page = source.gather(rows, tile.count, work.keys, work.values, work.scratch);
    find(number + 1);
    Prefetch prefetch = rows.memory();
    const Leaf leaf{number, (number - part.origin) * kPageTokens, number + 1 == part.end};
    attend_page(tile, page, leaf, HeadWriter::kNoWindow, pending, softmaxes, work, prefetch);
  }
  scale_results(tile, source, softmaxes);
}

Cost SparseAttention::attend_cost(const Tile& tile, int first_page, int end_page) const {
  Cost total;
  for (size_t index = 0; index < sources_.size(); ++index) {
    const auto [origin, first, end] = part_of(*tile.job, index, first_page, end_page);
    if (first >= end) continue;
    const int most = list_of(index, tile.job->sequence.first_row, tile.job->sequence.past).most();
    const int keys = std::min(most, (end - origin) * kPageTokens) - (first - origin) * kPageTokens;
    total += sources_[index]->pack_cost(keys, tile.count) +
             sources_[index]->attend_cost(keys, tile.count);
  }
  return total;
}

}  // namespace runtime
