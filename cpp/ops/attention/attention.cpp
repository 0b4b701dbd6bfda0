#include "ops/attention/attention.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace runtime {
namespace {

const KeySource& present(const std::shared_ptr<KeySource>& source) {
  require(source != nullptr, "attention needs keys");
  return *source;
}

}  // namespace

Attention::Attention(std::vector<HeadPart> query, int heads, float scale,
                     std::shared_ptr<KeySource> source, Lengths lengths, ActivationsPtr partials,
                     ActivationsPtr output, AttentionExtras extras, int content)
    : TiledAttention(std::move(query), heads, scale, present(source), std::move(partials),
                     std::move(output), std::move(extras), content),
      source_(std::move(source)),
      lengths_(lengths) {}

bool Attention::lists_jobs_like(const TiledAttention& other) const {
  const auto* twin = dynamic_cast<const Attention*>(&other);
  return twin != nullptr && twin->lengths_ == lengths_;
}

void Attention::list_jobs(const Step& step, std::vector<AttentionJob>& jobs) const {
  source_->cache().check_pages(step);
  for (const Sequence& whole : step.sequences()) {
    Sequence sequence = lengths_.part_of(whole);
    if (sequence.length == 0) continue;
    sequence.pages = step.pages(sequence, source_->cache().pool());
    const int end = sequence.past + sequence.length;
    jobs.push_back({sequence, first_key(sequence.past) / kPageTokens, ceil_div(end, kPageTokens),
                    AttentionJob::share_of_last_page(end)});
  }
}

void Attention::attend(const Step& /*step*/, const Tile& tile, int first_page, int end_page,
                       Workspace& work) const {
  for (int i = 0; i < tile.count; ++i) work.positions[i] = position(tile, i);
  const int end = position(tile, tile.count - 1) + 1;
  first_page = std::max(first_page, first_key(position(tile, 0)) / kPageTokens);
  end_page = std::min(end_page, ceil_div(end, kPageTokens));
  if (first_page >= end_page) {
    writer_.start(work.softmaxes, tile.count);
    return;
  }
  read_queries(tile, *source_, work);

  const int32_t* pages = tile.job->sequence.pages;
  PendingSubtrees pending;
  for (int number = first_page; number < end_page; ++number) {
    const int count = std::min(kPageTokens, end - number * kPageTokens);
    Prefetch prefetch = (number + 1) * kPageTokens < end
                            ? source_->memory_of(pages[number + 1], tile.key_head)
                            : source_->memory_of(pages[first_page], tile.key_head + 1);
    const PackedPage page = source_->pack({pages[number], tile.key_head, count, tile.count},
                                          work.keys, work.values, work.scratch, prefetch);
    attend_page(tile, page, {number, number * kPageTokens, number + 1 == end_page},
                writer_.window(), pending, work.softmaxes, work, prefetch);
  }
  scale_results(tile, *source_, work.softmaxes);
}

Cost Attention::attend_cost(const Tile& tile, int first_page, int end_page) const {
  const auto keys_for = [&](int i) {
    const int first = std::max(first_page * kPageTokens, first_key(position(tile, i)));
    return std::max(0, std::min(end_page * kPageTokens, position(tile, i) + 1) - first);
  };
  return source_->pack_cost(keys_for(tile.count - 1), tile.count) +
         source_->attend_cost(keys_for(tile.count / 2), tile.count);
}

}  // namespace runtime
