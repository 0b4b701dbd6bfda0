#include "loading/source_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstdlib>
#include <new>
#include <stdexcept>
#include <system_error>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/error.h"

namespace runtime {
namespace {

constexpr int64_t kSector = 4096;  // direct reads are aligned to it
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kBufferBytes = 2 * kHugePage;
// The kernel frees only whole folios, none of which crosses a multiple of this.
constexpr int64_t kStretch = int64_t{2} << 20;
constexpr int64_t kSamples = 8;  // sectors, spread evenly

[[noreturn]] void fail(int code) {
  if (code == ENOENT) throw std::runtime_error("the file was removed while the model was using it");
  throw std::runtime_error(std::generic_category().message(code));
}

int64_t nanoseconds(timespec time) { return time.tv_sec * 1'000'000'000 + time.tv_nsec; }

uint64_t lasting_inode(int descriptor) {
  // Older headers lack the last four: exFAT, FUSE, CIFS and SMB2.
  constexpr std::array<uint32_t, 7> kRenumbering = {
      MSDOS_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC, V9FS_MAGIC, 0x2011BAB0, 0x65735546, 0xFF534D42,
      0xFE534D42};
  struct statfs system{};
  struct stat status{};
  if (fstatfs(descriptor, &system) != 0 || fstat(descriptor, &status) != 0) fail(errno);
  const bool may_change =
      std::ranges::count(kRenumbering, static_cast<uint32_t>(system.f_type)) > 0;
  return may_change ? 0 : status.st_ino;
}

struct Descriptor {
  explicit Descriptor(const std::string& path)
      : number(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {  // it may now be a pipe
    if (number < 0) fail(errno);
  }
  ~Descriptor() { close(number); }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  const int number;
};

std::shared_ptr<uint8_t> allocate(size_t bytes, size_t alignment) {
  void* start = std::aligned_alloc(alignment, round_up(std::max(bytes, alignment), alignment));
  if (start == nullptr) throw std::bad_alloc();
  if (alignment == kHugePage) madvise(start, bytes, MADV_HUGEPAGE);
  return {static_cast<uint8_t*>(start), std::free};
}

// A thread reads into the same pages each time, unless its last read is still held. Those need no
// clearing, and are in the CPU's cache when they are packed.
std::shared_ptr<uint8_t> buffer_for(size_t bytes) {
  constexpr size_t kSmall = 64 << 10;
  thread_local std::shared_ptr<uint8_t> own;
  if (bytes < kSmall || bytes > kBufferBytes || own.use_count() > 1)
    return allocate(bytes, kSector);
  if (!own) own = allocate(kBufferBytes, kHugePage);
  return own;
}

// Reads at least `needed` of `most` bytes, and gives 0 or an errno.
int fill(int descriptor, uint8_t* target, int64_t offset, size_t needed, size_t most) {
  for (size_t done = 0; done < needed;) {
    const ssize_t count =
        pread(descriptor, target + done, most - done, offset + static_cast<int64_t>(done));
    if (count == 0) throw std::runtime_error(SourceFile::kChanged);
    if (count < 0 && errno != EINTR) return errno;
    done += std::max<ssize_t>(count, 0);
  }
  return 0;
}

}  // namespace

SourceFile::SourceFile(std::string path, int64_t size, int64_t modified_ns)
    : path_(std::move(path)), size_(size), modified_ns_(modified_ns) {
  const Descriptor file(path_);
  inode_ = lasting_inode(file.number);
  hint_ = hint_of(file.number);
  sample_ = sample(file.number);
}

std::shared_ptr<const uint8_t> SourceFile::read(int64_t offset, size_t length, Caching caching) {
  require(offset >= 0 && offset <= size_ && std::cmp_less_equal(length, size_ - offset),
          "a read lies outside its file");
  const Descriptor file(path_);
  check(file.number);
  const int64_t lead = offset % kSector;
  const size_t sectors = round_up(lead + length, size_t{kSector});
  const std::shared_ptr<uint8_t> buffer = buffer_for(sectors);

  int error = EINVAL;  // which is how a file system refuses direct reads
  if (caching == Caching::kIgnore ||
      (caching != Caching::kKeep && !is_cached(file.number, offset, length))) {
    if (fcntl(file.number, F_SETFL, O_DIRECT) == 0)
      error = fill(file.number, buffer.get(), offset - lead, lead + length, sectors);
  }
  if (error == EINVAL) {
    fcntl(file.number, F_SETFL, 0);
    if (caching != Caching::kKeep) posix_fadvise(file.number, 0, 0, POSIX_FADV_RANDOM);
    error = fill(file.number, buffer.get() + lead, offset, length, length);
  }
  if (error != 0) fail(error);
  check(file.number);  // a write sets the time before it changes a byte
  if (caching != Caching::kIgnore)
    note_read(file.number, offset, length, caching == Caching::kDrop);
  return {buffer, buffer.get() + lead};
}

void SourceFile::announce(std::span<const int64_t> offsets, size_t length) const {
  const Descriptor file(path_);
  for (const int64_t offset : offsets)
    posix_fadvise(file.number, offset, static_cast<int64_t>(length), POSIX_FADV_WILLNEED);
}

void SourceFile::read_each(std::span<const int64_t> offsets, size_t length, uint8_t* target) const {
  const Descriptor file(path_);
  check(file.number);
  posix_fadvise(file.number, 0, 0, POSIX_FADV_RANDOM);
  for (const int64_t offset : offsets) {
    if (const int error = fill(file.number, target, offset, length, length)) fail(error);
    target += length;
  }
  check(file.number);
}

void SourceFile::with_descriptor(const std::function<void(int)>& use) const {
  const Descriptor file(path_);
  check(file.number);
  use(file.number);
}

void SourceFile::check(int descriptor) const {
  const uint64_t hint = hint_of(descriptor);
  if (hint == hint_) return;
  if (sample(descriptor) != sample_) throw std::runtime_error(kChanged);
  hint_ = hint;
}

uint64_t SourceFile::hint_of(int descriptor) const {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) fail(errno);
  const bool is_another = inode_ != 0 && status.st_ino != inode_;
  if (is_another || status.st_size != size_ || nanoseconds(status.st_mtim) != modified_ns_)
    throw std::runtime_error(kChanged);
  return std::rotl(uint64_t{status.st_ino}, 32) ^ nanoseconds(status.st_ctim);
}

// Whole sectors, as the descriptor may be set to read directly.
uint64_t SourceFile::sample(int descriptor) const {
  posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
  const std::shared_ptr<uint8_t> sector = allocate(kSector, kSector);
  std::string bytes;
  for (int64_t index = 0; index < kSamples; ++index) {
    const int64_t offset = size_ / (2 * kSamples) * (2 * index + 1) / kSector * kSector;
    const size_t length = std::min(kSector, size_ - offset);
    if (const int error = fill(descriptor, sector.get(), offset, length, kSector)) fail(error);
    bytes.append(sector.get(), sector.get() + length);
  }
  return std::hash<std::string>{}(bytes);
}

// To a user who may not write the file, the kernel shows every page as cached: even those past the
// end, which gives that away.
bool SourceFile::is_cached(int descriptor, int64_t offset, size_t length) const {
  const auto has_pages = [descriptor](int64_t start, size_t bytes) {
    static const int64_t kPage = sysconf(_SC_PAGESIZE);
    bytes += start % kPage;
    void* mapping = mmap(nullptr, bytes, PROT_NONE, MAP_SHARED, descriptor, start - start % kPage);
    if (mapping == MAP_FAILED) return false;
    std::vector<unsigned char> pages(ceil_div<size_t>(bytes, kPage));
    const bool is_known = mincore(mapping, bytes, pages.data()) == 0;
    munmap(mapping, bytes);
    return is_known && std::ranges::all_of(pages, [](int page) { return (page & 1) != 0; });
  };
  return has_pages(offset, length) && !has_pages(round_up(size_, kStretch), 1);
}

void SourceFile::note_read(int descriptor, int64_t offset, size_t length, bool drop) {
  const int64_t end = offset + static_cast<int64_t>(length);
  for (int64_t start = offset - offset % kStretch; start < end; start += kStretch) {
    {
      const std::scoped_lock lock(noting_);
      int64_t& bytes = bytes_read_[start];
      bytes += std::min(end, start + kStretch) - std::max(offset, start);
      if (bytes < std::min(kStretch, size_ - start)) continue;
      bytes_read_.erase(start);
    }
    if (drop) posix_fadvise(descriptor, start, kStretch, POSIX_FADV_DONTNEED);
  }
}

}  // namespace runtime
