// Errors that name the data file and the key which a failed read concerns.
#pragma once

#include <cstdint>
#include <string>

#include "base/error.h"
#include "manifest/manifest.h"
#include "store/store.h"

namespace shardkeep {

/// The key for an ErrorDetails, from one of the quoted names that a Manifest gives for messages.
inline std::string unquoted_key(const std::string& quoted) {
  return quoted.empty() ? "" : quoted.substr(1, quoted.size() - 2);
}

/// Rethrows `error`, which concerns a data file, naming the file and the keys in it.
[[noreturn]] void fail_in_file(const Error& error, const Store& store, const Manifest& manifest,
                               int file);

/// Throws for bytes of `array` that fail their checksum. `unit` is what the checksum covers, such
/// as "block", and `offset` is where that begins in the file.
[[noreturn]] void fail_checksum(const Store& store, const Manifest& manifest, int array, int file,
                                const char* unit, std::int64_t offset);

}  // namespace shardkeep
