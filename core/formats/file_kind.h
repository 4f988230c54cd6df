// Tells a foreign file by its first bytes, as its name may be anything.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.h"

namespace shardkeep {

enum class FileKind : std::uint8_t { TorchZip, TorchLegacy, Safetensors, JsonIndex };

inline constexpr std::int64_t kFileKindBytes = 128;

/// Throws, saying what the file is instead, if it is none of these.
FileKind kind_of_file(std::string_view head);

void require_no_lfs_pointer(std::string_view head);

/// Throws if a name that a checkpoint gives for one of its files leads outside its directory.
void require_name_within(const std::string& name);

/// Runs `work`, and puts the file's name before any error from it.
auto about_file(const std::string& name, auto work) {
  try {
    return work();
  } catch (const Error& error) {
    if (name.empty()) throw;  // the file is the checkpoint, which the message names already
    throw Error(concat(name.substr(name.starts_with("../") ? 3 : 0), ": ", error.what()),
                error.code());
  }
}

}  // namespace shardkeep
