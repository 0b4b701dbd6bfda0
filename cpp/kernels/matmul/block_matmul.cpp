// Block-quantized weights times Q8 rows. A few rows unpack the weights in registers as they
// stream past; more rows unpack them once into slabs.
#include "kernels/matmul/direct.h"
#include "kernels/matmul/exact_tiles.h"

#ifdef RUNTIME_HAS_X86_KERNELS
#include "kernels/x86/fixed_point.h"
#include "kernels/x86/run_tiles.h"
#include "kernels/x86/strassen.h"
#endif
#ifdef __AVX512VNNI__
#include "kernels/x86/vnni_tiles.h"
#endif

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
  constexpr int kRows = F.direct_rows < kDirectRows ? F.direct_rows : kDirectRows;
  using Tiles = ExactTiles<unpacked_codes(F), ByteDot<unpacked_codes(F).max>>;
  if (job.row_count > kRows) return multiply_by_slabs(job, Tiles::kKernels, unpack<F>);
  unroll<kRows>([&]<int I>() RUNTIME_INLINE {
    if (job.row_count == I + 1) multiply_direct<F, I + 1>(job);
  });
}

// Without VNNI, scaling each block's sums is a third of the work, and rounding a slab saves it.
#ifdef RUNTIME_HAS_X86_KERNELS
template <Form F>
void rounding_matmul(const Matmul& job) {
  static constexpr SlabKernels kKernels = []() consteval {
    constexpr Codes kCodes = unpacked_codes(F);
    if constexpr (takes_runs(F))
      return RunTiles<kCodes>::kKernels;
    else if constexpr (sums_fit_halves(kCodes))
      return scaled_kernels<kCodes>();
    else
      return fixed_kernels(unpack_fixed<kCodes>, Encoding::kQ8);
  }();
  if constexpr (F.group == kBlockColumns && !sums_fit_halves(unpacked_codes(F))) {
    if (job.row_count >= kMinStrassenRows && job.panel_count % kStrassenPanels == 0) {
      const auto unpack_halves = [](const Slab& slab) {
        unpack_for_strassen(slab, kKernels.unpack);
      };
      return multiply_by_strassen(job, unpack_halves, unpack<F>);
    }
  }
  job.row_count < kMinRoundedRows ? exact_matmul<F>(job)
                                  : multiply_by_slabs(job, kKernels, unpack<F>);
}
#endif

#ifdef __AVX512VNNI__
template <Form F>
void vnni_matmul(const Matmul& job) {
  static constexpr SlabKernels kKernels =
      VnniTiles<ByteDot<255>>::kernels<unpacked_codes(F), static_cast<int>(reach_of(F))>();
  job.row_count < kMinVnniRows ? exact_matmul<F>(job) : multiply_by_slabs(job, kKernels, unpack<F>);
}
#endif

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

}  // namespace

void add_block_matmuls(Kernels& kernels) {
  unroll<forms::kCount>([&]<int I>() {
    constexpr Form kForm = forms::kAll[I];
    if constexpr (!kForm.is_plain()) {
      FormKernels& form = kernels.forms[I];
      form = {Encoding::kQ8, exact_matmul<kForm>, dequantize<kForm>, unpack<kForm>};
#ifdef RUNTIME_HAS_X86_KERNELS
      if constexpr (!kAnyCodeIsFree) {
        form.exact_matmul = form.matmul;
        form.matmul = rounding_matmul<kForm>;
      }
#endif
#ifdef __AVX512VNNI__
      if constexpr (rounds_to_bytes(kForm)) {
        form.exact_matmul = form.matmul;
        form.matmul = vnni_matmul<kForm>;
        form.convert = convert_ahead<VnniRows, kMinVnniRows>;
      }
#endif
    }
  });
}

}  // namespace runtime::RUNTIME_ISA
