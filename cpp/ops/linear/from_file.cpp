// Products with a matrix that has not been packed yet.
#include <algorithm>
#include <bit>

#include "ops/linear/projection.h"

namespace runtime {
namespace {

constexpr size_t kRoomBytes = size_t{1} << 20;

}  // namespace

size_t Projection::room_bytes() const {
  return std::max(kRoomBytes, weight_->layout().panel_bytes);
}

// A single row reads the usual types where they lie. Otherwise panels are packed into the room: one
// at a time for a few rows, so that it stays in the cache, and for more as many as share the work
// that a product does on its input.
void Projection::multiply_from_file(const PanelRange& range, Matmul job) const {
  const Matrix& weight = *weight_;
  const size_t panel_bytes = weight.layout().panel_bytes;
  const int batch = job.row_count <= Tiling::kStreamingRows
                        ? 1
                        : static_cast<int>(std::bit_floor(room_bytes() / panel_bytes));
  const int end = range.first + range.count;
  const uint8_t* upcoming = job.upcoming;
  const auto stored = [&](int index) {
    StoredPanel panel = weight.stored_panel(range.matrix, index);
    if (index + 1 == end) panel.upcoming = upcoming;
    return panel;
  };
  job.panels = job.upcoming = range.room;
  for (int first = range.first; first < end; first += batch) {
    job.panel_count = std::min(batch, end - first);
    if (job.row_count == 1 && weight.is_usual(first)) {
      kernel_->multiply_stored(stored(first), weight.layout(), job.rows[0], job.out);
    } else {
      for (int i = 0; i < job.panel_count; ++i) {
        weight.pack_panel(first + i, stored(first + i), kernel_->pack,
                          range.room + i * panel_bytes);
      }
      multiply(job);
    }
    job.out += ptrdiff_t{job.panel_count} * kPanelRows;
  }
}

}  // namespace runtime
