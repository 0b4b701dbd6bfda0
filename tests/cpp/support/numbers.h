// Random inputs, and plain float64 arithmetic to compare with.
#pragma once

#include <cstdint>
#include <vector>

namespace runtime {

using Row = std::vector<double>;
using Table = std::vector<Row>;

// SplitMix64, so that every platform tests the same numbers.
class Random {
 public:
  explicit Random(uint64_t seed = 1) : state_(seed) {}

  uint64_t bits();
  int below(int limit) { return static_cast<int>(bits() % limit); }
  // Uniform within ±`limit`, and exact as floats.
  Row row(int width, double limit = 1);
  Table table(int rows, int width, double limit = 1);
  // Rows that every input encoding holds without rounding.
  Table codes(int rows, int width);

 private:
  uint64_t state_;
};

std::vector<float> to_floats(const Row& row);
Row part_of(const Row& row, int first, int count);
Row joined(Row left, const Row& right);
Row plus(Row sum, const Row& term, double factor = 1);
double dot(const Row& a, const Row& b);
double norm(const Row& row);
double largest_magnitude(const Row& row);
Row times(const Table& weight, const Row& x);
Row gated(Row gate, const Row& up);
Row rms_normed(Row x, const Row& weight, double eps);
// Turns the leading pairs, (2i, 2i + 1) or (i, i + pairs), by `angles`.
Row rotated(Row x, const Row& angles, bool adjacent, double magnitude = 1);

// |actual - expected| / |expected|, of the worst row. Infinite for a NaN or another shape.
double relative_error(const Row& actual, const Row& expected);
double worst_error(const Table& actual, const Table& expected);

}  // namespace runtime
