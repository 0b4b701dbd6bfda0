// runtime._native. Private to runtime.backends; python/runtime/_native.pyi gives its types.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <string>

#include "base/error.h"
#include "bindings/module.h"
#include "kernels/dispatch.h"
#include "loading/pack.h"
#include "ops/activations.h"
#include "program/forecast.h"
#include "program/limits.h"
#include "program/probe.h"
#include "program/program.h"
#include "program/trial.h"
#include "quant/interleaved.h"

namespace runtime {
namespace {

using Integers = py::array_t<int32_t, py::array::c_style>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

std::vector<int32_t> copy_of(const Integers& array, int dimensions) {
  require(array.ndim() == dimensions, "an array has the wrong number of dimensions");
  return {array.data(), array.data() + array.size()};
}

void bind_machine(py::module_& module) {
  py::class_<Kernels>(module, "Kernels")
      .def_property_readonly("name",
                             [](const Kernels& kernels) { return std::string(kernels.name); })
      .def(
          "input_of",
          [](const Kernels& kernels, const Format& format) {
            return kernels.forms[format.form].input;
          },
          "format"_a);
  module.def("select_kernels", select_kernels, "cap"_a, py::return_value_policy::reference);
  module.def("deterministic_kernels", deterministic_kernels, "tier"_a.none(false),
             py::return_value_policy::reference);
  module.def("available_kernels", available_kernels, py::return_value_policy::reference);

  Shared<Arena>(module, "Arena")
      .def(py::init<int, bool>(), "node"_a, "confined"_a = false)
      .def_property_readonly("binding_denied", &Arena::binding_denied);
  Shared<Pool>(module, "Pool")
      .def(py::init<const std::vector<Pool::Team>&, bool>(), "teams"_a, "spin"_a)
      .def_property_readonly("pinning_denied", &Pool::pinning_denied);
  module.def("measure_read_rate", measure_read_rate, "pool"_a, "kernels"_a, "nodes"_a, "size"_a,
             WithoutGil());
  module.def("measure_barriers", measure_barriers, "pool"_a, WithoutGil());
  module.def("measure_multiply_rate", measure_multiply_rate, "pool"_a, "kernels"_a, WithoutGil());

  module.def(
      "set_tuning",
      [](int streams, int stream_distance, uint8_t fetch, int slab_bytes, int block_rows) {
        set_tuning({streams, stream_distance, Fetch{fetch}, slab_bytes, block_rows});
      },
      "streams"_a, "stream_distance"_a, "fetch"_a, "slab_bytes"_a, "block_rows"_a);
  py::class_<MatmulTrial>(module, "MatmulTrial")
      .def(py::init<std::shared_ptr<Pool>, const Kernels&, const std::vector<int>&, size_t>(),
           "pool"_a, "kernels"_a, "nodes"_a, "size"_a)
      .def("seconds", &MatmulTrial::seconds, "format"_a, "rows"_a, "share"_a);
}

std::shared_ptr<Codebook> make_codebook(const Integers& codes, const Integers& grid) {
  auto codebook = std::make_shared<Codebook>();
  require(std::cmp_less_equal(codes.size(), std::size(codebook->codes)) &&
              std::cmp_less_equal(grid.size(), std::size(codebook->grid)),
          "a codebook has at most 64 codes and 2048 grid entries");
  std::copy_n(codes.data(), codes.size(), codebook->codes);
  std::copy_n(grid.data(), grid.size(), codebook->grid);
  fold_grid(*codebook);
  return codebook;
}

py::array_t<float> probe_array(Pool& pool, int team, const Kernels& kernels, const Matrix& weight,
                               const py::array_t<float, py::array::c_style>& rows) {
  require(rows.ndim() == 2 && rows.shape(1) == weight.columns(),
          "the rows are not as wide as their weight");
  const std::vector<float> products =
      probe(pool, team, kernels, weight, {rows.data(), static_cast<size_t>(rows.size())});
  const py::ssize_t outputs = py::ssize_t{weight.panels()} * kPanelRows;
  return py::array_t<float>({py::ssize_t{weight.count()}, rows.shape(0), outputs}, products.data());
}

using ByteRows = py::array_t<uint8_t, py::array::c_style>;

py::array_t<float> decode_rows(const Format& format, int columns,
                               const std::optional<std::shared_ptr<Codebook>>& codebook,
                               const ByteRows& rows) {
  require(rows.ndim() == 2 && columns > 0, "source rows are a 2-D array of bytes");
  py::array_t<float> values({rows.shape(0), py::ssize_t{padded(columns)}});
  const py::gil_scoped_release release;
  decode(format, columns, codebook.value_or(nullptr),
         {rows.data(), static_cast<size_t>(rows.size())}, rows.shape(1), values.mutable_data());
  return values;
}

ByteRows deinterleave_rows(const ByteRows& rows, int group, int lead_bytes, int block_bytes,
                           const py::array_t<uint32_t, py::array::c_style>& moves) {
  require(rows.ndim() == 2 && moves.ndim() == 2 && moves.shape(1) == 4,
          "rows and moves are 2-D, and a move is four numbers");
  ByteRows plain({rows.shape(0), rows.shape(1)});
  const Interleaving layout{
      group,
      lead_bytes,
      block_bytes,
      {reinterpret_cast<const BitMove*>(moves.data()), static_cast<size_t>(moves.shape(0))}};
  const py::gil_scoped_release release;
  deinterleave(layout, rows.data(), rows.shape(0), rows.shape(1), plain.mutable_data());
  return plain;
}

void bind_formats(py::module_& module) {
  py::class_<Format>(module, "Format")
      .def_readonly("name", &Format::name)
      .def_readonly("source_columns", &Format::source_columns)
      .def_readonly("source_bytes", &Format::source_bytes)
      .def_readonly("source_lead_bytes", &Format::source_lead_bytes)
      .def_readonly("zero", &Format::zero)
      .def_readonly("needs_codebook", &Format::needs_codebook)
      .def(
          "packed_bytes",
          [](const Format& format, int count, int rows, int columns, int skipped) {
            return Matrix::bytes_for(format, {count, rows, columns, skipped});
          },
          "count"_a, "rows"_a, "columns"_a, "skipped"_a);
  module.def("all_formats", all_formats);
  Shared<Codebook>(module, "Codebook").def(py::init(&make_codebook), "codes"_a, "grid"_a);
  module.def("decode", decode_rows, "format"_a, "columns"_a, "codebook"_a, "rows"_a);
  module.def("deinterleave", deinterleave_rows, "rows"_a, "group"_a, "lead_bytes"_a,
             "block_bytes"_a, "moves"_a);
}

void bind_weights(py::module_& module) {
  Shared<Matrix>(module, "Matrix")
      .def(py::init([](const std::shared_ptr<Arena>& arena, const Format& format, int count,
                       int rows, int columns, int skipped,
                       const std::optional<std::shared_ptr<Codebook>>& codebook) {
             return allocate_matrix(arena, find_format(format.name),
                                    {count, rows, columns, skipped}, codebook.value_or(nullptr));
           }),
           "arena"_a, "format"_a, "count"_a, "rows"_a, "columns"_a, "skipped"_a, "codebook"_a)
      .def("halve", &Matrix::halve, WithoutGil());
  module.def("probe", probe_array, "pool"_a, "team"_a, "kernels"_a, "weight"_a, "rows"_a);
}

Batch batch_of(const Integers& tokens, const Integers& offsets, const Integers& past,
               const Integers& pages, const Integers& outputs) {
  const bool by_pool = pages.ndim() == 3;
  Batch batch{copy_of(tokens, 1), copy_of(offsets, 1), copy_of(past, 1),
              copy_of(pages, by_pool ? 3 : 2), copy_of(outputs, 1)};
  if (by_pool) batch.pools = static_cast<int>(pages.shape(0));
  require(pages.shape(by_pool ? 1 : 0) == past.size(), "every sequence needs a page table");
  return batch;
}

// Checks a batch, and gives each row's position and its slot: its place in the cache, in tokens.
Integers locate_rows(const Integers& tokens, const Integers& offsets, const Integers& past,
                     const Integers& pages, const Integers& outputs, int vocabulary,
                     int page_count) {
  const Step step(batch_of(tokens, offsets, past, pages, outputs), {});
  require(step.highest_page(0) < page_count, "a page is out of range");
  Integers places({2, step.rows()});
  for (int row = 0; row < step.rows(); ++row) {
    require(step.tokens()[row] >= 0 && step.tokens()[row] < vocabulary,
            "a token id is out of range");
    places.mutable_at(0, row) = step.position(row);
    places.mutable_at(1, row) = step.page(row, 0) * kPageTokens + step.position(row) % kPageTokens;
  }
  return places;
}

py::array_t<float> run_step(Program& program, const Integers& tokens, const Integers& offsets,
                            const Integers& past, const Integers& pages, const Integers& outputs,
                            int logits_width, const std::optional<Integers>& states,
                            const std::optional<Integers>& drafted,

                            std::vector<int32_t> tiers) {
  Batch batch = batch_of(tokens, offsets, past, pages, outputs);
  batch.tiers = std::move(tiers);
  if (states) batch.states = copy_of(*states, 2);
  if (drafted) batch.drafted = copy_of(*drafted, 1);
  require(logits_width >= 0, "the logits' width is out of range");
  // From the start of a cache line: the kernels keep their running sums there.
  constexpr py::ssize_t kLineFloats = 16;
  py::array_t<float> room(outputs.size() * logits_width + kLineFloats);
  const size_t skipped = -reinterpret_cast<uintptr_t>(room.data()) / sizeof(float) % kLineFloats;
  py::array_t<float> logits({outputs.size(), py::ssize_t{logits_width}}, room.data() + skipped,
                            room);
  const Step step(std::move(batch), {logits.mutable_data(), logits_width});
  {
    const py::gil_scoped_release release;
    program.run(step);
  }
  return logits;
}

std::vector<RoundForecast> forecast_step(std::vector<Phase> phases,
                                         const std::vector<int>& team_sizes, const Rates& rates,
                                         const Integers& tokens, const Integers& offsets,
                                         const Integers& past, const Integers& pages,
                                         const Integers& outputs, int logits_width) {
  const Step step(batch_of(tokens, offsets, past, pages, outputs), {nullptr, logits_width});
  return forecast(Schedule(std::move(phases), team_sizes), step, rates);
}

void bind_forecast(py::module_& module) {
  py::class_<Rates>(module, "Rates")
      .def(py::init<double, double, double, double, double, double, double, double, double,
                    double>(),
           "core_bandwidth"_a, "team_bandwidth"_a, "cache_bandwidth"_a, "remote_bandwidth"_a,
           "int8_macs"_a, "int16_macs"_a, "float_macs"_a, "task_seconds"_a, "barrier_seconds"_a,
           "meeting_seconds"_a);
  py::class_<Cost>(module, "Cost")
      .def_readonly("memory_bytes", &Cost::memory_bytes)
      .def_readonly("row_bytes", &Cost::row_bytes)
      .def_readonly("remote_bytes", &Cost::remote_bytes);
  py::class_<RoundForecast>(module, "RoundForecast")
      .def_readonly("phase", &RoundForecast::phase)
      .def_readonly("tasks", &RoundForecast::tasks)
      .def_readonly("has_barrier", &RoundForecast::has_barrier)
      .def_readonly("meeting", &RoundForecast::meeting)
      .def_readonly("longest_task", &RoundForecast::longest_task)
      .def_readonly("work", &RoundForecast::work)
      .def_readonly("seconds", &RoundForecast::seconds)
      .def_readonly("cost", &RoundForecast::cost);
  module.def("forecast", forecast_step, "phases"_a, "team_sizes"_a, "rates"_a, "tokens"_a,
             "offsets"_a, "past"_a, "pages"_a, "outputs"_a, "logits_width"_a);
}

void bind_program(py::module_& module) {
  module.def("locate_rows", locate_rows, "tokens"_a, "offsets"_a, "past"_a, "pages"_a, "outputs"_a,
             "vocabulary"_a, "page_count"_a);
  py::class_<Phase>(module, "Phase")
      .def(py::init<decltype(Phase::teams), int>(), "teams"_a, "meeting"_a = 1);
  py::class_<Program>(module, "Program")
      .def(py::init<std::shared_ptr<Pool>, std::vector<std::shared_ptr<Arena>>,
                    std::vector<Phase>>(),
           "pool"_a, "arenas"_a, "phases"_a)
      .def("run", run_step, "tokens"_a, "offsets"_a, "past"_a, "pages"_a, "outputs"_a,
           "logits_width"_a, "states"_a = py::none(), "drafted"_a = py::none(),
           "tiers"_a = std::vector<int32_t>())
      .def("take_phase_seconds", &Program::take_phase_seconds, WithoutGil());
}

}  // namespace
}  // namespace runtime

PYBIND11_MODULE(_native, module) {
  runtime::bind_enums(module);
  runtime::bind_formats(module);
  runtime::bind_machine(module);
  runtime::bind_weights(module);
  runtime::bind_ops(module);
  runtime::bind_loading(module);
  runtime::bind_sparse(module);
  runtime::bind_program(module);
  runtime::bind_forecast(module);
  runtime::bind_logits(module);
  runtime::bind_hybrid(module);
}
