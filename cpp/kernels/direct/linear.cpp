// The products of few rows by integer codes.
#include "kernels/direct/turns.h"

namespace runtime::RUNTIME_ISA {

constinit const DirectTable kDirectLinear = direct_table<DirectSource::kLinear>();

}  // namespace runtime::RUNTIME_ISA
