// The wording of the errors of read_errors.h.
#include "transfer/read_errors.h"

namespace shardkeep {

void fail_in_file(const Error& error, const Store& store, const Manifest& manifest, int file) {
  const std::string path = store.path_of(manifest.file_name(file));
  const std::vector<std::string> names = manifest.names_in_files({file});
  throw error.within(concat(path, ", which holds ", short_list(names), ", cannot be read: "),
                     names.empty() ? "" : unquoted_key(names.front()), path);
}

void fail_checksum(const Store& store, const Manifest& manifest, int array, int file,
                   const char* unit, std::int64_t offset) {
  const std::string path = store.path_of(manifest.file_name(file));
  const std::string name = manifest.array_names().at(array);
  fail({.code = ErrorCode::Damaged, .key = unquoted_key(name), .path = path}, path,
       " is damaged: the ", unit, " at byte ", offset, ", a part of ", name,
       ", fails its checksum; restore the file, or load an earlier checkpoint");
}

}  // namespace shardkeep
