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

std::optional<std::string> read_file(Store& store, const std::string& name,
                                     std::int64_t max_bytes) {
  const auto file = open_if_present(store, name);
  if (!file) return std::nullopt;
  std::string contents(std::min(file->size(), max_bytes), '\0');
  file->read(0, mutable_bytes_of(contents));
  return contents;
}

void write_file(Store& store, const std::string& name, Bytes contents) {
  const auto file = store.create(name);
  file->append(contents);
  file->close();
}

}  // namespace shardkeep
