#pragma once

#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "quant/matrix.h"
#include "threads/pool.h"

namespace runtime {

// A few rows times every matrix of a stack, outside any program: [matrix][row][output], with the
// outputs padded to whole panels. Always on our own kernels, so no timing decides the result.
std::vector<float> probe(Pool& pool, int team, const Kernels& kernels, const Matrix& weight,
                         std::span<const float> rows);

}  // namespace runtime
