// Suites that run on every instruction set.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "support/precision.h"

namespace runtime {

class OnEveryTier : public testing::TestWithParam<const Kernels*> {
 protected:
  static const Kernels& tier() { return *GetParam(); }
};

inline std::string identifier(const Kernels& tier) {
  std::string name = tier.name;
  std::erase(name, '-');
  return name;
}

inline std::string tier_name(const testing::TestParamInfo<const Kernels*>& info) {
  return identifier(*info.param);
}

}  // namespace runtime

// Declares a suite whose TEST_Ps run once for each tier.
#define SUITE_ON_EVERY_TIER(Suite)                                            \
  using Suite = OnEveryTier; /* NOLINT(bugprone-macro-parentheses): a name */ \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(tested_tiers()), tier_name)
