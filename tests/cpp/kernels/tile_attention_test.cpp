#include <algorithm>
#include <numeric>

#include "support/numbers.h"
#include "support/tiers.h"

namespace runtime {
namespace {

// Words of two halves, small enough that no sum overflows.
void fill_halves(float* words, ptrdiff_t count, Random& random) {
  for (ptrdiff_t i = 0; i < count; ++i) {
    const auto half = [&] { return static_cast<uint16_t>(random.below(3001) - 1500); };
    words[i] = __builtin_bit_cast(float, uint32_t{half()} << 16 | half());
  }
}

// The first queries see only part of the page.
std::vector<float> attend(const Kernels& tier, int queries, int key_width, int value_width) {
  constexpr ptrdiff_t kKeys = kPageTokens;
  Random random;
  std::vector<float> rows(static_cast<size_t>(queries) * key_width, 1e-4F);
  for (ptrdiff_t row = 0; row < queries; ++row)
    fill_halves(&rows[row * key_width], key_width / 2, random);
  std::vector<float> keys(kKeys * key_width, 1e-3F);
  fill_halves(keys.data(), kKeys / 2 * key_width, random);
  std::vector<float> values(kKeys * value_width, 1);
  fill_halves(&values[kKeys], kKeys / 2 * value_width, random);
  std::vector<int> positions(queries);
  std::iota(positions.begin(), positions.end(), 10);

  std::vector<float> softmaxes(static_cast<size_t>(queries) * (value_width + kSoftmaxTail));
  Prefetch nothing{};
  tier.attend({rows.data(), positions.data(), queries, keys.data(), values.data(), 0, key_width,
               value_width, INT32_MAX, softmaxes.data(), 0, 0},
              nothing);
  return softmaxes;
}

// Only large tiles of queries go to AMX, and the layers of the other tests are small.
TEST(TileAttentionTest, GivesTheBitsOfTheVectorKernel) {
  const auto has_tiles = [](const Kernels* tier) {
    return std::string_view(tier->name).starts_with("amx");
  };
  std::vector<const Kernels*> tiers;
  std::ranges::copy_if(tested_tiers(), std::back_inserter(tiers), has_tiles);
  if (tiers.empty()) GTEST_SKIP() << "the model of AMX needs AVX-512";
  for (const auto& [queries, keys, values] :
       {std::tuple{103, 96, 64}, {64, 128, 128}, {37, 576, 512}}) {
    const std::vector<float> expected = attend(select_kernels("avx512"), queries, keys, values);
    for (const Kernels* tier : tiers)
      EXPECT_EQ(attend(*tier, queries, keys, values), expected) << tier->name << ", " << keys;
  }
}

}  // namespace
}  // namespace runtime
