#pragma once

#include "kernels/kernels.h"
#include "onednn/library.h"
#include "quant/matrix.h"

namespace runtime {

// Stands in for one of our matmul kernels, on the same packed panels of one type and width.
class OneDnnMatmul {
 public:
  // oneDNN gets whole tiles of this size.
  static constexpr int kTileRows = 32;
  static constexpr int kTilePanels = 2;
  // Fewer rows do not repay the calls and the copies.
  static constexpr int kMinRows = 64;

  // Whether this build and CPU have oneDNN code for the format. Does not open the library.
  static bool handles(const Format& format);

  OneDnnMatmul(const Kernels& kernels, const Format& format, int columns);

  bool declined() const { return declined_; }
  bool stands_in_for(const FormKernels& kernel, const Matrix& weight) const {
    return &kernel == kernel_ && weight.layout().blocks * kBlockColumns == columns_;
  }

  // Returns whether oneDNN took part. Our kernel does whatever it leaves.
  bool multiply(const Matmul& job) const;

  // How many times as fast as our kernel it is, in a few milliseconds' trial on this thread. Zero
  // unless every bit of the result is the same, so the choice between them changes no result.
  double speedup() const;

 private:
  bool multiply_floats(const Matmul& job) const;
  bool multiply_bytes(const Matmul& job) const;

  const Kernels* kernels_;
  const Format* format_;
  const FormKernels* kernel_;
  int columns_;  // padded
  onednn::PanelProduct product_;
  bool declined_;
};

}  // namespace runtime
