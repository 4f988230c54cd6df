// Tells the format of a foreign file, and has the checks that the readers of all formats share.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "manifest/manifest.h"

namespace shardkeep {

/// How much of a file's start it takes to tell its format.
inline constexpr std::int64_t kFileHeadBytes = 128;

/// The format that a file's name proves, if any.
std::optional<Format> format_of_name(std::string_view name);

/// The format of a file that begins with `head` and may be a checkpoint by itself. Returns nothing
/// for JSON, which may be an index of such files. For any other file it throws, and says what the
/// file is instead.
std::optional<Format> format_of_file(std::string_view head);

/// Throws ErrorCode::NotDownloaded if a file that begins with `head` is a Git LFS pointer.
void require_no_lfs_pointer(std::string_view head);

/// Throws ErrorCode::Unsupported if a name that a checkpoint gives for one of its files leads
/// outside its directory.
void require_name_within(const std::string& name);

/// Runs `work`. Any Error from it gets the file's `name` before its message, and its `path`.
auto about_file(const std::string& name, const std::string& path, const auto& work) {
  try {
    return work();
  } catch (const Error& error) {
    // A file without a name is the checkpoint itself, which the message names already.
    const std::string shown = name.substr(name.starts_with("../") ? 3 : 0);
    throw error.within(name.empty() ? "" : shown + ": ", /*key=*/"", path);
  }
}
auto about_file(const std::string& path, const auto& work) { return about_file(path, path, work); }

}  // namespace shardkeep
