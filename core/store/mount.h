// What kind of file system a path lies on.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace shardkeep {

struct Mount {
  /// Local stands for all whose caches are coherent, such as Lustre.
  enum class Kind : std::uint8_t { Local, Nfs, Gcsfuse, Mountpoint, OtherFuse };

  Kind kind = Kind::Local;
  std::filesystem::path point = "/";
  /// The device, and the directory of it that is mounted.
  std::string source = {};
  /// Such as "ext4" or "fuse.gcsfuse".
  std::string type = {};

  [[nodiscard]] bool is_memory() const { return type == "tmpfs" || type == "ramfs"; }
  [[nodiscard]] bool is_on_network() const;
  [[nodiscard]] bool is_fuse() const { return kind != Kind::Local && kind != Kind::Nfs; }

  /// The mount of the absolute `path`, by the text of /proc/self/mountinfo.
  static Mount of(const std::filesystem::path& path, std::string_view table);
  static Mount of(const std::filesystem::path& path);
};

/// "<host name>/<boot id>". It tells hosts apart, whose device and inode numbers may well be equal.
std::string machine_identity();

/// The part of such an identity that all containers on one machine share: the kernel's boot id, or
/// the whole identity if it has none.
std::string_view physical_machine(std::string_view identity);

}  // namespace shardkeep
