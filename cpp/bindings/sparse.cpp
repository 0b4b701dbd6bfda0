#include <pybind11/stl.h>

#include "bindings/module.h"
#include "ops/sparse/compress.h"
#include "ops/sparse/layer_norm.h"
#include "ops/sparse/select.h"
#include "ops/sparse/sparse_attention.h"

namespace runtime {

void bind_sparse(py::module_& module) {
  using Floats = std::vector<float>;
  using Rows = ActivationsPtr;
  using Keys = std::shared_ptr<CachedKeys>;

  module.attr("SEGMENT_TOKENS") = kSegmentTokens;
  py::class_<ChoiceRule>(module, "ChoiceRule")
      .def(py::init<int, int, int, int, int>(), "top_k"_a = 1, "period"_a = 1, "block"_a = 1,
           "local"_a = 0, "groups"_a = 1)
      .def_property_readonly("width", &ChoiceRule::width);
  py::class_<KeyShare>(module, "KeyShare").def(py::init<int, int>(), "index"_a, "count"_a);
  py::class_<Candidates>(module, "Candidates")
      .def(py::init<Rows, ChoiceRule>(), "choices"_a, "rule"_a);
  Shared<Select, Op>(module, "Select")
      .def(py::init<HeadPart, int, std::optional<Columns>, bool, Keys, ChoiceRule, KeyShare, Rows,
                    Rows, std::optional<Candidates>>(),
           "query"_a, "heads"_a, "weights"_a, "relu"_a, "keys"_a, "rule"_a, "share"_a, "ranks"_a,
           "output"_a, "within"_a = std::nullopt);
  Shared<MergeChoices, Op>(module, "MergeChoices")
      .def(py::init<std::vector<Rows>, ChoiceRule, Rows>(), "shares"_a, "rule"_a, "output"_a);
  Shared<SparseAttention, Op>(module, "SparseAttention")
      .def(py::init<std::vector<HeadPart>, int, float, std::vector<Keys>, Rows, ChoiceRule, int,
                    Rows, Rows, AttentionExtras, int, int>(),
           "query"_a, "heads"_a, "scale"_a, "sources"_a, "choices"_a, "rule"_a, "first_position"_a,
           "partials"_a, "output"_a, "extras"_a = AttentionExtras{}, "content"_a = 0,
           "block"_a = 0);
  Shared<Compress, Op>(module, "Compress")
      .def(py::init<CachePtr, int, int, Floats, Rows>(), "raw"_a, "period"_a, "runs"_a, "bias"_a,
           "output"_a);
  Shared<LayerNorm, Op>(module, "LayerNorm")
      .def(py::init<Rows, Floats, Floats, float, Rows>(), "input"_a, "weight"_a, "bias"_a, "eps"_a,
           "output"_a);
}

}  // namespace runtime
