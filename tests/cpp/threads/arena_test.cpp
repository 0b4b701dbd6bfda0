#include "threads/arena.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>
#include <stdexcept>

namespace runtime {
namespace {

constexpr size_t kMegabyte = size_t{1} << 20;

bool is_resident(uint8_t* byte) {
  unsigned char state = 0;
  uint8_t* page = byte - reinterpret_cast<size_t>(byte) % getpagesize();
  EXPECT_EQ(mincore(page, 1, &state), 0);
  return (state & 1) != 0;
}

TEST(ArenaTest, AllocationsAreZeroedAlignedAndApart) {
  Arena arena;
  for (const size_t bytes : {size_t{1}, size_t{63}, kMegabyte, size_t{65}, kMegabyte + 1}) {
    uint8_t* start = arena.allocate(bytes);
    EXPECT_EQ(reinterpret_cast<size_t>(start) % (bytes < kMegabyte ? 64 : 4096), 0U);
    EXPECT_EQ(static_cast<size_t>(std::count(start, start + bytes, 0)), bytes);
    std::fill_n(start, bytes, 0xff);
  }
  EXPECT_FALSE(arena.binding_denied());
}

TEST(ArenaTest, LargeAllocationsCostNothingUntilTouched) {
  Arena arena;
  for (const size_t bytes : {200 * kMegabyte, 200 * kMegabyte, 700 * kMegabyte}) {
    uint8_t* start = arena.allocate(bytes);
    EXPECT_EQ(start[0]++, 0);
    EXPECT_EQ(start[bytes - 1]++, 0);
    EXPECT_TRUE(is_resident(start));
    EXPECT_FALSE(is_resident(start + bytes / 2));
  }
}

TEST(ArenaTest, StillAllocatesWhenBindingIsDenied) {
  Arena arena(1023);
  EXPECT_EQ(arena.allocate(100)[99], 0);
  EXPECT_TRUE(arena.binding_denied());
}

TEST(ArenaTest, RefusesImpossibleRequests) {
  EXPECT_THROW(Arena(-2), std::invalid_argument);
  EXPECT_THROW(Arena(1024), std::invalid_argument);
  EXPECT_THROW(Arena().allocate(~size_t{0}), std::bad_alloc);
}

}  // namespace
}  // namespace runtime
