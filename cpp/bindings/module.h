#pragma once

#include <pybind11/pybind11.h>

#include <memory>

namespace runtime {

namespace py = pybind11;
using py::literals::operator""_a;

template <class T, class... Bases>
using Shared = py::class_<T, Bases..., std::shared_ptr<T>>;

// scripts/lib/stub.py writes _native.pyi from these signatures. A class is bound before any
// signature names it.
void bind_enums(py::module_& module);
void bind_ops(py::module_& module);
void bind_recurrent(py::module_& module);
void bind_streams(py::module_& module);
void bind_loading(py::module_& module);
void bind_sparse(py::module_& module);
void bind_logits(py::module_& module);
void bind_hybrid(py::module_& module);

}  // namespace runtime
