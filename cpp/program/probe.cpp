#include "program/probe.h"

#include <memory>

#include "base/error.h"
#include "ops/activations.h"
#include "ops/linear/tiling.h"

namespace runtime {

std::vector<float> probe(Pool& pool, int team, const Kernels& kernels, const Matrix& weight,
                         std::span<const float> rows) {
  const size_t columns = weight.columns();
  require(team >= 0 && team < pool.teams(), "a probe needs a team");
  require(rows.size() % columns == 0 && rows.size() / columns <= Tiling::kMaxRows,
          "a probe takes a few rows as wide as its weight");
  const int count = static_cast<int>(rows.size() / columns);
  const FormKernels& kernel = kernels.forms[weight.format().form];

  const auto arena = std::make_shared<Arena>();
  const Activations input(kernels, arena, count, weight.columns(), RowSet::kTokens,
                          {Encoding::kF32, kernel.input});
  for (int row = 0; row < count; ++row) {
    input.store(row, 0, &rows[row * columns], weight.columns());
    input.finish_row(row);
  }
  uint8_t* scratch = arena->allocate(kMatmulScratchBytes * pool.team_size(team));
  const ptrdiff_t stride = ptrdiff_t{weight.panels()} * kPanelRows;
  std::vector<float> products(stride * count * weight.count());

  const int tiles = ceil_div(weight.panels(), Tiling::kMaxPanels);
  pool.run([&](Worker& worker) {
    if (worker.team() != team) return;
    worker.share(weight.count() * tiles, [&](int task) {
      const int matrix = task / tiles;
      const int first = task % tiles * Tiling::kMaxPanels;
      const int panels = lesser(Tiling::kMaxPanels, weight.panels() - first);
      kernel.matmul(
          {&weight.layout(), weight.panel(matrix, first), panels, input.rows(kernel.input), count,
           &products[stride * count * matrix + ptrdiff_t{first} * kPanelRows], stride,
           scratch + kMatmulScratchBytes * worker.index(), weight.panel(matrix, first + panels)});
    });
  });
  return products;
}

}  // namespace runtime
