#include "onednn/matmul.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>

#include "base/arithmetic.h"
#include "base/error.h"

namespace runtime {
namespace {

constexpr int kTileOutputs = OneDnnMatmul::kTilePanels * kPanelRows;

Coding coding_of(const Format& format) { return forms::kAll[format.form].coding; }

// This thread's room for a task's operands in oneDNN's form. Null if memory has run out.
uint8_t* staging(size_t bytes) {
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  thread_local std::unique_ptr<Line[]> lines;
  thread_local size_t capacity = 0;
  if (bytes > capacity) {
    lines.reset(new (std::nothrow) Line[ceil_div(bytes, sizeof(Line))]);
    capacity = lines ? bytes : 0;
  }
  return reinterpret_cast<uint8_t*>(lines.get());
}

// BF16 panels as F32 panels: each plane of pairs becomes two planes.
void widen(const uint8_t* panels, size_t bytes, uint8_t* target) {
  using Plane = uint32_t __attribute__((vector_size(kWordPlane)));
  for (size_t at = 0; at < bytes; at += kWordPlane) {
    Plane pairs;
    std::memcpy(&pairs, panels + at, kWordPlane);
    const Plane columns[] = {pairs << 16, pairs & 0xffff0000};
    std::memcpy(target + 2 * at, columns, sizeof columns);
  }
}

// A panel's codes as 16 plain rows.
void untranspose(const uint8_t* planes, ptrdiff_t columns, uint8_t* target) {
  for (ptrdiff_t row = 0; row < kPanelRows; ++row) {
    for (ptrdiff_t at = 0; at < columns; at += 4)
      std::memcpy(target + row * columns + at, planes + at * kPanelRows + 4 * row, 4);
  }
}

// Some of a job's rows and panels.
Matmul part_of(Matmul job, int first_row, int rows, int first_panel, int panels) {
  job.rows += first_row;
  job.row_count = rows;
  job.panels += first_panel * job.layout->panel_bytes;
  job.panel_count = panels;
  job.out += first_row * job.out_stride + ptrdiff_t{first_panel} * kPanelRows;
  return job;
}

}  // namespace

bool OneDnnMatmul::handles(const Format& format) {
  const Coding coding = coding_of(format);
  bool reads_panels = false;  // only oneDNN's AVX-512 code takes 16 outputs at a time
#ifdef __x86_64__
  reads_panels = __builtin_cpu_supports("avx512bw");
#endif
  const bool is_float = coding == Coding::kF32 || coding == Coding::kBf16;
  return !onednn::version().empty() && (coding == Coding::kInt8 || (is_float && reads_panels));
}

OneDnnMatmul::OneDnnMatmul(const Kernels& kernels, const Format& format, int columns)
    : kernels_(&kernels), format_(&find_format(format.name)), kernel_(&kernels.forms[format.form]) {
  require(handles(format), "oneDNN is absent, or has no code for this type on this CPU");
  require(columns > 0 && columns <= (1 << 20), "a matrix's width is out of range");
  columns_ = round_up(columns, kBlockColumns);
  if (kernel_->input == Encoding::kQ8Row) {
    const uint8_t code = 0;
    int32_t sum = 0;
    declined_ = !onednn::multiply_bytes(&code, &code, 1, 1, 1, &sum);
  } else {
    const bool bf16 = kernel_->input == Encoding::kBf16;
    product_ = onednn::panel_product(bf16, kTileRows, kTileOutputs, columns_);
    declined_ = !product_;
  }
}

bool OneDnnMatmul::multiply(const Matmul& job) const {
  const int rows = job.row_count / kTileRows * kTileRows;
  const int panels = job.panel_count / kTilePanels * kTilePanels;
  const Matmul tiles = part_of(job, 0, rows, 0, panels);
  if (declined_ || rows < kMinRows || panels == 0 ||
      !(product_ ? multiply_floats(tiles) : multiply_bytes(tiles))) {
    kernel_->matmul(job);
    return false;
  }
  if (panels < job.panel_count)
    kernel_->matmul(part_of(job, 0, rows, panels, job.panel_count - panels));
  if (rows < job.row_count)
    kernel_->matmul(part_of(job, rows, job.row_count - rows, 0, job.panel_count));
  return true;
}

// The panels are read in place, unless our kernel multiplies BF16 weights as floats.
bool OneDnnMatmul::multiply_floats(const Matmul& job) const {
  const size_t row_bytes = size_t{kernel_->input == Encoding::kBf16 ? 2U : 4U} * columns_;
  const size_t panel_bytes = kPanelRows * row_bytes;
  const bool widens = panel_bytes != job.layout->panel_bytes;
  uint8_t* x = staging(kTileRows * row_bytes + (widens ? job.panel_count * panel_bytes : 0));
  if (x == nullptr) return false;
  uint8_t* widened = x + kTileRows * row_bytes;
  if (widens) widen(job.panels, job.panel_count * job.layout->panel_bytes, widened);
  const uint8_t* panels = widens ? widened : job.panels;

  auto* tile = reinterpret_cast<float*>(job.scratch);
  for (ptrdiff_t first = 0; first < job.row_count; first += kTileRows) {
    for (ptrdiff_t row = 0; row < kTileRows; ++row)
      std::memcpy(x + row * row_bytes, job.rows[first + row], row_bytes);
    for (ptrdiff_t panel = 0; panel < job.panel_count; panel += kTilePanels) {
      if (!product_(x, panels + panel * panel_bytes, tile)) return false;
      for (ptrdiff_t row = 0; row < kTileRows; ++row) {
        std::copy_n(tile + row * kTileOutputs, kTileOutputs,
                    job.out + (first + row) * job.out_stride + panel * kPanelRows);
      }
    }
  }
  return true;
}

bool OneDnnMatmul::multiply_bytes(const Matmul& job) const {
  const size_t rows = job.row_count;
  const size_t outputs = size_t{kPanelRows} * job.panel_count;
  uint8_t* weights = staging((outputs + rows) * columns_ + outputs * rows * sizeof(int32_t));
  if (weights == nullptr) return false;
  uint8_t* x = weights + outputs * columns_;
  auto* sums = reinterpret_cast<int32_t*>(x + rows * columns_);
  const auto panel_of = [&](size_t output) {
    return job.panels + output / kPanelRows * job.layout->panel_bytes;
  };

  for (size_t output = 0; output < outputs; output += kPanelRows)
    untranspose(panel_of(output) + forms::kInt8.header_bytes(), columns_,
                weights + output * columns_);
  for (size_t row = 0; row < rows; ++row)
    std::memcpy(x + row * columns_, job.rows[row] + kQ8RowCodes, columns_);
  if (!onednn::multiply_bytes(weights, x, job.row_count, static_cast<int>(outputs), columns_, sums))
    return false;

  for (size_t output = 0; output < outputs; output += kPanelRows) {
    const auto* scales = reinterpret_cast<const float*>(panel_of(output));
    for (size_t row = 0; row < rows; ++row) {
      const auto header = load_unaligned<Q8RowHeader>(job.rows[row]);
      for (size_t lane = 0; lane < kPanelRows; ++lane) {
        const auto sum =
            static_cast<int32_t>(int64_t{sums[(output + lane) * rows + row]} + header.bias);
        job.out[row * job.out_stride + output + lane] =
            static_cast<float>(sum) * scales[lane] * header.scale;
      }
    }
  }
  return true;
}

}  // namespace runtime
