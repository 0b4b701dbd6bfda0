#include "loading/file_mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <stdexcept>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "loading/bus_errors.h"

namespace runtime {
namespace {

constexpr size_t kLargestFolio = size_t{2} << 20;  // a fault may map all of one

uint64_t inode_of(int descriptor) {
  struct stat status{};
  fstat(descriptor, &status);
  return status.st_ino;
}

bool is_resident(const uint8_t* address) {
  unsigned char state = 0;
  const uint8_t* page = address - reinterpret_cast<uintptr_t>(address) % page_bytes();
  return mincore(const_cast<uint8_t*>(page), 1, &state) == 0 && (state & 1) != 0;
}

// A miss has the kernel fetch that page, so the next probe must ask for another.
bool reads_at_once(int descriptor, int64_t offset, size_t length) {
  thread_local std::minstd_rand random(gettid());
  uint8_t byte = 0;
  const iovec target{&byte, 1};
  const auto place = offset + static_cast<int64_t>(random() % length);
  return preadv2(descriptor, &target, 1, place, RWF_NOWAIT) == 1;
}

}  // namespace

FileMapping::FileMapping(std::shared_ptr<SourceFile> file)
    : file_(std::move(file)), size_(round_up<size_t>(file_->size(), kLargestFolio) + page_bytes()) {
  file_->with_descriptor([&](int descriptor) {
    void* start = mmap(nullptr, size_, PROT_READ, MAP_SHARED, descriptor, 0);
    if (start == MAP_FAILED) throw std::runtime_error("the file cannot be mapped");
    start_ = static_cast<uint8_t*>(start);
    inode_ = inode_of(descriptor);
  });
  // To a user who may not write the file, the kernel shows every page as cached: even one past the
  // end, which gives that away.
  sees_cache_ = !is_resident(start_ + size_ - 1);
  guard_ = &guard_range(start_, size_);
}

FileMapping::~FileMapping() {
  guard_->retire();
  munmap(start_, size_);
}

const uint8_t* FileMapping::bytes(int64_t offset, size_t length) const {
  const int64_t size = file_->size();
  require(offset >= 0 && offset <= size && std::cmp_less_equal(length, size - offset),
          "a read lies outside its file");
  return start_ + offset;
}

bool FileMapping::is_cached(int64_t offset, size_t length) const {
  const uint8_t* first = bytes(offset, length);
  if (length == 0 || guard_->has_lost(first, length)) return false;
  if (sees_cache_) return is_resident(first + length / 3) && is_resident(first + 2 * length / 3);
  bool is_cached = true;
  file_->with_descriptor([&](int descriptor) {
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
    for (int probe = 0; probe < 2 && is_cached; ++probe)
      is_cached = reads_at_once(descriptor, offset, length);
  });
  return is_cached;
}

void FileMapping::check(int64_t offset, size_t length) const {
  keep_guarding();
  file_->with_descriptor([&](int descriptor) {
    if (inode_of(descriptor) != inode_) throw std::runtime_error(SourceFile::kChanged);
  });
  if (guard_->has_lost(bytes(offset, length), length))
    throw std::runtime_error("a part of the file could not be read");
}

void FileMapping::release(int64_t offset, size_t length, Caching caching) const {
  const size_t first = bytes(offset, length) - start_;
  const size_t from = first - first % kLargestFolio;
  madvise(start_ + from, round_up(first + length, kLargestFolio) - from, MADV_DONTNEED);
  file_->with_descriptor([&](int descriptor) {
    file_->note_read(descriptor, offset, length, caching == Caching::kDrop);
  });
}

void FileMapping::close() const { guard_->lose(start_, size_); }

}  // namespace runtime
