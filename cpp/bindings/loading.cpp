// Files, packing, and experts that come late.
#include <pybind11/functional.h>
#include <pybind11/native_enum.h>
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "base/error.h"
#include "bindings/module.h"
#include "loading/pack.h"
#include "loading/source_file.h"
#include "ops/feed_forward/late_experts.h"

namespace runtime {
namespace {

using Bytes = py::array_t<uint8_t, 0>;
using Offsets = py::array_t<int64_t, py::array::c_style>;
using MaybeCodebook = std::optional<std::shared_ptr<Codebook>>;

Bytes read_bytes(SourceFile& file, int64_t offset, size_t length, Caching caching) {
  using Held = std::shared_ptr<const uint8_t>;
  auto held = std::make_unique<Held>();
  {
    const py::gil_scoped_release release;
    *held = file.read(offset, length, caching);
  }
  const uint8_t* data = held->get();
  const py::capsule owner(held.release(), [](void* kept) { delete static_cast<Held*>(kept); });
  return Bytes(static_cast<py::ssize_t>(length), data, owner);
}

void announce(const SourceFile& file, const Offsets& offsets, size_t length) {
  const py::gil_scoped_release release;
  file.announce({offsets.data(), static_cast<size_t>(offsets.size())}, length);
}

// [offset][byte]
Bytes read_each(const SourceFile& file, const Offsets& offsets, uint32_t length) {
  Bytes rows({offsets.size(), py::ssize_t{length}});
  uint8_t* target = rows.mutable_data();
  const py::gil_scoped_release release;
  file.read_each({offsets.data(), static_cast<size_t>(offsets.size())}, length, target);
  return rows;
}

// `rows` is [matrix][row][byte].
void pack_array(Matrix& target, int first_matrix, int first_row, const Bytes& rows) {
  require(rows.ndim() == 3 && rows.strides(2) == 1 &&
              std::max(rows.shape(0), rows.shape(1)) < INT32_MAX,
          "source rows are a 3-D array of contiguous bytes");
  const Load load{first_matrix,
                  first_row,
                  static_cast<int>(rows.shape(0)),
                  static_cast<int>(rows.shape(1)),
                  rows.data(),
                  rows.strides(0),
                  rows.strides(1),
                  static_cast<size_t>(rows.shape(2))};
  const py::gil_scoped_release release;
  pack(target, load);
}

Bytes transpose_floats(const py::array_t<float, py::array::c_style>& matrix) {
  require(matrix.ndim() == 2 && matrix.shape(0) % kBlockColumns == 0 && matrix.size() < INT32_MAX,
          "the columns must be whole blocks");
  const auto rows = static_cast<int>(matrix.shape(0));
  const auto columns = static_cast<int>(matrix.shape(1));
  Bytes packed({columns, rows / kBlockColumns * (2 + kBlockColumns)});
  uint8_t* target = packed.mutable_data();
  {
    const py::gil_scoped_release release;
    columns_as_q8_0(matrix.data(), rows, columns, target);
  }
  return packed;
}

void bind_files(py::module_& module) {
  py::native_enum<Caching>(module, "Caching", "enum.IntEnum")
      .value("KEEP", Caching::kKeep)
      .value("BYPASS", Caching::kBypass)
      .value("DROP", Caching::kDrop)
      .value("IGNORE", Caching::kIgnore)
      .finalize();
  Shared<SourceFile>(module, "SourceFile")
      .def(py::init([](const py::bytes& path, int64_t size, int64_t modified_ns) {
             return std::make_shared<SourceFile>(path, size, modified_ns);
           }),
           "path"_a, "size"_a, "modified_ns"_a)
      .def("read", read_bytes, "offset"_a, "length"_a, "caching"_a)
      .def("announce", announce, "offsets"_a, "length"_a)
      .def("read_each", read_each, "offsets"_a, "length"_a);
}

// The array keeps the mapping.
Bytes view_bytes(const std::shared_ptr<FileMapping>& file, int64_t offset, size_t length) {
  Bytes view(static_cast<py::ssize_t>(length), file->bytes(offset, length), py::cast(file));
  view.attr("flags").attr("writeable") = false;
  return view;
}

void bind_mappings(py::module_& module) {
  Shared<FileMapping>(module, "FileMapping")
      .def(py::init<std::shared_ptr<SourceFile>>(), "file"_a.none(false))
      .def("view", view_bytes, "offset"_a, "length"_a)
      .def("is_cached", &FileMapping::is_cached, "offset"_a, "length"_a)
      .def("check", &FileMapping::check, "offset"_a, "length"_a)
      .def("release", &FileMapping::release, "offset"_a, "length"_a, "caching"_a,
           py::call_guard<py::gil_scoped_release>())
      .def("close", &FileMapping::close);
  module.def(
      "lend",
      [](Matrix& target, const std::shared_ptr<FileMapping>& file,
         const std::vector<int64_t>& offsets, uint32_t row_stride,
         size_t row_bytes) { lend(target, file, offsets, row_stride, row_bytes); },
      "target"_a, "file"_a, "offsets"_a, "row_stride"_a, "row_bytes"_a);
}

void bind_slots(py::module_& module) {
  py::class_<Slots>(module, "Slots")
      .def(py::init<const std::shared_ptr<Arena>&, int, size_t>(), "arena"_a, "count"_a, "size"_a)
      .def(
          "matrix",
          [](const Slots& slots, size_t offset, const Format& format, int count, int rows,
             int columns, int skipped, const MaybeCodebook& codebook) {
            return slots.matrix(offset, find_format(format.name), {count, rows, columns, skipped},
                                codebook.value_or(nullptr));
          },
          "offset"_a, "format"_a, "count"_a, "rows"_a, "columns"_a, "skipped"_a, "codebook"_a);
  module.def(
      "move_to_slot",
      [](const std::vector<MatrixPtr>& stacks, int matrix, int slot) {
        require(std::ranges::count(stacks, nullptr) == 0, "a matrix is missing");
        for (const MatrixPtr& stack : stacks) stack->move_to_slot(matrix, slot);
      },
      "stacks"_a, "matrix"_a, "slot"_a);
}

void bind_late_experts(py::module_& module) {
  using Request = decltype(ExpertSupply::request);
  using Await = decltype(ExpertSupply::await);
  Shared<ExpertSupply>(module, "ExpertSupply")
      .def(py::init([](Request request, Await await) {
             return std::shared_ptr<ExpertSupply>(
                 new ExpertSupply{std::move(request), std::move(await)});
           }),
           "request"_a, "wait"_a)
      .def("complete", [](ExpertSupply& supply) { supply.is_complete = true; });
  Shared<LateExperts, Op>(module, "LateExperts")
      .def(py::init<std::shared_ptr<Experts>, std::shared_ptr<ExpertSupply>>(), "experts"_a,
           "supply"_a);
}

}  // namespace

void bind_loading(py::module_& module) {
  module.def("pack", pack_array, "target"_a, "first_matrix"_a, "first_row"_a, "rows"_a);
  module.def("columns_as_q8_0", transpose_floats, "matrix"_a);
  bind_files(module);
  bind_mappings(module);
  bind_slots(module);
  bind_late_experts(module);
}

}  // namespace runtime
