#pragma once

#include <stdexcept>

namespace runtime {

// Guards everything that Python can pass in; pybind11 turns the exception into a ValueError.
inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

}  // namespace runtime
