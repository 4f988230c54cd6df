#include "store/file_mode.h"

namespace shardkeep {

void FileMode::apply(Store& store, const std::string& name) const {
  int mask = 0700;
  for (const int others : {0070, 0007}) {
    if ((source & others & 0444) != 0) mask |= others;
  }
  if (!exact && mask == kOpenToAll) return;
  const std::optional<int> now = store.mode(name);
  if (!now) return;
  const int wanted = exact.value_or(*now) & mask;
  if (wanted != *now) store.set_mode(name, wanted);
}

int readers_through(Store& store, const std::string& directory) {
  const int search_bits = store.mode(directory).value_or(FileMode::kOpenToAll) & 0111;
  return search_bits << 2;
}

std::unique_ptr<FileWriter> ModeSettingStore::create(const std::string& name,
                                                     const FilePlan& plan) {
  auto file = ForwardingStore::create(name, plan);
  mode_.apply(*this, name);
  return file;
}

void ModeSettingStore::replace(const std::string& name, const std::string& scratch,
                               Bytes contents) {
  ForwardingStore::replace(name, scratch, contents);
  mode_.apply(*this, name);
}

}  // namespace shardkeep
