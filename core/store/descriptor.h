// Building blocks for POSIX files: a file descriptor, errno as an Error, and memory for O_DIRECT.
#pragma once

#include <cerrno>
#include <cstdint>
#include <filesystem>

#include "base/bytes.h"

namespace shardkeep {

/// Throws "cannot ACTION PATH: ...", with the ErrorCode that fits the error number `code`.
[[noreturn]] void fail_to(const char* action, const std::filesystem::path& path, int code = errno);

/// An open file, which the destructor closes. read() and write() repeat short and interrupted
/// calls. If the file system refuses a direct transfer, they go on through the page cache.
class Descriptor {
 public:
  /// Opens the file. If that fails, valid() is false and errno tells why.
  Descriptor(std::filesystem::path path, int flags);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  [[nodiscard]] bool valid() const { return fd_ >= 0; }
  [[nodiscard]] int get() const { return fd_; }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Turns O_DIRECT on or off. Returns false if the file system refuses.
  bool set_direct(bool is_direct);

  /// Writes all of `data`, after what was written before.
  void write(Bytes data);
  /// Fills at least `needed` bytes of `out`. Throws ErrorCode::Damaged if the file ends first.
  void read(std::int64_t offset, MutableBytes out, std::int64_t needed);

  /// Asks the page cache to drop the clean pages of a range. A length of 0 runs to the end.
  void drop_cached(std::int64_t offset, std::int64_t length) const;
  /// Closes the file and, unlike the destructor, throws if that fails.
  void close();

 private:
  /// Whether the transfer that has just failed is worth another attempt. Turns O_DIRECT off for
  /// good if that was the cause.
  bool should_retry();

  std::filesystem::path path_;
  int fd_ = -1;
  bool is_direct_ = false;
  bool has_refused_direct_ = false;
};

/// Asks for huge pages under new memory that is about to be filled. One page fault then does the
/// work of hundreds.
void advise_huge_pages(std::intptr_t address, std::int64_t size);

/// Aligned memory for direct transfers. It asks for huge pages, which the device can take in one
/// piece. A forked child does not inherit it, because copy-on-write could part it from a transfer
/// that is under way.
class DirectBuffer {
 public:
  explicit DirectBuffer(std::int64_t size);
  DirectBuffer(const DirectBuffer&) = delete;
  DirectBuffer& operator=(const DirectBuffer&) = delete;
  ~DirectBuffer();

  [[nodiscard]] MutableBytes bytes() const { return bytes_; }

 private:
  MutableBytes mapping_;
  MutableBytes bytes_;
};

}  // namespace shardkeep
