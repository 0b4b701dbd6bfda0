// Input rows as the kernels read them.
#pragma once

#include <cstdint>
#include <memory>

#include "kernels/kernels.h"
#include "support/numbers.h"

namespace runtime {

// Padded with zeros to whole blocks.
std::shared_ptr<uint8_t> encoded(const Kernels& tier, Encoding encoding, const Row& row);

Row decoded(Encoding encoding, const uint8_t* bytes, int width);

}  // namespace runtime
