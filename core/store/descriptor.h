// An open file, and errno as an Error.
#pragma once

#include <cerrno>
#include <cstdint>
#include <filesystem>

#include "base/bytes.h"

namespace shardkeep {

[[noreturn]] void fail_to(const char* action, const std::filesystem::path& path, int code = errno);

class Descriptor {
 public:
  /// If it fails, the result is not valid() and errno tells why.
  Descriptor(std::filesystem::path path, int flags);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  [[nodiscard]] bool valid() const { return fd_ >= 0; }
  [[nodiscard]] int get() const { return fd_; }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Turns O_DIRECT on or off. False if the file system refuses.
  bool set_direct(bool is_direct);

  // A direct transfer may be refused for its alignment. These then go on through the page cache.
  /// At the end of what was written before.
  void write(Bytes data);
  /// Fills at least `needed` bytes of `out`, or throws ErrorCode::Damaged.
  void read(std::int64_t offset, MutableBytes out, std::int64_t needed);

  /// Asks the page cache to let go of what is not dirty. A length of 0 runs to the end.
  void drop_cached(std::int64_t offset, std::int64_t length) const;
  void close();

 private:
  /// Whether a transfer that has failed is worth another attempt.
  bool recovers();

  std::filesystem::path path_;
  int fd_ = -1;
  bool is_direct_ = false;
  bool has_refused_direct_ = false;
};

/// Memory for direct transfers. Huge pages let the device take it in one piece, and a fork must not
/// share it while the device writes to it.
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
