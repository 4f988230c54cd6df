#include "tools/paths.h"

#include "base/error.h"
#include "manager/step_directory.h"
#include "manifest/file_names.h"

namespace shardkeep {

bool is_listable(Store& store) {
  bool exists = false;
  succeeds([&] { exists = store.list("").has_value(); });
  return exists;
}

bool is_native_step_name(const std::string& name) {
  return step_number(StepStyle::Native, name).has_value();
}

bool is_step_name(const std::string& name) {
  return is_native_step_name(name) || step_number(StepStyle::Xla, name);
}

std::string enclosing_checkpoint(const std::string& path) {
  const std::size_t slash = path.rfind('/');
  if (slash == std::string::npos || slash == 0) return path;
  const std::string parent = path.substr(0, slash);
  const std::string name = path.substr(slash + 1);
  if (data_file_number(name)) {  // a native data file lies one directory further down
    const std::string above = enclosing_checkpoint(parent);
    return above == parent ? path : above;
  }
  return Listing::of(std::vector{name}).others.empty() ? parent : path;
}

}  // namespace shardkeep
