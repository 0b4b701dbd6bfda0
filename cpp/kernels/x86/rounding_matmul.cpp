// Products of many rows by block-quantized weights, with slabs that are rounded to be faster.
#include "kernels/x86/fixed_point.h"
#include "kernels/x86/run_tiles.h"
#include "kernels/x86/strassen.h"

#ifdef __AVX512VNNI__
#include "kernels/x86/vnni_tiles.h"
#endif

namespace runtime::RUNTIME_ISA {
namespace {

template <Form F>
constexpr const FormKernels& kExact = kExactKernels.forms[forms::index_of(F)];

// Without VNNI, scaling each block's sums is a third of the work, and rounding a slab saves it.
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
      return multiply_by_strassen(job, unpack_halves, kExact<F>.unpack);
    }
  }
  job.row_count < kMinRoundedRows ? kExact<F>.matmul(job)
                                  : multiply_by_slabs(job, kKernels, kExact<F>.unpack);
}

#ifdef __AVX512VNNI__
template <Form F>
void vnni_matmul(const Matmul& job) {
  static constexpr SlabKernels kKernels =
      VnniTiles<ByteDot<255>>::kernels<unpacked_codes(F), static_cast<int>(reach_of(F))>();
  job.row_count < kMinVnniRows ? kExact<F>.matmul(job)
                               : multiply_by_slabs(job, kKernels, kExact<F>.unpack);
}
#endif

}  // namespace

void add_rounding_matmuls(Kernels& kernels) {
  unroll<forms::kCount>([&]<int I>() {
    constexpr Form kForm = forms::kAll[I];
    [[maybe_unused]] FormKernels& form = kernels.forms[I];
    if constexpr (!kForm.is_plain() && !kAnyCodeIsFree) {
      form.exact_matmul = form.matmul;
      form.matmul = rounding_matmul<kForm>;
    }
#ifdef __AVX512VNNI__
    if constexpr (!kForm.is_plain() && rounds_to_bytes(kForm)) {
      form.exact_matmul = form.matmul;
      form.matmul = vnni_matmul<kForm>;
      form.convert = convert_ahead<VnniRows, kMinVnniRows>;
    }
#endif
  });
}

}  // namespace runtime::RUNTIME_ISA
