#include "support/numbers.h"

#include <algorithm>
#include <cmath>

namespace runtime {

uint64_t Random::bits() {
  uint64_t mixed = state_ += 0x9e3779b97f4a7c15;
  mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
  mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
  return mixed ^ mixed >> 31;
}

Row Random::row(int width, double limit) {
  Row values(width);
  for (double& value : values) {
    value = static_cast<float>((static_cast<double>(bits() >> 11) * 0x1p-52 - 1) * limit);
  }
  return values;
}

Table Random::table(int rows, int width, double limit) {
  Table values(rows);
  for (Row& each : values) each = row(width, limit);
  return values;
}

Table Random::codes(int rows, int width) {
  Table values(rows, Row(width));
  for (Row& each : values) {
    for (int i = 0; i < width; ++i) each[i] = (i % 32 == 0 ? 127 : below(255) - 127) / 128.0;
  }
  return values;
}

std::vector<float> to_floats(const Row& row) { return {row.begin(), row.end()}; }

Row part_of(const Row& row, int first, int count) {
  return {row.begin() + first, row.begin() + first + count};
}

Row joined(Row left, const Row& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

Row plus(Row sum, const Row& term, double factor) {
  sum.resize(term.size());
  for (size_t i = 0; i < term.size(); ++i) sum[i] += factor * term[i];
  return sum;
}

double dot(const Row& a, const Row& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

double norm(const Row& row) { return std::sqrt(dot(row, row)); }

double largest_magnitude(const Row& row) {
  double largest = 0;
  for (const double value : row) {
    largest = std::isnan(value) ? HUGE_VAL : std::max(largest, std::abs(value));
  }
  return largest;
}

Row times(const Table& weight, const Row& x) {
  Row product(weight.size());
  for (size_t i = 0; i < weight.size(); ++i) product[i] = dot(weight[i], x);
  return product;
}

Row gated(Row gate, const Row& up) {
  for (size_t i = 0; i < gate.size(); ++i) gate[i] *= up[i] / (1 + std::exp(-gate[i]));
  return gate;
}

Row rms_normed(Row x, const Row& weight, double eps) {
  const double root = std::sqrt(dot(x, x) / static_cast<double>(x.size()) + eps);
  for (size_t i = 0; i < x.size(); ++i) x[i] *= weight[i] / root;
  return x;
}

Row rotated(Row x, const Row& angles, bool adjacent, double magnitude) {
  for (size_t pair = 0; pair < angles.size(); ++pair) {
    double& real = x[adjacent ? 2 * pair : pair];
    double& imaginary = x[adjacent ? 2 * pair + 1 : pair + angles.size()];
    const double cosine = std::cos(angles[pair]) * magnitude;
    const double sine = std::sin(angles[pair]) * magnitude;
    const double turned = real * cosine - imaginary * sine;
    imaginary = real * sine + imaginary * cosine;
    real = turned;
  }
  return x;
}

double relative_error(const Row& actual, const Row& expected) {
  if (actual.size() != expected.size()) return HUGE_VAL;
  const double difference = norm(plus(actual, expected, -1));
  if (!std::isfinite(difference)) return HUGE_VAL;
  return difference == 0 ? 0 : difference / norm(expected);
}

double worst_error(const Table& actual, const Table& expected) {
  if (actual.size() != expected.size() || actual.empty()) return HUGE_VAL;
  double worst = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    worst = std::max(worst, relative_error(actual[i], expected[i]));
  }
  return worst;
}

}  // namespace runtime
