// The products of few rows by grids.
#include "kernels/direct/turns.h"

namespace runtime::RUNTIME_ISA {

constinit const DirectTable kDirectGrids = direct_table<DirectSource::kGrids>();

}  // namespace runtime::RUNTIME_ISA
