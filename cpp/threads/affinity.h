#pragma once

#include <cstdint>
#include <vector>

namespace runtime {

// A set of CPUs that a thread may run on.
class Affinity {
 public:
  // An empty list leaves threads where they are.
  explicit Affinity(const std::vector<int>& cpus);
  static Affinity of_this_thread();

  // False if the kernel refuses.
  bool apply_to_this_thread() const;

 private:
  std::vector<uint64_t> mask_;
};

}  // namespace runtime
