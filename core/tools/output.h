// New files that take their names only when they are all complete.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "store/store.h"

namespace shardkeep {

/// Files are written under scratch names, and renamed. A bucket cannot rename, but shows a file
/// only once it is complete. There, what is obsolete has to go before the first file is written.
class Output {
 public:
  /// `obsolete` are the files to delete, in this order. They include any that new ones replace.
  Output(Store& store, std::vector<std::string> obsolete, std::int64_t memory, Clock& clock);
  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;
  /// Unless they were published, it deletes the new files.
  ~Output();

  /// The caller closes it.
  std::unique_ptr<FileWriter> create(const std::string& name, std::int64_t bytes);
  void write(const std::string& name, std::string_view contents);
  /// In the order in which they were created.
  void publish();

 private:
  struct File {
    std::string name;
    std::string written_as;
    std::int64_t bytes;
  };

  void remove_obsolete();

  Store* store_;
  std::vector<std::string> obsolete_;
  std::int64_t memory_;
  Clock* clock_;
  std::vector<File> files_;
  bool has_made_directory_ = false;
};

/// The save id in the name of a file that an Output has left behind.
std::optional<std::string> unpublished_id(std::string_view name);

/// Passes a whole file to `out`, and closes that. `each` is told the bytes as they go.
void copy_file(FileReader& file, FileWriter& out, const std::function<void(std::int64_t)>& each);

}  // namespace shardkeep
