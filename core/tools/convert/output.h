// New files that take their names only when they are all complete.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "store/store.h"

namespace shardkeep {

/// The permission bits that a new file gets.
struct FileMode {
  /// Without it, they are what the umask gives. An Output takes those of a file that it replaces.
  std::optional<int> exact = {};
  /// The permissions of the source. Whoever may not read that gets no access to the new file.
  int source = 0777;

  /// The permissions of the subfolder that the file lies in, if that has to be made.
  std::optional<int> folder = {};

  void apply(Store& store, const std::string& name) const;
};

/// Files are written under scratch names, and renamed. A bucket cannot rename, but shows a file
/// only once it is complete. There a file is written under its own name, unless an obsolete one has
/// that and must stay for now: then it is copied from its scratch name.
class Output {
 public:
  /// `obsolete` are the files to delete, in this order. They include any that new ones replace.
  Output(Store& store, std::vector<std::string> obsolete, FileMode mode, std::int64_t memory,
         Clock& clock);
  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;
  /// Unless they were published, it deletes the new files.
  ~Output();

  /// The caller closes it.
  std::unique_ptr<FileWriter> create(const std::string& name, std::int64_t bytes,
                                     const std::optional<FileMode>& mode = {});
  void write(const std::string& name, std::string_view contents,
             const std::optional<FileMode>& mode = {});
  /// In the order in which they were created.
  void publish();

 private:
  struct File {
    std::string name;
    std::string written_as;
    std::int64_t bytes;
    /// Whether it has taken an obsolete file's place as it was closed.
    bool is_in_place;
  };

  void make_directories_for(const std::string& name, std::optional<int> mode);
  void give_name(const File& file);

  Store* store_;
  std::vector<std::string> obsolete_;
  FileMode mode_;
  std::int64_t memory_;
  Clock* clock_;
  std::vector<File> files_;
  std::vector<std::string> made_directories_;
};

/// A new name for a file that has yet to get its own.
std::string unpublished_name(Clock& clock);
/// The save id in the name of a file that an Output has left behind.
std::optional<std::string> unpublished_id(std::string_view name);

/// Passes a whole file to `out`, and closes that. `each` is told the bytes as they go.
void copy_file(FileReader& file, FileWriter& out, const std::function<void(std::int64_t)>& each);

}  // namespace shardkeep
