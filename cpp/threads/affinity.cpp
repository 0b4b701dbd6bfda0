#include "threads/affinity.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"

namespace runtime {
namespace {

constexpr int kMaxCpus = 8192;

}  // namespace

Affinity::Affinity(const std::vector<int>& cpus) : mask_(cpus.empty() ? 0 : kMaxCpus / 64) {
  for (const int cpu : cpus) {
    require(cpu >= 0 && cpu < kMaxCpus, "no such CPU");
    mask_[cpu / 64] |= uint64_t{1} << (cpu % 64);
  }
}

Affinity Affinity::of_this_thread() {
  Affinity current({});
  current.mask_.resize(kMaxCpus / 64);
  if (syscall(SYS_sched_getaffinity, 0, kMaxCpus / 8, current.mask_.data()) < 0) {
    current.mask_.clear();
  }
  return current;
}

bool Affinity::apply_to_this_thread() const {
  return mask_.empty() || syscall(SYS_sched_setaffinity, 0, kMaxCpus / 8, mask_.data()) == 0;
}

}  // namespace runtime
