// The sampler's pass over the vocabulary, and its filters for a few tokens. A step leaves the
// caches cold, and then each numpy call costs more than all of this.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/error.h"
#include "bindings/module.h"

namespace runtime {
namespace {

using Row = py::array_t<float, py::array::c_style | py::array::forcecast>;
using Best = std::pair<std::vector<int>, std::vector<float>>;

constexpr int kRun = 64;  // logits that are passed over together when their peak is too low
constexpr float kLowest = std::numeric_limits<float>::lowest();

// The highest of a run's logits, or infinity if one is a NaN.
float peak_of(const float* logits) {
  using Floats = float __attribute__((vector_size(16)));
  Floats peaks[2] = {kLowest - Floats{}, kLowest - Floats{}};
  Floats sum{};  // of values no higher than 0, so only a NaN makes it one
#pragma GCC unroll 16
  for (int i = 0; i < kRun; i += 4) {
    const auto x = load_unaligned<Floats>(logits + i);
    Floats& peak = peaks[i / 4 % 2];
    peak = x > peak ? x : peak;
    sum += Floats{} < x ? Floats{} : x;
  }
  if (std::isnan(sum[0] + sum[1] + sum[2] + sum[3])) return std::numeric_limits<float>::infinity();
  const Floats both = peaks[0] > peaks[1] ? peaks[0] : peaks[1];
  return std::max(std::max(both[0], both[1]), std::max(both[2], both[3]));
}

float nth_highest(std::vector<float> values, size_t count) {
  if (values.size() < count) return kLowest;
  std::ranges::nth_element(values, values.begin() + count - 1, std::greater());
  return values[count - 1];
}

// The `count` highest logits and their ties, by rising id; or the first NaN.
Best best_logits(const Row& row, size_t count) {
  require(count > 0 && row.size() <= std::numeric_limits<int>::max(), "a count is out of range");
  const float* logits = row.data();
  const ptrdiff_t size = row.size();
  std::vector<float> peaks(size / kRun);
  for (size_t run = 0; run < peaks.size(); ++run) peaks[run] = peak_of(logits + run * kRun);
  // At least `count` logits reach this, so none below it is wanted.
  const float floor = nth_highest(peaks, count);

  std::vector<int> ids;
  std::vector<float> values;
  for (ptrdiff_t first = 0; first < size; first += kRun) {
    if (first + kRun <= size && peaks[first / kRun] < floor) continue;
    for (ptrdiff_t id = first; id < std::min(first + kRun, size); ++id) {
      if (logits[id] < floor) continue;
      if (std::isnan(logits[id])) return {{static_cast<int>(id)}, {logits[id]}};
      ids.push_back(static_cast<int>(id));
      values.push_back(logits[id]);
    }
  }
  const float least = nth_highest(values, count);
  std::erase_if(ids, [&](int id) { return logits[id] < least; });
  std::erase_if(values, [&](float value) { return value < least; });
  return {std::move(ids), std::move(values)};
}

// What top-p and min-p leave of the `count` highest logits, with weights relative to the best one.
// Nothing, if that is not finite.
std::pair<std::vector<int>, std::vector<double>> likely_tokens(const Row& row, size_t count,
                                                               double temperature, double top_p,
                                                               double min_p) {
  const auto [ids, values] = best_logits(row, count);
  if (ids.empty()) return {};
  const double best = std::ranges::max(values);
  if (!std::isfinite(best)) return {};
  std::vector<double> weights(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) weights[i] = std::exp((values[i] - best) / temperature);

  std::vector<double> ranked = weights;
  std::ranges::sort(ranked, std::greater());
  const double wanted = top_p * std::accumulate(ranked.begin(), ranked.end(), 0.0);
  size_t edge = 0;
  for (double sum = ranked[0]; sum < wanted && edge + 1 < ranked.size();) sum += ranked[++edge];
  const double least = std::max(min_p, ranked[edge]);

  std::vector<int> kept;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (weights[i] >= least) kept.push_back(ids[i]);
  }
  std::erase_if(weights, [&](double weight) { return weight < least; });
  return {std::move(kept), std::move(weights)};
}

}  // namespace

void bind_logits(py::module_& module) {
  module.def("best_logits", best_logits, "logits"_a, "count"_a);
  module.def("likely_tokens", likely_tokens, "logits"_a, "count"_a, "temperature"_a, "top_p"_a,
             "min_p"_a);
}

}  // namespace runtime
