#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "kernels/kernels.h"
#include "kernels/tuning.h"
#include "quant/format.h"
#include "threads/arena.h"
#include "threads/pool.h"

namespace runtime {

// Throws for values that the kernels cannot work with. No kernel may be running.
void set_tuning(const Tuning& chosen);

// Times products on every worker at once, each over weights of its own that no cache still holds.
class MatmulTrial {
 public:
  // `bytes` of weights for each worker, on its team's node.
  MatmulTrial(std::shared_ptr<Pool> pool, const Kernels& kernels, const std::vector<int>& nodes,
              size_t bytes);

  // With the tuning that is set, over the next `share` of the weights. It is the time in which
  // workers that stole from each other would end, so one that is interrupted counts for little.
  double seconds(const Format& format, int rows, double share);

 private:
  std::shared_ptr<Pool> pool_;
  const Kernels* kernels_;
  size_t bytes_;
  size_t position_ = 0;
  std::vector<std::unique_ptr<Arena>> arenas_;
  std::vector<uint8_t*> memory_;  // each team's input, then each of its workers' part
};

}  // namespace runtime
