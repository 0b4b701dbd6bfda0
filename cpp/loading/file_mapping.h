#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "loading/source_file.h"

namespace runtime {

struct GuardedRange;

// A whole file in the address space, so that its cached bytes are used without a copy. Reading it
// is always safe: a page that the file cannot give shows zeros, where it would raise SIGBUS. What
// was read counts only if `check` passes afterwards. Any thread may call any method.
class FileMapping {
 public:
  // Throws std::runtime_error if the file has changed or cannot be mapped.
  explicit FileMapping(std::shared_ptr<SourceFile> file);
  ~FileMapping();
  FileMapping(const FileMapping&) = delete;
  FileMapping& operator=(const FileMapping&) = delete;

  const uint8_t* bytes(int64_t offset, size_t length) const;
  // Going by two pages. A wrong answer costs time alone.
  bool is_cached(int64_t offset, size_t length) const;
  // Throws std::runtime_error unless these bytes have been the file's own all along.
  void check(int64_t offset, size_t length) const;
  // Takes their pages out of the process, and notes them as read.
  void release(int64_t offset, size_t length, Caching caching) const;
  // Lets go of the file. Only zeros are left.
  void close() const;

 private:
  std::shared_ptr<SourceFile> file_;
  uint8_t* start_ = nullptr;
  size_t size_;
  uint64_t inode_ = 0;
  bool sees_cache_ = false;
  GuardedRange* guard_;
};

}  // namespace runtime
