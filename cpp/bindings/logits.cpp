// The sampler's one pass over the vocabulary. A step leaves the caches cold, and then each numpy
// call costs more than this whole loop.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <utility>
#include <vector>

#include "base/error.h"
#include "bindings/module.h"

namespace runtime {
namespace {

using Best = std::pair<std::vector<int>, std::vector<float>>;

// Keeps the ids of the `count` highest logits and their ties, in order. Returns the lowest kept.
float thin_out(const float* logits, size_t count, std::vector<int>& ids) {
  std::vector<float> ranked(ids.size());
  std::ranges::transform(ids, ranked.begin(), [&](int id) { return logits[id]; });
  std::ranges::nth_element(ranked, ranked.begin() + count - 1, std::greater());
  const float least = ranked[count - 1];
  std::erase_if(ids, [&](int id) { return logits[id] < least; });
  return least;
}

Best best_logits(const py::array_t<float, py::array::c_style | py::array::forcecast>& row,
                 size_t count) {
  require(count > 0 && row.size() <= std::numeric_limits<int>::max(), "a count is out of range");
  const float* logits = row.data();
  const auto size = static_cast<int>(row.size());
  std::vector<int> ids;
  float least = std::numeric_limits<float>::lowest();
  size_t room = 2 * std::min<size_t>(count, size);
  for (int id = 0; id < size; ++id) {
    if (logits[id] < least) [[likely]]
      continue;
    if (std::isnan(logits[id])) return {{id}, {logits[id]}};
    ids.push_back(id);
    if (ids.size() < room) continue;
    least = thin_out(logits, count, ids);
    room = 2 * ids.size();
  }
  if (ids.size() > count) thin_out(logits, count, ids);
  std::vector<float> values(ids.size());
  std::ranges::transform(ids, values.begin(), [&](int id) { return logits[id]; });
  return {std::move(ids), std::move(values)};
}

}  // namespace

void bind_logits(py::module_& module) { module.def("best_logits", best_logits); }

}  // namespace runtime
