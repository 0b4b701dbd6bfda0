#include "ops/sparse/select.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>
#include <utility>

#include "base/error.h"
#include "ops/linear/tiling.h"

namespace runtime {
namespace {

constexpr int kQueriesPerTile = 512;  // which stay in the second-level cache
constexpr int kChoicesPerTile = 64;
constexpr int kSampling = 8;  // keys for each that is sampled
constexpr int kPiecesPerPage = kPageTokens / kScoredKeys;
constexpr int kPiecesPerRun = 64;  // with fewer, reading the queries is much of a task
constexpr int kMinPieces = 2;      // and with fewer than these, nearly all
// In units of one query's scores for a page: to fetch a page, and to read a query.
constexpr double kFetchTime = 16;
constexpr double kQueryTime = 0.5;

// The chosen spans that end after `key`.
std::span<const int32_t> spans_from(const Candidates& within, int row, int key) {
  const int32_t* choice = within.rule.in(*within.choices, row, 0);
  const std::span spans(choice + 1, std::clamp(choice[0], 0, within.rule.top_k));
  return {std::ranges::lower_bound(spans, key / within.rule.block), spans.end()};
}

}  // namespace

int Candidates::next(int row, int position, int key) const {
  if (position < rule.dense_length()) return key;
  const auto spans = spans_from(*this, row, key);
  return spans.empty() ? INT32_MAX : std::max(key, spans.front() * rule.block);
}

void Candidates::mask(int row, int position, int first_key, int32_t* ranks) const {
  if (position < rule.dense_length()) return;
  int done = 0;
  for (const int64_t span : spans_from(*this, row, first_key)) {
    const int64_t start = span * rule.block - first_key;
    if (start >= kPageTokens) break;
    if (start > done) std::fill(ranks + done, ranks + start, INT32_MIN);
    done = static_cast<int>(std::clamp<int64_t>(start + rule.block, done, kPageTokens));
  }
  std::fill(ranks + done, ranks + kPageTokens, INT32_MIN);
}

// Makes one group's choice for one token, from the ranks of its keys in order.
class Select::Chooser {
 public:
  Chooser() = default;
  // `choice` counts the groups of the job's tokens.
  Chooser(const Select& op, const Job& job, int choice, int32_t* room, int32_t bound = INT32_MIN)
      : op_(&op), best_(op.query_.kernels(), op.rule_.top_k, room, bound) {
    const ChoiceRule& rule = op.rule_;
    const int token = choice / rule.groups;
    const int position = job.sequence.past + token;
    spans_ = rule.spans(position);
    end_ = std::min(rule.keys(position), (spans_ - rule.local) * rule.block);
    target_ = rule.in(*op.output_, job.sequence.first_row + token, choice % rule.groups);
  }

  void take(const int32_t* ranks, int first, int count) {
    const int block = op_->rule_.block;
    const int end = std::min(first + count, end_);
    if (block == 1) {
      best_.offer(ranks, end - first, first);
      return;
    }
    for (int key = first; key < end;) {
      const int span = key / block;
      const int stop = std::min(end, (span + 1) * block);
      const int32_t rank = op_->query_.kernels().highest_rank(ranks + key - first, stop - key);
      open_rank_ = key % block == 0 ? rank : std::max(open_rank_, rank);
      if (stop % block == 0 || stop == end_) best_.offer(&open_rank_, 1, span);
      key = stop;
    }
  }

  bool is_full() const { return best_.is_full(); }
  void finish() {
    const int32_t highest = INT32_MAX;
    const int local = op_->share_.index + 1 == op_->share_.count ? op_->rule_.local : 0;
    for (int span = spans_ - local; span < spans_; ++span) best_.offer(&highest, 1, span);
    best_.write(target_);
  }

 private:
  const Select* op_ = nullptr;
  TopK best_;
  int spans_ = 0;
  int end_ = 0;            // of the keys whose scores matter
  int32_t open_rank_ = 0;  // of the span whose keys are coming
  int32_t* target_ = nullptr;
};

struct Select::Workspace : ScratchLayout {
  float *queries, *keys;
  uint8_t* copies;
  int32_t *ranks, *best;

