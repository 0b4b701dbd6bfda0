#include <algorithm>
#include <cmath>
#include <span>

#include "base/arithmetic.h"
#include "kernels/tuning.h"
#include "support/encoded.h"
#include "support/tiers.h"
#include "support/weights.h"

namespace runtime {
namespace {

int sixteenths_at(const Q8Block& block, int column) {
  return 16 * block.codes[column] + (block.rests[column % 16] >> (column / 16 * 4) & 15) - 8;
}

Row with_rests(const uint8_t* bytes, int width) {
  Row row;
  for (const Q8Block& block :
       std::span(reinterpret_cast<const Q8Block*>(bytes), width / kBlockColumns)) {
    for (int i = 0; i < kBlockColumns; ++i)
      row.push_back(block.scale / 16.0 * sixteenths_at(block, i));
  }
  return row;
}

// A row of Q8Blocks under one scale for each 256 columns. A block's share of that scale has 11
// bits.
Row in_runs(const uint8_t* bytes, int width) {
  const std::span blocks(reinterpret_cast<const Q8Block*>(bytes), width / kBlockColumns);
  Row row;
  for (size_t first = 0; first < blocks.size(); first += 8) {
    const auto run = blocks.subspan(first, std::min<size_t>(8, blocks.size() - first));
    const float unit = std::ranges::max(run, {}, &Q8Block::scale).scale;
    for (const Q8Block& block : run) {
      const double share = unit > 0 ? std::nearbyint(double{block.scale} * (2048 / unit)) : 0;
      for (int i = 0; i < kBlockColumns; ++i)
        row.push_back(unit * std::floor(sixteenths_at(block, i) * share / 32768 + 0.5));
    }
  }
  return row;
}

// The reference multiplies what the encoded rows hold, so only the kernel's own error remains.
class Product {
 public:
  Product(const Kernels& tier, Weights weights, const Table& inputs)
      : tier_(&tier),
        kernel_(tier.forms[weights.matrix->format().form]),
        weights_(std::move(weights)) {
    Row weight_norms;
    for (const Row& weight : weights_.values[0]) weight_norms.push_back(norm(weight));
    for (const Row& input : inputs) {
      rows_.push_back(owned_.emplace_back(encoded(tier, kernel_.input, input)).get());
      const Row x = decoded(kernel_.input, rows_.back(), weights_.matrix->columns());
      expected_.push_back(times(weights_.values[0], x));
      const std::string_view name = weights_.matrix->format().name;
      if (const bool runs = rounds_input_to_bytes(tier, name); runs || reads_rests(tier, name)) {
        const Row many = (runs ? in_runs : with_rests)(rows_.back(), weights_.matrix->columns());
        expected_of_many_.push_back(times(weights_.values[0], many));
      }
      norms_.push_back(plus({}, weight_norms, norm(x)));
    }
  }

  // Null if the kernel would not read them.
  std::shared_ptr<uint8_t> convert(int count, size_t room) const {
    auto bytes = aligned_bytes(room);
    const int blocks = weights_.matrix->layout().blocks;
    const bool is_used = kernel_.convert != nullptr &&
                         kernel_.convert(rows_.data(), count, blocks, bytes.get(), room) > 0;
    return is_used ? bytes : nullptr;
  }

  Table multiply(int first, int count, const uint8_t* converted = nullptr) const {
    static const auto scratch = aligned_bytes(kMatmulScratchBytes);
    const Matrix& matrix = *weights_.matrix;
    const ptrdiff_t width = ptrdiff_t{matrix.panels()} * kPanelRows;
    const ptrdiff_t stride = width + 3;
    std::vector<float> out(count * stride, NAN);
    kernel_.matmul({.layout = &matrix.layout(),
                    .panels = matrix.panel(0, 0),
                    .panel_count = matrix.panels(),
                    .rows = &rows_[first],
                    .row_count = count,
                    .out = out.data(),
                    .out_stride = stride,
                    .scratch = scratch.get(),
                    .upcoming = matrix.panel(0, 0),
                    .converted = converted});
    Table results;
    for (auto row = out.begin(); row != out.end(); row += stride) {
      EXPECT_TRUE(std::all_of(row + matrix.rows(), row + width, [](float x) { return x == 0; }));
      EXPECT_TRUE(std::isnan(row[width])) << "wrote past the last panel";
      results.emplace_back(row, row + matrix.rows());
    }
    return results;
  }

  void check(int count) const {
    const Table results = multiply(0, count);
    // The terms' roundings are independent, so they add up as a random walk does.
    const bool is_rounded = count > 16 && !expected_of_many_.empty();
    const Table& expected = is_rounded ? expected_of_many_ : expected_;
    const double rounding = is_rounded && !kernel_.uses_tiles
                                ? 2 * kFixedNoise
                                : tile_noise(*tier_, weights_.matrix->format().name, count);
    const double noise = kFloatNoise + 4 * rounding / std::sqrt(weights_.matrix->columns());
    for (int row = 0; row < count; ++row) {
      for (size_t i = 0; i < results[row].size(); ++i) {
        if (std::abs(results[row][i] - expected[row][i]) <= noise * norms_[row][i]) continue;
        FAIL() << weights_.matrix->format().name << ", " << weights_.matrix->columns()
               << " columns, row " << row << " of " << count << ", output " << i << ": "
               << results[row][i] << " is not " << expected[row][i];
      }
    }
  }

