#include <pybind11/native_enum.h>
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "base/error.h"
#include "bindings/module.h"
#include "onednn/matmul.h"
#include "ops/attention/attention.h"
#include "ops/cache/cache.h"
#include "ops/combine.h"
#include "ops/elementwise.h"
#include "ops/embed.h"
#include "ops/feed_forward/experts.h"
#include "ops/feed_forward/gated.h"
#include "ops/feed_forward/route.h"
#include "ops/latent/expanded_keys.h"
#include "ops/linear/adapter.h"
#include "ops/linear/grouped_linear.h"
#include "ops/linear/head_linear.h"
#include "ops/linear/linear.h"

namespace runtime {
namespace {

using Floats = std::vector<float>;
using Rows = ActivationsPtr;
// For values too many to pass as a list.
using FloatArray = py::array_t<float, py::array::c_style>;

Floats flat(const FloatArray& array) { return {array.data(), array.data() + array.size()}; }

// [page][byte], in place. The array keeps the cache alive.
py::array_t<uint8_t> view_pages(const CachePtr& cache) {
  const py::ssize_t page_bytes = cache->page_bytes();
  return py::array_t<uint8_t>({py::ssize_t{cache->pages()}, page_bytes}, cache->rows(0, 0),
                              py::cast(cache));
}

void bind_attention(py::module_& module) {
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("VALUE_STRIP") = kValueStrip;
  module.attr("PARTIALS_PER_WORKER") = Attention::kPartialsPerWorker;
  module.def("cache_bytes", Cache::bytes_for, "type"_a, "columns"_a);
  module.def("softmax_width", HeadWriter::softmax_width, "value_width"_a);
  py::class_<Lengths>(module, "Lengths")
      .def(py::init<int, int, int, int>(), "min"_a = Lengths{}.min, "max"_a = Lengths{}.max,
           "first_position"_a = 0, "end_position"_a = Lengths{}.end_position);
  py::class_<HeadPart>(module, "HeadPart")
      .def(py::init<Rows, int, int, int, Rows, Pairing, int>(), "source"_a, "offset"_a, "stride"_a,
           "width"_a, "cos_sin"_a, "pairing"_a, "turned_from"_a = 0);
  Shared<Cache>(module, "Cache")
      .def(py::init<std::shared_ptr<Arena>, CacheType, int, int, int, int, int>(), "arena"_a,
           "type"_a, "pages"_a, "heads"_a, "width"_a, "pool"_a = 0, "period"_a = 1)
      .def("copy_page", &Cache::copy_page, "source"_a, "target"_a)
      .def("pages", view_pages)
      .def(
          "set_scales",
          [](Cache& cache, const FloatArray& scales) { cache.scales().assign(flat(scales)); },
          "scales"_a);
  const Shared<KeySource> key_source(module, "KeySource");
  Shared<CachedKeys, KeySource>(module, "CachedKeys")
      .def(py::init<const Kernels&, CachePtr, int, int, int>(), "kernels"_a, "cache"_a,
           "key_width"_a, "value_column"_a, "value_width"_a);
  py::class_<EncodedLatents>(module, "EncodedLatents")
      .def(py::init<CachePtr, int, Encoding, Rows>(), "cache"_a, "width"_a, "encoding"_a, "room"_a)
      .def_static("room_width", EncodedLatents::room_width, "width"_a, "encoding"_a);
  Shared<EncodeLatents, Op>(module, "EncodeLatents")
      .def(py::init<EncodedLatents, Lengths>(), "output"_a, "lengths"_a);
  Shared<ExpandedKeys, KeySource>(module, "ExpandedKeys")
      .def(py::init<const Kernels&, CachePtr, MatrixPtr, MatrixPtr, EncodedLatents,
                    EncodedLatents>(),
           "kernels"_a, "cache"_a, "to_key"_a, "to_value"_a, "for_keys"_a, "for_values"_a)
      .def(
          "set_scales",
          [](ExpandedKeys& source, const FloatArray& keys, const FloatArray& values) {
            source.key_scales().assign(flat(keys));
            source.value_scales().assign(flat(values));
          },
          "keys"_a, "values"_a);
  Shared<RopeTable, Op>(module, "RopeTable")
      .def(py::init<Floats, Pairing, float, Rows, int>(), "frequencies"_a, "pairing"_a,
           "magnitude"_a, "output"_a, "lag"_a = 0);
  Shared<CacheWrite, Op>(module, "CacheWrite")
      .def(py::init<std::vector<HeadPart>, CachePtr>(), "parts"_a, "cache"_a);
  Shared<HeadLinear, Op>(module, "HeadLinear")
      .def(py::init<HeadPart, MatrixPtr, Lengths, Rows>(), "input"_a, "weights"_a, "lengths"_a,
           "output"_a);
  py::class_<AttentionExtras>(module, "AttentionExtras")
      .def(py::init<>())
      .def(py::init<int, Floats, Rows, int, Rows, Pairing, int>(), "window"_a, "sinks"_a, "gate"_a,
           "gate_column"_a, "cos_sin"_a, "pairing"_a, "turned_from"_a);
  Shared<Attention, Op>(module, "Attention")
      .def(py::init<std::vector<HeadPart>, int, float, std::shared_ptr<KeySource>, Lengths, Rows,
                    Rows, AttentionExtras, int>(),
           "query"_a, "heads"_a, "scale"_a, "source"_a, "lengths"_a, "partials"_a, "output"_a,
           "extras"_a = AttentionExtras{}, "content"_a = 0);
}

void bind_elementwise(py::module_& module) {
  py::native_enum<Activation>(module, "Activation", "enum.Enum")
      .value("NONE", Activation::kNone)
      .value("SILU", Activation::kSilu)
      .value("SIGMOID", Activation::kSigmoid)
      .value("SOFTPLUS", Activation::kSoftplus)
      .finalize();
  py::class_<Columns>(module, "Columns")
      .def(py::init<Rows, int, int>(), "rows"_a, "start"_a, "width"_a);
  py::class_<Product>(module, "Product")
      .def(py::init<Columns, Activation, std::optional<Columns>, Glu>(), "x"_a, "activation"_a,
           "by"_a, "glu"_a = Glu{});
  Shared<Elementwise, Op>(module, "Elementwise")
      .def(py::init<std::vector<Product>, Rows>(), "products"_a, "output"_a);
}

void bind_experts(py::module_& module) {
  py::class_<ExpertExtras>(module, "ExpertExtras")
      .def(py::init([](const FloatArray& gate_bias, const FloatArray& up_bias,
                       const FloatArray& down_bias, Glu glu) {
             return ExpertExtras{flat(gate_bias), flat(up_bias), flat(down_bias), glu};
           }),
           "gate_bias"_a, "up_bias"_a, "down_bias"_a, "glu"_a);
  py::class_<LinearTerm>(module, "LinearTerm")
      .def(py::init<Rows, MatrixPtr, Rows>(), "input"_a, "weight"_a, "gate"_a);
  Shared<LinearSum, Op>(module, "LinearSum")
      .def(py::init<std::vector<LinearTerm>, Rows>(), "terms"_a, "output"_a);
  Shared<Experts, Op>(module, "Experts")
      .def(py::init<Rows, Rows, MatrixPtr, MatrixPtr, MatrixPtr, Rows, Rows, ExpertExtras,
                    std::optional<LinearTerm>>(),
           "input"_a, "routes"_a, "gate"_a, "up"_a, "down"_a, "hidden"_a, "output"_a,
           "extras"_a = ExpertExtras{}, "shared"_a = py::none());
}

void bind_dispatch(py::module_& module) {
  module.def(
      "uses_tiles",
      [](const Kernels& kernels, const Format& format) {
        return kernels.forms[format.form].uses_tiles;
      },
      "kernels"_a, "format"_a);
  module.def("onednn_version", onednn::version);
  Shared<OneDnnMatmul>(module, "OneDnnMatmul")
      .def(py::init<const Kernels&, const Format&, int>(), "kernels"_a, "format"_a, "columns"_a)
      .def_static("handles", OneDnnMatmul::handles, "format"_a)
      .def_property_readonly("declined", &OneDnnMatmul::declined)
      .def("speedup", &OneDnnMatmul::speedup, py::call_guard<py::gil_scoped_release>())
      .def(
          "take_over",
          [](const std::shared_ptr<OneDnnMatmul>& matmul, Matrix& weight) {
            weight.use_onednn(matmul);
          },
          "weight"_a);
}

// [capacity][width], sharing the rows' memory and keeping it alive.
py::array_t<float> float_view(const Rows& rows) {
  require(rows && rows->has(Encoding::kF32), "these rows are not held as floats");
  constexpr py::ssize_t kSize = sizeof(float);
  return {{rows->capacity(), rows->width()},
          {kSize * rows->float_stride(), kSize},
          rows->floats(0),
          py::cast(rows)};
}

}  // namespace

// Python's own enums, which cannot hold a number that has no name.
void bind_enums(py::module_& module) {
  py::native_enum<Encoding>(module, "Encoding", "enum.IntEnum")
      .value("F32", Encoding::kF32)
      .value("BF16", Encoding::kBf16)
      .value("Q8", Encoding::kQ8)
      .value("Q8_ROW", Encoding::kQ8Row)
      .finalize();
  py::native_enum<RowSet>(module, "RowSet", "enum.Enum")
      .value("TOKENS", RowSet::kTokens)
      .value("OUTPUTS", RowSet::kOutputs)
      .finalize();
  py::native_enum<CacheType>(module, "CacheType", "enum.Enum")
      .value("F32", CacheType::kF32)
      .value("F16", CacheType::kF16)
      .value("Q8_0", CacheType::kQ8)
      .value("I16", CacheType::kI16)
      .value("FIXED", CacheType::kFixed)
      .finalize();
  py::native_enum<Pairing>(module, "Pairing", "enum.Enum")
      .value("ADJACENT", Pairing::kAdjacent)
      .value("HALF", Pairing::kHalf)
      .finalize();
}

void bind_ops(py::module_& module) {
  module.def("encoded_bytes", encoded_bytes, "encoding"_a, "columns"_a);
  Shared<Activations>(module, "Activations")
      .def(py::init<const Kernels&, std::shared_ptr<Arena>, int, int, RowSet,
                    const std::vector<Encoding>&>(),
           "kernels"_a, "arena"_a, "capacity"_a, "width"_a, "row_set"_a, "encodings"_a);
  py::class_<Term>(module, "Term")
      .def(py::init<Rows, float>(), "value"_a, "factor"_a)
      .def(py::init<Rows, float, Rows>(), "value"_a, "factor"_a, "gate"_a);
  py::class_<Norm>(module, "Norm")
      .def(py::init<Floats, float, int>(), "weight"_a, "eps"_a, "piece"_a = 0);
  py::native_enum<GateFunction>(module, "GateFunction", "enum.Enum")
      .value("SILU", GateFunction::kSilu)
      .value("GELU", GateFunction::kGelu)
      .value("RELU", GateFunction::kRelu)
      .finalize();
  py::class_<Glu>(module, "Glu")
      .def(py::init<float, float, float, float, float, GateFunction, bool>(), "slope"_a, "limit"_a,
           "shift"_a, "gate_cap"_a, "up_cap"_a, "function"_a, "limits_result"_a);
  py::native_enum<Scoring>(module, "Scoring", "enum.Enum")
      .value("SOFTMAX", Scoring::kSoftmax)
      .value("SIGMOID", Scoring::kSigmoid)
      .value("SQRT_SOFTPLUS", Scoring::kSqrtSoftplus)
      .finalize();
  py::class_<RoutingRule>(module, "RoutingRule")
      .def(py::init<int, Scoring, bool, float, Floats, int, int, int, Floats>(), "top_k"_a,
           "scoring"_a, "normalize"_a, "scale"_a, "bias"_a, "groups"_a, "top_groups"_a,
           "group_rank"_a, "gains"_a = Floats{});

  Shared<Op>(module, "Op").def_readwrite("tier", &Op::tier);
  module.def("float_view", float_view, "rows"_a);
  module.attr("GIVEN_TOKEN") = Embed::kGiven;
  Shared<AdapterLinear, Op>(module, "AdapterLinear")
      .def(py::init<Rows, MatrixPtr, Rows, Rows, bool>(), "input"_a, "stack"_a, "picks"_a,
           "output"_a, "adds"_a);
  Shared<Embed, Op>(module, "Embed")
      .def(py::init<std::vector<MatrixPtr>, Rows>(), "slices"_a, "output"_a);
  py::class_<RowShare>(module, "RowShare").def(py::init<int, int>(), "index"_a, "count"_a);
  Shared<Combine, Op>(module, "Combine")
      .def(py::init<std::vector<Term>, Rows, Norm, Rows, RowShare>(), "terms"_a, "sum"_a, "norm"_a,
           "output"_a, "share"_a = RowShare{});
  Shared<Gather, Op>(module, "Gather")
      .def(py::init<std::vector<Rows>, int>(), "copies"_a, "team"_a);
  Shared<Linear, Op>(module, "Linear")
      .def(py::init<Rows, MatrixPtr, Floats, Rows>(), "input"_a, "weight"_a, "bias"_a, "output"_a)
      .def(py::init<Rows, MatrixPtr, Floats, int, float, float>(), "input"_a, "weight"_a, "bias"_a,
           "first_column"_a, "scale"_a, "cap"_a = 0);
  Shared<GatedActivation, Op>(module, "GatedActivation")
      .def(py::init<Rows, MatrixPtr, Floats, MatrixPtr, Floats, Rows, Glu>(), "input"_a, "gate"_a,
           "gate_bias"_a, "up"_a, "up_bias"_a, "output"_a, "glu"_a = Glu{});
  Shared<GroupedLinear, Op>(module, "GroupedLinear")
      .def(py::init<Rows, MatrixPtr, Rows>(), "input"_a, "weights"_a, "output"_a);
  Shared<Route, Op>(module, "Route")
      .def(py::init<Rows, RoutingRule, Rows, Rows>(), "logits"_a, "rule"_a, "output"_a,
           "picks"_a = py::none());
  bind_elementwise(module);
  bind_experts(module);
  bind_attention(module);
  bind_recurrent(module);
  bind_streams(module);
  bind_dispatch(module);
}

}  // namespace runtime
