#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>

namespace runtime {

// How a read treats the page cache.
enum class Caching : uint8_t {
  kKeep,    // goes through it
  kBypass,  // takes what it has, and adds nothing
  kDrop,    // likewise, and frees each stretch of the file that has been read whole
  kIgnore,  // always asks the disk
};

// A file of weights. No descriptor stays open, as a model may have hundreds of shards.
// Failures throw std::runtime_error.
//
// The file is the same while its size, modification time and inode number are, but for the last on
// file systems that may number a file anew. If that number or the change time moves, samples of its
// bytes must match too.
class SourceFile {
 public:
  static constexpr const char* kChanged =
      "the file was changed or replaced while the model was using it";

  SourceFile(std::string path, int64_t size, int64_t modified_ns);

  // Any thread may call it. The bytes are those that the file had when it was first seen.
  std::shared_ptr<const uint8_t> read(int64_t offset, size_t length, Caching caching);
  // Has the kernel start on equally long reads, so that a disk works on many at once.
  void announce(std::span<const int64_t> offsets, size_t length) const;
  // Those reads, one after the other in `target`, through the page cache.
  void read_each(std::span<const int64_t> offsets, size_t length, uint8_t* target) const;

  int64_t size() const { return size_; }
  // Throws unless the file is unchanged.
  void with_descriptor(const std::function<void(int)>& use) const;
  // With `drop`, the page cache frees each stretch of the file that has been read whole.
  void note_read(int descriptor, int64_t offset, size_t length, bool drop);

 private:
  // Throws unless the descriptor is of this file, unchanged.
  void check(int descriptor) const;
  // A digest of the inode number and the change time. Throws if it is another file for sure.
  uint64_t hint_of(int descriptor) const;
  uint64_t sample(int descriptor) const;
  bool is_cached(int descriptor, int64_t offset, size_t length) const;

  std::string path_;
  int64_t size_;
  int64_t modified_ns_;
  uint64_t inode_ = 0;  // or 0, where it may change
  uint64_t sample_ = 0;
  mutable std::atomic<uint64_t> hint_ = 0;  // under which the samples last matched
  std::mutex noting_;
  std::unordered_map<int64_t, int64_t> bytes_read_;  // of each stretch that is partly read
};

}  // namespace runtime
