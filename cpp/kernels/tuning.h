// How the kernels move data on this machine. No result depends on any of it.
#pragma once

#include <cstdint>

namespace runtime {

inline constexpr int kMaxStreams = 4;

// How a stream is fetched ahead. The last asks for one line of each block, and leaves the others to
// the hardware.
enum class Fetch : uint8_t { kIntoL1, kIntoL2, kFirstLine };

struct Tuning {
  // Panels that a product of few rows reads side by side. A core's prefetcher follows each stream
  // only a short way, so one alone leaves memory idle.
  int streams = 4;
  int stream_distance = 2048;  // bytes that are fetched ahead in each
  Fetch fetch = Fetch::kIntoL1;
  int slab_bytes = 20 << 10;  // of unpacked weights, for the first-level cache
  int block_rows = 128;       // input rows that pass over a slab, from the second-level cache
};

// One for the process, set while no kernel runs.
extern Tuning tuning;

}  // namespace runtime
