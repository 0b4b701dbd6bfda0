#pragma once

#include <cmath>

namespace runtime {

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace runtime
