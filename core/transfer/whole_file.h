// Checks or copies a whole data file, against the checksum that its writer took of all its bytes.
#pragma once

#include <cstdint>
#include <string>

#include "communication/session.h"
#include "store/store.h"

namespace shardkeep {

/// What a file should have.
struct FileChecksum {
  std::int64_t bytes = 0;
  std::uint32_t crc = 0;
};

// Any thread may call these. They use the session only to tell it of their progress.

/// Reads the whole file, and returns whether it is as expected. Throws if it cannot be opened.
bool is_file_intact(Session& session, Store& store, const std::string& name,
                    const FileChecksum& expected);

struct FileCopy {
  Store* from;
  std::string from_name;
  Store* to;
  std::string to_name;
  FileChecksum expected;
  /// What the buffers may take, in bytes.
  std::int64_t memory = 0;
};

/// Copies a file durably. Throws ErrorCode::FileLost if the source is missing, and
/// ErrorCode::Damaged if it is not as expected. The copy is then not completed.
void copy_file(Session& session, const FileCopy& copy);

}  // namespace shardkeep
