// Writes new files so that they take their names only when all of them are complete.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/clock.h"
#include "store/file_mode.h"
#include "store/store.h"

namespace shardkeep {

/// A set of new files that appear together.
///
/// Each file is written under a scratch name, and renamed by publish(). A bucket cannot rename, but
/// shows a file only once it is complete. There a file is written under its own name, unless an
/// obsolete file has that name and must stay for now: then it is copied from its scratch name.
class Output {
 public:
  struct File {
    std::string name;
    std::string written_as;
    std::int64_t bytes = 0;
    /// Whether the file replaces the obsolete one of its name as it is closed.
    bool is_in_place = false;

    static auto fields(auto& self) {
      return std::tie(self.name, self.written_as, self.bytes, self.is_in_place);
    }
  };

  /// `obsolete` are the files to delete, in this order. They include any that new ones replace.
  Output(Store& store, std::vector<std::string> obsolete, FileMode mode, std::int64_t memory,
         Clock& clock);
  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;
  /// Deletes the new files and directories, unless publish() has begun to replace the old ones.
  ~Output();

  /// Starts a file of this size, which the caller has to close. `mode` overrides the Output's.
  /// A name may be used again only if its upload was lost (see repeat_lost_upload()).
  std::unique_ptr<FileWriter> create(const std::string& name, std::int64_t bytes,
                                     const std::optional<FileMode>& mode = {});
  /// Creates, fills and closes a small file.
  void write(const std::string& name, std::string_view contents,
             const std::optional<FileMode>& mode = {});
  /// Deletes the obsolete files, and gives the new ones their names in the order of their creation.
  /// Requires at least one file.
  void publish();

  // For files that several ranks write, and one publishes:

  [[nodiscard]] const std::vector<File>& files() const { return files_; }
  /// Takes on the closed files of another rank's Output, as if they had been created here.
  void adopt(const std::vector<File>& files) {
    files_.insert(files_.end(), files.begin(), files.end());
  }
  /// Gives up the files, which the destructor then leaves.
  void release() {
    files_.clear();
    made_directories_.clear();
  }

 private:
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

/// A new scratch name. It holds a save id, from which `shardkeep gc` tells its age.
std::string unpublished_name(Clock& clock);
/// The save id in such a name, or nothing for any other name.
std::optional<std::string> unpublished_id(std::string_view name);

/// Copies a whole file to `out`, and closes that. `each` is told the size of each part as it goes.
void copy_file(FileReader& file, FileWriter& out, const std::function<void(std::int64_t)>& each);

}  // namespace shardkeep
