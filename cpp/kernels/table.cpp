// Gathers one instruction set's kernels.
#include "kernels/simd.h"

namespace runtime::RUNTIME_ISA {

Kernels make_kernels() {
  Kernels kernels{};
  kernels.name = kName;
  add_block_matmuls(kernels);
  add_plain_matmuls(kernels);
  add_packers(kernels);
  add_stored_products(kernels);
  add_attention(kernels);
  add_cache_kernels(kernels);
  add_sparse_kernels(kernels);
  add_vector_kernels(kernels);
  add_recurrence(kernels);
  add_probes(kernels);
  return kernels;
}

}  // namespace runtime::RUNTIME_ISA
