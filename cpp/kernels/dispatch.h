#pragma once

#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace runtime {

// The tiers that this CPU can run, slowest first.
const std::vector<const Kernels*>& available_kernels();

// The fastest of them that is no higher than `cap`; an empty cap is no limit.
const Kernels& select_kernels(std::string_view cap);

}  // namespace runtime
