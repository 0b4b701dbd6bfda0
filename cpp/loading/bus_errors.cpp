#include "loading/bus_errors.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <mutex>

namespace runtime {
namespace {

// Past so many, all of a range is given up: a file that was cut short has millions of bad pages.
constexpr int kMaxFaults = 256;

const size_t kPageBytes = sysconf(_SC_PAGESIZE);
std::atomic<GuardedRange*> ranges{nullptr};
std::mutex changing;
struct sigaction displaced{};
std::atomic<bool> has_passed_on{false};

bool mend(uint8_t* address) {
  for (GuardedRange* range = ranges; range != nullptr; range = range->next) {
    uint8_t* start = range->start;
    if (start == nullptr || address < start || address >= start + range->size) continue;
    if (++range->faults > kMaxFaults) return range->lose(start, range->size);
    return range->lose(address - (address - start) % kPageBytes, kPageBytes);
  }
  return false;
}

void on_bus_error(int number, siginfo_t* info, void* /*context*/) {
  const int saved = errno;
  const bool is_fault = info->si_code > 0;  // and not sent by a process
  if (!is_fault || !mend(static_cast<uint8_t*>(info->si_addr))) {
    // The displaced handler may in turn hand the signal back, which must then end the process.
    sigaction(number, &displaced, nullptr);
    if (has_passed_on.exchange(true)) signal(number, SIG_DFL);
    if (!is_fault) raise(number);  // a fault comes again by itself
  }
  errno = saved;
}

}  // namespace

size_t page_bytes() { return kPageBytes; }

bool GuardedRange::lose(uint8_t* first, size_t length) {
  // Noted first, so whoever reads the zeros finds them noted.
  const auto from = reinterpret_cast<uintptr_t>(first);
  for (uintptr_t known = lost_from; from < known;) lost_from.compare_exchange_weak(known, from);
  for (uintptr_t known = lost_to; from + length > known;)
    lost_to.compare_exchange_weak(known, from + length);
  constexpr int kZeros = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
  return mmap(first, length, PROT_READ, kZeros, -1, 0) != MAP_FAILED;
}

bool GuardedRange::has_lost(const uint8_t* first, size_t length) const {
  const auto from = reinterpret_cast<uintptr_t>(first);
  return from < lost_to && from + length > lost_from;
}

GuardedRange& guard_range(uint8_t* start, size_t size) {
  keep_guarding();
  const std::scoped_lock lock(changing);
  GuardedRange* range = ranges;
  while (range != nullptr && range->start != nullptr) range = range->next;
  if (range == nullptr) ranges = range = new GuardedRange{.next = ranges};
  range->size = size;
  range->lost_from = UINTPTR_MAX;
  range->lost_to = range->faults = 0;
  range->start = start;
  return *range;
}

void keep_guarding() {
  const std::scoped_lock lock(changing);
  struct sigaction action{};
  sigaction(SIGBUS, nullptr, &action);
  if (action.sa_sigaction == on_bus_error) return;
  displaced = action;
  has_passed_on = false;
  action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &action, nullptr);
}

}  // namespace runtime
