#include "store/store.h"

#include <algorithm>

#include "base/error.h"

namespace shardkeep {

std::unique_ptr<FileReader> open_if_present(Store& store, const std::string& name) {
  try {
    return store.open(name);
  } catch (const Error& error) {
    if (error.cause() != Cause::NotFound) throw;
    return nullptr;
  }
}

std::string read_range(FileReader& file, std::int64_t offset, std::int64_t bytes) {
  std::string contents(bytes, '\0');
  file.read(offset, mutable_bytes_of(contents));
  return contents;
}

std::optional<std::string> read_file(Store& store, const std::string& name,
                                     std::int64_t max_bytes) {
  const auto file = open_if_present(store, name);
  if (!file) return std::nullopt;
  return read_range(*file, 0, std::min(file->size(), max_bytes));
}

void write_file(Store& store, const std::string& name, Bytes contents) {
  const auto file = store.create(name);
  file->append(contents);
  file->close();
}

}  // namespace shardkeep
