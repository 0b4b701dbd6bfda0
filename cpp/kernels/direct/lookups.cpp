// The products of few rows by tables of codes, trits and trellises.
#include "kernels/direct/turns.h"

namespace runtime::RUNTIME_ISA {

constinit const DirectTable kDirectLookups = direct_table<DirectSource::kLookups>();

}  // namespace runtime::RUNTIME_ISA
