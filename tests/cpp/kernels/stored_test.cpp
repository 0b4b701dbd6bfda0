#include <algorithm>
#include <vector>

#include "support/encoded.h"
#include "support/tiers.h"
#include "support/weights.h"

namespace runtime {
namespace {

SUITE_ON_EVERY_TIER(StoredRows);

TEST_P(StoredRows, UsualTypesGiveTheImportersBytesAndThePackedKernelsBits) {
  Random random;
  int types = 0;
  for (const Format& format : all_formats()) {
    if (!format.is_usual) continue;
    SCOPED_TRACE(format.name);
    ++types;
    const MatrixShape shape{1, kPanelRows, 5 * format.source_columns, 0};
    const Bytes source = random_source(format, shape, random);
    const std::shared_ptr<Matrix> matrix = packed(format, shape, source);
    const PanelLayout& layout = matrix->layout();
    const FormKernels& kernel = tier().forms[format.form];
    const StoredPanel rows{source.data(), std::ssize(source) / kPanelRows, source.data()};

    Bytes panel(layout.panel_bytes, 0xa5);
    kernel.pack(rows, layout, panel.data());
    EXPECT_TRUE(std::equal(panel.begin(), panel.end(), matrix->panel(0, 0)));

    const auto row = encoded(tier(), Encoding::kQ8, random.row(shape.columns));
    const uint8_t* input = row.get();
    const auto scratch = aligned_bytes(kMatmulScratchBytes);
    std::vector<float> expected(kPanelRows);
    std::vector<float> found(kPanelRows);
    kernel.matmul({&layout, matrix->panel(0, 0), 1, &input, 1, expected.data(), kPanelRows,
                   scratch.get(), matrix->panel(0, 0)});
    kernel.multiply_stored(rows, layout, input, found.data());
    EXPECT_EQ(found, expected);
  }
  EXPECT_EQ(types, 8);
}

}  // namespace
}  // namespace runtime
