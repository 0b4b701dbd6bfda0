// Block-quantized weights times Q8 rows. A few rows unpack the weights in registers as they
// stream past; more rows unpack them once into slabs.
#include "kernels/direct/direct.h"
#include "kernels/matmul/block_reader.h"
#include "kernels/matmul/exact_tiles.h"

namespace runtime::RUNTIME_ISA {
namespace {

template <Form F>
[[gnu::noinline]] void unpack(const PanelLayout& layout, const uint8_t* panel, int from, int to,
                              void* target, ptrdiff_t stride) {
  static constexpr Codes kCodes = unpacked_codes(F);
  constexpr uint32_t kRaise = (kCodes.zero - F.zero) * 0x01010101;
  auto* unpacked = static_cast<UnpackedBlock<kCodes>*>(target);
  for_each_block<F>(layout, panel, from, to, [&](const auto& blocks, ptrdiff_t) RUNTIME_INLINE {
    for_each_sum<1, kPanelVectors>([&](ptrdiff_t, ptrdiff_t v) RUNTIME_INLINE {

#pragma GCC unroll 8
      for (int step = 0; step < kBlockSteps; ++step) {
        const U32 raised = reinterpret_cast<U32>(blocks[v].codes(step)) + kRaise;
        unpacked[v].steps[step] = reinterpret_cast<I32>(raised);
      }
      for (int group = 0; group < kCodes.groups(); ++group) {
        unpacked[v].factors[group] = blocks[v].scale(group);
        if constexpr (kCodes.has_minimum)
          unpacked[v].factors[kCodes.groups() + group] = blocks[v].minimum(group);
      }
    });
    unpacked += stride;
  });
}

template <Form F>
void exact_matmul(const Matmul& job) {
  if (job.panel_count == 0) return;
  using Tiles = ExactTiles<unpacked_codes(F), ByteDot<unpacked_codes(F).max>>;
  job.row_count > max_direct_rows(F) ? multiply_by_slabs(job, Tiles::kKernels, unpack<F>)
                                     : multiply_direct<F>(job);
}

template <Codes C>
[[gnu::noinline]] void dequantize_unpacked(const PanelLayout& layout, const uint8_t* panel, int row,
                                           float* out, Unpack unpack_panel) {
  constexpr int kBatch = 8;
  UnpackedBlock<C> blocks[kBatch][kPanelVectors];
  const int lane = row % kLanes;
  for (int from = 0; from < layout.blocks; from += kBatch) {
    const int count = lesser(kBatch, layout.blocks - from);
    unpack_panel(layout, panel, from, from + count, blocks, kPanelVectors);
    for (int index = 0; index < count; ++index) {
      const UnpackedBlock<C>& block = blocks[index][row / kLanes];
      uint8_t codes[kBlockColumns];
      for (ptrdiff_t step = 0; step < kBlockSteps; ++step)
        store_unaligned<int32_t>(codes + 4 * step, block.steps[step][lane]);
      for (int column = 0; column < kBlockColumns; column += kLanes, out += kLanes) {
        F32 values =
            to_float(load_u8(codes + column) - C.zero) * block.scale(column / C.group)[lane];
        if constexpr (C.has_minimum) values -= block.minimum(column / C.group)[lane];
        store_unaligned(out, values);
      }
    }
  }
}

template <Form F>
void dequantize(const PanelLayout& layout, const uint8_t* panel, int row, float* out) {
  dequantize_unpacked<unpacked_codes(F)>(layout, panel, row, out, unpack<F>);
}

template <Form F>
consteval FormKernels exact_kernels() {
  if constexpr (F.is_plain())
    return {};
  else
    return {Encoding::kQ8, exact_matmul<F>, dequantize<F>, unpack<F>};
}

template <int... I>
consteval ExactKernels exact_table(std::integer_sequence<int, I...> /*forms*/) noexcept {
  return {exact_kernels<forms::kAll[I]>()...};
}

}  // namespace

constinit const ExactKernels kExactKernels =
    exact_table(std::make_integer_sequence<int, forms::kCount>());

void add_block_matmuls(Kernels& kernels) {
  for (int form = 0; form < forms::kCount; ++form) {
    if (kExactKernels.forms[form].matmul != nullptr)
      kernels.forms[form] = kExactKernels.forms[form];
  }
#ifdef RUNTIME_HAS_X86_KERNELS
  add_rounding_matmuls(kernels);
#endif
}

}  // namespace runtime::RUNTIME_ISA
