// AVX2 with AVX-VNNI, as on Alder Lake and Sierra Forest. Only products of many rows differ from
// AVX2's, since memory bounds the others.
#include "kernels/x86/vnni_tiles.h"

namespace runtime::avx2 {

Kernels make_kernels();
void use_vnni_for_int8(Kernels&);
void use_vnni_for_probes(Kernels&);

namespace {

const Kernels& avx2_kernels() {
  static const Kernels kernels = make_kernels();
  return kernels;
}

// The range of the codes no longer counts, so forms share more tiles.
template <Form F>
constexpr Codes kCodes = {F.group, F.zero, 255, F.has_minimum()};

[[gnu::noinline]] void multiply(const Matmul& job, int form, const SlabKernels& tiles) {
  const FormKernels& own = avx2_kernels().forms[form];
  job.row_count > kDirectRows ? multiply_by_slabs(job, tiles, own.unpack) : own.exact_matmul(job);
}

template <int Index>
void multiply_runs(const Matmul& job) {
  static constexpr Form kForm = forms::kAll[Index];
  static constexpr SlabKernels kRuns =
      VnniTiles<VnniDot>::kernels<kCodes<kForm>, static_cast<int>(reach_of(kForm))>();
  multiply(job, Index,
           job.row_count < kMinVnniRows ? ExactTiles<kCodes<kForm>, VnniDot>::kKernels : kRuns);
}

}  // namespace

Kernels make_vnni_kernels() {
  Kernels kernels = avx2_kernels();
  kernels.name = "avxvnni";
  use_vnni_for_int8(kernels);
  use_vnni_for_probes(kernels);
  unroll<forms::kCount>([&]<int I>() {
    if constexpr (!forms::kAll[I].is_plain()) {
      kernels.forms[I].exact_matmul = nullptr;
      kernels.forms[I].matmul = [](const Matmul& job) {
        multiply(job, I, ExactTiles<kCodes<forms::kAll[I]>, VnniDot>::kKernels);
      };
    }
    if constexpr (rounds_to_bytes(forms::kAll[I])) {
      kernels.forms[I].exact_matmul = kernels.forms[I].matmul;
      kernels.forms[I].matmul = multiply_runs<I>;
      kernels.forms[I].convert = convert_ahead<VnniRows, kMinVnniRows>;
    }
  });
  return kernels;
}

}  // namespace runtime::avx2