  Workspace(const Select& op, uint8_t* scratch) : ScratchLayout(scratch) {
    const size_t width = op.query_.width();
    const size_t choices = op.max_tile_ * op.rule_.groups;
    queries = take<float>(width * op.max_tile_ * op.heads_);
    keys = take<float>(width * kPageTokens);
    copies = take<uint8_t>(op.keys_->scratch_bytes());
    ranks = take<int32_t>(choices * kPageTokens);
    best = take<int32_t>(choices * TopK::room(op.rule_.top_k));
  }
};

Select::Select(const HeadPart& query, int heads, std::optional<Columns> weights, bool relu,
               std::shared_ptr<CachedKeys> keys, ChoiceRule rule, KeyShare share,
               ActivationsPtr ranks, ActivationsPtr output, std::optional<Candidates> within)
    : query_({query}, heads),
      heads_(heads),
      weights_(std::move(weights)),
      relu_(relu),
      keys_(std::move(keys)),
      rule_(rule),
      share_(share),
      ranks_(std::move(ranks)),
      output_(std::move(output)),
      within_(std::move(within)) {
  rule_.check(output_);
  require_rows(ranks_, kSegmentTokens);
  require(keys_ && keys_->heads() == 1 && keys_->key_width() == query_.width() &&
              keys_->cache().period() == rule_.period,
          "the cache does not hold this indexer's keys");
  require(heads % rule_.groups == 0, "an indexer's heads do not divide into its groups");
  require(share.index >= 0 && share.index < share.count, "a share of the keys is out of range");
  if (weights_) {
    const auto& [rows, start, width] = *weights_;
    require(rows && rows->has(Encoding::kF32) && rows->row_set() == RowSet::kTokens &&
                width == heads && start >= 0 && start <= rows->width() - width,
            "an indexer needs a weight for each head");
  }
  if (within_) {
    const ChoiceRule& outer = within_->rule;
    outer.check(within_->choices);
    require(outer.period == rule_.period && outer.groups == 1 && rule_.groups == 1 &&
                rule_.block == 1 && (outer.top_k - 1) * outer.block + 1 >= rule_.top_k,
            "the candidates do not fit the indexer");
  }
  max_tile_ = std::clamp(kQueriesPerTile / heads, 1, kChoicesPerTile / rule_.groups);
}

size_t Select::scratch_bytes() const { return Workspace(*this, nullptr).bytes(); }

void Select::prepare(const Step& step, int workers) {
  query_.check_rows(step);
  keys_->cache().check_pages(step);
  output_->rows_in(step);
  if (weights_) weights_->rows->rows_in(step);
  if (within_) within_->choices->rows_in(step);

  jobs_.clear();
  int tokens = 0;
  for (const Sequence& whole : step.sequences()) {
    Sequence part = Lengths{.first_position = rule_.dense_length()}.part_of(whole);
    if (part.length == 0) continue;
    part.pages = step.pages(whole, keys_->cache().pool());
    const int keys = rule_.keys(part.past + part.length - 1);
    const int unit = std::lcm(rule_.block, kPageTokens);
    const auto edge = [&](int64_t share) {
      return static_cast<int>(ceil_div(keys, unit) * share / share_.count * unit);
    };
    jobs_.push_back(
        {part, edge(share_.index), std::min(keys, edge(share_.index + 1)), 0, 0, 1, 0, {}});
    tokens += part.length;
  }

  const int wanted = kTasksPerWorker * workers;
  int64_t used = 0;
  tasks_[0] = tasks_[1] = 0;
  for (Job& job : jobs_) {
    const int choices = job.sequence.length * rule_.groups;
    const int segments = ceil_div(job.end_key - job.first_key, kSegmentTokens);
    const int64_t needed = int64_t{choices} * segments;
    job.tile = std::clamp(tokens / wanted, 1, max_tile_);
    if (tokens < wanted && job.pieces() >= 2 * kMinPieces && used + needed <= ranks_->capacity()) {
      split_keys(job, std::max(1, workers * job.sequence.length / tokens));
      job.segments = segments;
      job.first_rank = static_cast<int>(std::exchange(used, used + needed));
    }
    std::ranges::copy(tasks_, job.first_task);
    tasks_[0] += ceil_div(job.sequence.length, job.tile) * job.runs;
    if (job.segments > 0) tasks_[1] += choices;
  }
}

// Takes the tile with which these workers end soonest. A few long runs for each token are often
// more even than many short ones for all.
void Select::split_keys(Job& job, int workers) const {
  const int tokens = job.sequence.length;
  const int pieces = job.pieces();
  const double pack_time = keys_->pack_time().whole + kFetchTime / 8;  // a fetch is not all hidden
  double best = std::numeric_limits<double>::max();
  for (int widest = std::min(tokens, max_tile_); widest > 0; --widest) {
    const int tiles = ceil_div(tokens, widest);
    const int tile = ceil_div(tokens, tiles);
    const int rounds = std::clamp(pieces * tiles / workers / kPiecesPerRun, 1, kTasksPerWorker);
    const int runs =
        std::clamp(rounds * workers / std::gcd(tiles, rounds * workers), 1, pieces / kMinPieces);
    const double page_time = std::max(tile * heads_ + pack_time, kFetchTime);
    const double task_time =
        ceil_div(pieces, runs) * page_time / kPiecesPerPage + tile * heads_ * kQueryTime;
    if (const double time = ceil_div(tiles * runs, workers) * task_time; time < best) {
      best = time;
      job.tile = tile;
      job.runs = runs;
    }
  }
}

void Select::run(const Step& /*step*/, int stage, int task, uint8_t* scratch) {
  const Job& job = job_of(jobs_, stage, task);
  const Workspace work(*this, scratch);
  task -= job.first_task[stage];
  if (stage == 1) {
    choose(job, task, work);
    return;
  }
  const int token = task / job.runs * job.tile;
  const int tokens = std::min(job.tile, job.sequence.length - token);
  if (job.segments > 0) {
    score_run(job, token, tokens, task % job.runs, work);
  } else {
    score_and_choose(job, token, tokens, work);
  }
}

// The first key from `first` on of a page in which one of the tokens has a candidate.
int Select::next_page(const Job& job, int token, int tokens, int first) const {
  if (!within_) return first;
  int key = INT32_MAX;
  for (int i = token; i < token + tokens; ++i)
    key = std::min(key, within_->next(job.sequence.first_row + i, job.sequence.past + i, first));
  return std::max(first, key - key % kPageTokens);
}

// Calls `take(choice, ranks, first key, count)` for each group of each token, a page at a time.
template <class Take>
void Select::score(const Job& job, int token, int tokens, int first_key, int end_key,
                   const Workspace& work, Take take) const {
  const Kernels& kernels = query_.kernels();
  float* query = work.queries;
  for (int i = 0; i < tokens * heads_; ++i, query += query_.width()) {
    const int row = job.sequence.first_row + token + i / heads_;
    const float weight = weights_ ? weights_->rows->floats(row)[weights_->start + i % heads_] : 1;
    query_.read(row, i % heads_, query);
    keys_->scale_query(0, query);
    kernels.to_fixed_point_row(query, query_.width(), weight);
  }

  const bool has_pages = keys_->cache().type() == CacheType::kFixed;
  GatheredRows rows;
  end_key = std::min(end_key, rule_.keys(job.sequence.past + token + tokens - 1));
  const auto count_from = [end_key](int first) {
    return std::clamp(end_key - first, 0, kPageTokens - first % kPageTokens);
  };
  // Readies the keys from `first`, and says where they lie.
  const auto find = [&](int first) -> Prefetch {
    const int count = count_from(first);
    if (count == 0) return {};
    if (has_pages) return keys_->memory_of(job.sequence.pages[first / kPageTokens], 0);
    rows.find(keys_->cache(), job.sequence.pages, 0, count, [first](int i) { return first + i; });
    return rows.memory();
  };
  int wanted = next_page(job, token, tokens, first_key);
  Prefetch next = find(wanted);
  for (int first = first_key, count = 0; first < end_key; first += count) {
    count = count_from(first);
    if (first == wanted) {
      const float* keys =
          has_pages ? reinterpret_cast<const float*>(next.next) + first % kPageTokens
                    : keys_->gather(rows, tokens * heads_, work.keys, nullptr, work.copies).keys;
      wanted = next_page(job, token, tokens, first + count);
      Prefetch prefetch = next = find(wanted);
      kernels.score_keys({work.queries, tokens * heads_, heads_ / rule_.groups, keys, count,
                          query_.width(), relu_, work.ranks},
                         prefetch);
    }
    for (int i = 0; i < tokens * rule_.groups; ++i) {
      int32_t* ranks = work.ranks + i * kPageTokens;
      if (within_) {
        within_->mask(job.sequence.first_row + token + i, job.sequence.past + token + i, first,
                      ranks);
      }
      take(i, ranks, first, count);
    }
  }
}

void Select::score_and_choose(const Job& job, int token, int tokens, const Workspace& work) const {
  std::array<Chooser, kChoicesPerTile> choosers;
  const int count = tokens * rule_.groups;
  for (int i = 0; i < count; ++i) {
    choosers[i] =
        Chooser(*this, job, token * rule_.groups + i, work.best + i * TopK::room(rule_.top_k));
  }
  score(
      job, token, tokens, job.first_key, job.end_key, work,
      [&](int i, const int32_t* ranks, int key, int keys) { choosers[i].take(ranks, key, keys); });
  for (int i = 0; i < count; ++i) choosers[i].finish();
}

void Select::score_run(const Job& job, int token, int tokens, int run,
                       const Workspace& work) const {
  score(job, token, tokens, job.start_of(run), job.start_of(run + 1), work,
        [&](int i, const int32_t* ranks, int key, int keys) {
          std::copy_n(ranks, keys, ranks_from(job, token * rule_.groups + i, key));
        });
}

bool Select::samples(const Job& job) const {
  return rule_.block == 1 && rule_.top_k >= kSampling * kSampling &&
         job.end_key - job.first_key >= 6 * int64_t{rule_.top_k};
}

// A rank that a few more than top_k keys are likely to pass, judged by a sample.
int32_t Select::likely_bound(const Job& job, int choice, const Workspace& work) const {
  const int expected = rule_.top_k / kSampling;
  const int wanted = expected + static_cast<int>(3 * std::sqrt(expected));
  const int end = std::min(job.end_key, rule_.keys(job.sequence.past + choice / rule_.groups));
  constexpr int kTaken = kSegmentTokens / kSampling;
  TopK best(query_.kernels(), wanted, work.best);
  for (int key = job.first_key; key + kTaken <= end; key += kSegmentTokens)
    best.offer(ranks_from(job, choice, key), kTaken, key);
  return best.bound();
}

// A bound spares most keys being noted. If it proves too high, the choice is made again without.
void Select::choose(const Job& job, int choice, const Workspace& work) const {
  for (int32_t bound = samples(job) ? likely_bound(job, choice, work) : INT32_MIN;;
       bound = INT32_MIN) {
    Chooser chooser(*this, job, choice, work.best, bound);
    for (int key = job.first_key; key < job.end_key; key += kPageTokens)
      chooser.take(ranks_from(job, choice, key), key, std::min(kPageTokens, job.end_key - key));
    if (chooser.is_full() || bound == INT32_MIN) {
      chooser.finish();
      return;
    }
  }
}

int32_t* Select::ranks_from(const Job& job, int choice, int key) const {
  const int index = key - job.first_key;
  float* row = ranks_->floats(job.first_rank + choice * job.segments + index / kSegmentTokens);
  return reinterpret_cast<int32_t*>(row) + index % kSegmentTokens;
}

Cost Select::cost(const Step& /*step*/, int stage, int task) const {
  const Job& job = job_of(jobs_, stage, task);
  const Cost choosing =
      TopK::cost(rule_.top_k, std::max(0, job.end_key - job.first_key), stage == 1 && samples(job));
  if (stage == 1) return choosing + Cost::of_floats(job.end_key - job.first_key);
  const int run = (task - job.first_task[0]) % job.runs;
  const int token = (task - job.first_task[0]) / job.runs * job.tile;
  const int tokens = std::min(job.tile, job.sequence.length - token);
  const double keys = std::max(0, job.start_of(run + 1) - job.start_of(run));
  const double bytes = keys * static_cast<double>(keys_->cache().row_bytes());
  const int tiles = ceil_div(job.sequence.length, job.tile);  // which find each other's in a cache
  const Cost scoring = Cost{.memory_bytes = bytes / tiles,
                            .shared_bytes = bytes - bytes / tiles,
                            .int16_macs = keys * tokens * heads_ * query_.width()} +
                       Cost::of_floats(tokens * heads_ * query_.width());
  return job.segments > 0 ? scoring : scoring + choosing * (tokens * rule_.groups);
}

}  // namespace runtime
