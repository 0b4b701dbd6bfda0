// Fixed-point slabs by one level of Strassen's algorithm: seven products of quarters in place of
// eight. Integer sums are exact, so the bits are those of fixed_point.h. A value is at most
// kFixedNorm / √32 where 32 share a scale, so the sums of four that are multiplied fit in a half.
#pragma once

#include "kernels/x86/fixed_point.h"

namespace runtime::RUNTIME_ISA {

inline constexpr int kStrassenPanels = 2 * kFixedTile.vectors / kPanelVectors;
// For fewer, adding the weights' quarters takes longer than it saves.
inline constexpr int kMinStrassenRows = 112;

// For a multiple of kStrassenPanels. `unpack_halves` calls the function below.
void multiply_by_strassen(const Matmul&, void (*unpack_halves)(const Slab&), Unpack);
// `unpack_half` makes FixedWeights.
void unpack_for_strassen(const Slab&, void (*unpack_half)(const Slab&));

}  // namespace runtime::RUNTIME_ISA
