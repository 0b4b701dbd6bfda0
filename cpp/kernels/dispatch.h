#pragma once

#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace runtime {

// The tiers that this CPU can run. One, "amx-model", runs the AMX kernels on a software model of
// the tiles: it is for tests, and is selected only by name.
const std::vector<const Kernels*>& available_kernels();

// The fastest of them that is no higher than `cap`; an empty cap is no limit.
const Kernels& select_kernels(std::string_view cap);

// One of those tiers, changed so that a row's product never depends on how many rows there are.
const Kernels* deterministic_kernels(const Kernels* tier);

}  // namespace runtime
