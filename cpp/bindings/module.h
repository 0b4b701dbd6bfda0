#pragma once

#include <pybind11/pybind11.h>

#include <memory>

namespace runtime {

namespace py = pybind11;

template <class T, class... Bases>
using Shared = py::class_<T, Bases..., std::shared_ptr<T>>;

void bind_ops(py::module_& module);
void bind_logits(py::module_& module);
void bind_hybrid(py::module_& module);

}  // namespace runtime
