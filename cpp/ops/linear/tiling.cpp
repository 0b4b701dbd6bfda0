#include "ops/linear/tiling.h"

namespace runtime {

Tiling::Tiling(const Matrix& weight, int rows, int granule, int wanted, bool on_tiles)
    : panels_(weight.panels()), rows_(rows) {
  // A task that streams its weights should last a few microseconds. One with more rows works on
  // pairs of panels, and unpacks them again for each tile of rows.
  constexpr size_t kStreamedBytes = 160 << 10;
  constexpr int kMinRows = 48;
  const bool streams = rows <= kStreamingRows;
  if (!streams) granule = 2;

  tile_rows_ = rows == 0 ? 1 : ceil_div(rows, ceil_div(rows, kMaxRows));
  tile_panels_ = kMaxPanels;
  if (on_tiles && !streams) {
    wanted = ceil_div(wanted, kTasksPerWorker);
    widen_for(wanted);
    granule = tile_panels_;
  }
  while (tile_panels_ > granule &&
         (tasks() < (streams ? wanted : 4 * wanted) ||
          (streams && tile_panels_ * weight.layout().panel_bytes > kStreamedBytes))) {
    tile_panels_ /= 2;
  }
  while (2 * tasks() < wanted && tile_rows_ >= 2 * kMinRows) tile_rows_ = ceil_div(tile_rows_, 2);
}

// The width at which the last worker ends soonest. Converting a task's input rows for AMX takes
// as long as multiplying them by a few panels.
void Tiling::widen_for(int workers) {
  constexpr int kPanelsOfSetUp = 3;
  const auto duration = [&](int panels) {
    tile_panels_ = panels;
    return ceil_div(tasks(), workers) * (panels + kPanelsOfSetUp);
  };
  int best = kMaxPanels;
  for (int panels = kMaxPanels - 2; panels > 0; panels -= 2) {
    if (duration(panels) < duration(best)) best = panels;
  }
  tile_panels_ = best;
}

}  // namespace runtime