 private:
  const Kernels* tier_;
  FormKernels kernel_;
  Weights weights_;
  std::vector<std::shared_ptr<uint8_t>> owned_;
  std::vector<const uint8_t*> rows_;
  Table expected_;
  Table expected_of_many_;  // where many rows are read otherwise than few
  Table norms_;             // the input's times the weight's
};

Product random_product(const Kernels& tier, const Format& format, MatrixShape shape, int rows) {
  Random random;
  shape.skipped_columns %= format.source_columns;
  return {tier, random_weights(format.name, shape, random), random.table(rows, shape.columns)};
}

SUITE_ON_EVERY_TIER(MatmulTest);

TEST_P(MatmulTest, EveryRowCountMatchesFloat64) {
  for (const Format& format : all_formats()) {
    const Product product = random_product(tier(), format, {1, 37, 64, 0}, 67);
    for (int rows = 1; rows <= 20; ++rows) product.check(rows);
    for (const int rows : {33, 49, 67}) product.check(rows);
  }
}

TEST_P(MatmulTest, OddPanelCountsAndSlicesInsideASuperblock) {
  for (const Format& format : all_formats()) {
    for (const MatrixShape& shape : {MatrixShape{1, 1, 32, 224}, MatrixShape{1, 16, 512, 0},
                                     MatrixShape{1, 17, 320, 224}, MatrixShape{1, 135, 96, 96}}) {
      const Product product = random_product(tier(), format, shape, 17);
      for (const int rows : {1, 2, 17}) product.check(rows);
    }
  }
}

// Later slabs start inside a superblock.
TEST_P(MatmulTest, DepthsPastOneSlab) {
  for (const Format& format : all_formats()) {
    const Product product = random_product(tier(), format, {1, 17, 134 * kBlockColumns, 64}, 17);
    for (const int rows : {1, 9, 17}) product.check(rows);
  }
}

TEST_P(MatmulTest, FloatRowsOfAnyLength) {
  for (const char* name : {"F32", "F16", "BF16"}) {
    for (const int columns : {1, 2, 15, 31, 33, 65, 101}) {
      const Product product = random_product(tier(), find_format(name), {1, 21, columns, 0}, 35);
      for (const int rows : {1, 35}) product.check(rows);
    }
  }
}

// Equal inputs all encode as ±127, which is where a 16-bit sum of byte products would saturate.
TEST_P(MatmulTest, ExtremeCodesDoNotSaturate) {
  for (const Format& format : all_formats()) {
    Random random;
    Table inputs(17, Row(256, 1));
    inputs[1] = inputs[5] = Row(256, -1);
    const Product product(tier(), random_weights(format.name, {1, 32, 256, 0}, random), inputs);
    for (const int rows : {2, 9, 17}) product.check(rows);
  }
}

TEST_P(MatmulTest, RowIsTheSameAloneAndAmongOthers) {
  constexpr int kRows = 19;
  for (const Format& format : all_formats()) {
    const Product product = random_product(tier(), format, {1, 40, 320, 32}, kRows);
    const Table together = product.multiply(0, kRows);
    for (const int count : {1, 2, 3, 4, 5, 9}) {
      const int first = kRows - 2 * count;
      const Table among(together.begin() + first, together.begin() + first + count);
      EXPECT_LE(worst_error(product.multiply(first, count), among),
                batch_noise(tier(), format.name, kRows))
          << format.name << ", " << count << " rows";
    }
  }
}

// Speculation rests on this.
TEST_P(MatmulTest, ADraftsRowsHaveTheBitsOfOne) {
  constexpr int kRows = 16;
  for (const Format& format : all_formats()) {
    if (tier().forms[format.form].input != Encoding::kQ8) continue;
    const Product product = random_product(tier(), format, {1, 100, 576, 96}, kRows);
    const Table together = product.multiply(0, kRows);
    for (int count = 1; count <= 9; ++count) {
      EXPECT_EQ(product.multiply(0, count), Table(together.begin(), together.begin() + count))
          << format.name << ", " << count << " rows";
    }
  }
}

// Fixed point takes its unit from a whole slab, of which one block may be nearly all.
TEST_P(MatmulTest, OutliersZerosAndNansStayInTheirRows) {
  for (const char* name : {"Q8_0", "Q4_K", "Q6_K", "IQ4_XS", "MXFP4", "FP8_128"}) {
    Random random;
    Table inputs = random.table(18, 1024);
    inputs[0][5] = 1e4;
    std::fill_n(inputs[1].begin() + 32, 32, -1e6);
    inputs[2] = Row(1024, 0);
    inputs[3] = plus({}, inputs[3], 1e-12);
    inputs[17][700] = NAN;
    const Product product(tier(), random_weights(name, {1, 32, 1024, 0}, random), inputs);
    product.check(17);
    const Table results = product.multiply(0, 18);
    EXPECT_EQ(Table(results.begin(), results.end() - 1), product.multiply(0, 17)) << name;
    EXPECT_TRUE(std::ranges::none_of(results[17], [](double x) { return std::isfinite(x); }))
        << name;
  }
}

// Strassen's sums of rows are exact, and no row's outlier or NaN reaches its partner.
TEST_P(MatmulTest, ManyRowsGiveTheBitsOfFewer) {
  constexpr int kRows = 139;
  constexpr int kFewer = 32;
  for (const char* name : {"Q8_0", "IQ4_XS", "IQ4_NL"}) {
    for (const int blocks : {1, 21}) {
      Random random;
      Table inputs = random.table(kRows, blocks * kBlockColumns);
      std::fill_n(inputs[0].begin(), 32, 1e6);
      std::fill_n(inputs[1].begin(), 32, -1e6);
      inputs[3][7] = NAN;
      inputs[4][7] = INFINITY;
      const Product product(
          tier(), random_weights(name, {1, 64, blocks * kBlockColumns, 0}, random), inputs);
      const Table together = product.multiply(0, kRows);
      for (const int first : {0, 50, kRows - kFewer}) {
        const Table fewer = product.multiply(first, kFewer);
        for (int row = first; row < first + kFewer; ++row) {
          if (row != 3 && row != 4) {
            EXPECT_EQ(together[row], fewer[row - first]) << name << ", row " << row;
          }
        }
      }
    }
  }
}

// So many rows and columns that a kernel which converts them itself takes them in parts.
TEST_P(MatmulTest, ConvertingRowsAheadChangesNoResult) {
  for (const char* name : {"Q4_K", "Q6_K", "Q8_0", "FP8_128"}) {
    const Format& format = find_format(name);
    if (tier().forms[format.form].convert == nullptr) continue;
    const Product product = random_product(tier(), format, {1, 40, 134 * kBlockColumns, 64}, 270);
    EXPECT_EQ(product.convert(16, 4 << 20), nullptr) << name;
    EXPECT_EQ(product.convert(270, 1 << 20), nullptr) << name;
    for (const int rows : {33, 270}) {
      const auto converted = product.convert(rows, 4 << 20);
      ASSERT_NE(converted, nullptr) << name;
      product.check(rows);
      EXPECT_EQ(product.multiply(0, rows, converted.get()), product.multiply(0, rows)) << name;
    }
  }
}

TEST_P(MatmulTest, TuningChangesNoResult) {
  const Tuning usual = tuning;
  for (const auto& [name, columns] : {std::pair{"Q8_0", 2304},
                                      {"Q8_0", 320},
                                      {"Q4_K", 2304},
                                      {"Q6_K", 2304},
                                      {"IQ4_KS", 2304},
                                      {"FP8_128", 2304}}) {
    const Product product = random_product(tier(), find_format(name), {1, 105, columns, 64}, 41);
    for (const int rows : {1, 2, 11, 41}) {
      const Table expected = product.multiply(0, rows);
      for (const Tuning other : {Tuning{1, 0, Fetch::kIntoL2, 1, 1},
                                 Tuning{3, 1 << 16, Fetch::kFirstLine, 128 << 10, 512}}) {
        tuning = other;
        EXPECT_EQ(product.multiply(0, rows), expected) << name << ", " << rows << " rows";
      }
      tuning = usual;
    }
  }
}

TEST_P(MatmulTest, HalvedFloatsGiveTheSameBits) {
  const Format& format = find_format("F32");
  const MatrixShape shape{1, 37, 70, 0};
  Random random;
  Bytes source = random_source(format, shape, random);
  for (size_t at = 0; at < source.size(); at += sizeof(float)) source[at] = source[at + 1] = 0;
  const auto matrix = packed(format, shape, source);
  const Table values = dequantized(tier(), *matrix);
  const Product product(tier(), {matrix, {values}}, random.table(19, shape.columns));
  const Table one = product.multiply(0, 1);
  const Table many = product.multiply(0, 19);

  ASSERT_TRUE(matrix->halve());
  EXPECT_FALSE(matrix->halve());
  EXPECT_EQ(dequantized(tier(), *matrix), values);
  EXPECT_EQ(product.multiply(0, 1), one);
  EXPECT_EQ(product.multiply(0, 19), many);

  source[source.size() - sizeof(float)] = 1;
  EXPECT_FALSE(packed(format, shape, source)->halve());
}

TEST_P(MatmulTest, DeterministicKernelsIgnoreTheBatch) {
  for (const Format& format : all_formats()) {
    const Product product =
        random_product(*deterministic_kernels(&tier()), format, {1, 16, 64, 0}, 17);
    EXPECT_EQ(product.multiply(0, 17)[16], product.multiply(16, 1)[0]) << format.name;
  }
}

}  // namespace
}  // namespace runtime
