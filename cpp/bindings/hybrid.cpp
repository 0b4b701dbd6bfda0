// What the hybrid back end needs besides the CPU's own parts: packed bytes and the expert queue.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>
#include <pybind11/typing.h>

#include <chrono>
#include <optional>
#include <utility>

#include "base/error.h"
#include "bindings/module.h"
#include "program/expert_queue.h"
#include "quant/matrix.h"

namespace runtime {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

template <class T>
std::span<T> span_of(Array<T>& array) {
  return {array.mutable_data(), static_cast<size_t>(array.size())};
}

// Each field of the format's Form under its own name, and the sizes that follow from them.
py::typing::Dict<py::str, int> form_of(const Format& format) {
  const Form& form = forms::kAll[format.form];
  const auto number = [](auto value) { return static_cast<int>(value); };
  return py::dict("coding"_a = number(form.coding), "bits"_a = form.bits, "zero"_a = form.zero,
                  "superblock"_a = form.superblock, "group"_a = form.group,
                  "scale"_a = number(form.scale), "multiplier"_a = number(form.multiplier),
                  "multiplier_bits"_a = form.multiplier_bits, "step"_a = form.step,
                  "offset"_a = form.offset, "divisor"_a = form.divisor,
                  "minimum"_a = number(form.minimum), "minimum_bits"_a = form.minimum_bits,
                  "flag_bits"_a = form.flag_bits, "shift"_a = form.shift,
                  "spare_bits"_a = number(form.spare_bits), "indices"_a = form.indices,
                  "index_high_bits"_a = form.index_high_bits, "signs"_a = number(form.signs),
                  "octet_sign_bits"_a = form.octet_sign_bits,
                  "block_multiplier_bits"_a = form.block_multiplier_bits,
                  "header_bytes"_a = format.header_bytes, "block_bytes"_a = format.block_bytes,
                  "bf16_scales"_a = number(format.bf16_scales));
}

// [matrix][byte], sharing the matrix's memory and keeping it alive.
Array<uint8_t> packed_view(const std::shared_ptr<Matrix>& matrix) {
  require(matrix != nullptr, "a matrix is missing");
  const auto bytes = static_cast<py::ssize_t>(matrix->layout().panel_bytes) * matrix->panels();
  return Array<uint8_t>({py::ssize_t{matrix->count()}, bytes}, matrix->panel(0, 0),
                        py::cast(matrix));
}

Array<int32_t> codebook_words(const Codebook& codebook) {
  return Array<int32_t>(sizeof(Codebook) / 4, reinterpret_cast<const int32_t*>(&codebook));
}

// The rows of whole panels, padding included, from bytes that may lie anywhere.
Array<float> unpack(const Kernels& kernels, const Format& format, int columns, int skipped,
                    const std::optional<std::shared_ptr<Codebook>>& codebook,
                    const Array<uint8_t>& packed) {
  const Matrix one_panel(format, {1, kPanelRows, columns, skipped}, nullptr,
                         codebook.value_or(nullptr));
  const PanelLayout& layout = one_panel.layout();
  require(packed.size() % layout.panel_bytes == 0, "packed rows come in whole panels");
  const auto rows = static_cast<py::ssize_t>(packed.size() / layout.panel_bytes) * kPanelRows;
  Array<float> values({rows, py::ssize_t{padded(columns)}});
  for (py::ssize_t row = 0; row < rows; ++row) {
    kernels.forms[format.form].dequantize(
        layout, packed.data() + row / kPanelRows * layout.panel_bytes,
        static_cast<int>(row % kPanelRows), values.mutable_data(row));
  }
  return values;
}

// A queue with the arrays of its mailbox, which it keeps alive.
struct HeldQueue {
  HeldQueue(std::shared_ptr<Pool> pool, std::vector<std::shared_ptr<Arena>> arenas,
            std::vector<ExpertQueue::Layer> layers, Array<int32_t> posted, Array<int32_t> answered,
            Array<float> inputs, Array<float> routes, Array<float> results, Array<int32_t> guesses)
      : arrays(py::make_tuple(posted, answered, inputs, routes, results, guesses)),
        queue(std::move(pool), std::move(arenas), std::move(layers),
              {span_of(posted), span_of(answered), span_of(inputs), span_of(routes),
               span_of(results), span_of(guesses)}) {}

  py::tuple arrays;
  ExpertQueue queue;
};

void bind_queue(py::module_& module) {
  // A converted array would be a copy, which the sender never sees.
  const auto shared = [](const char* name) { return py::arg(name).noconvert(); };
  py::class_<ExpertShard>(module, "ExpertShard")
      .def(py::init([](int team, std::shared_ptr<Experts> experts,
                       const std::optional<std::shared_ptr<LateExperts>>& late) {
             return ExpertShard{team, std::move(experts), late.value_or(nullptr)};
           }),
           "team"_a, "experts"_a, "late"_a = py::none());
  py::class_<HeldQueue>(module, "ExpertQueue")
      .def(py::init<std::shared_ptr<Pool>, std::vector<std::shared_ptr<Arena>>,
                    std::vector<ExpertQueue::Layer>, Array<int32_t>, Array<int32_t>, Array<float>,
                    Array<float>, Array<float>, Array<int32_t>>(),
           "pool"_a, "arenas"_a, "layers"_a, shared("posted"), shared("answered"), shared("inputs"),
           shared("routes"), shared("results"), shared("guesses"))
      .def(
          "serve",
          [](HeldQueue& held, int first, int stop, int rows, double seconds) {
            return held.queue.serve(first, stop, rows, std::chrono::duration<double>(seconds));
          },
          "first"_a, "stop"_a, "rows"_a, "patience"_a, py::call_guard<py::gil_scoped_release>())
      .def("take_busy_seconds", [](HeldQueue& held) { return held.queue.take_busy_seconds(); });
}

}  // namespace

void bind_hybrid(py::module_& module) {
  module.def("form_of", form_of, "format"_a);
  module.def("packed_view", packed_view, "matrix"_a);
  module.def("codebook_words", codebook_words, "codebook"_a);
  module.def("unpack", unpack, "kernels"_a, "format"_a, "columns"_a, "skipped"_a, "codebook"_a,
             "packed"_a);
  module.attr("MAX_GUESSES") = ExpertGuesses::kMost;
  bind_queue(module);
}

}  // namespace runtime
