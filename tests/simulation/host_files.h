// One host's view of a Disk. Files are written and synced by the core's own POSIX code, whose
// system calls end here; see system_calls.h.
#pragma once

#include <map>

#include "chaos.h"
#include "disk.h"
#include "store/file_system.h"

namespace shardkeep::simulation {

class HostFiles final : public FileSystem {
 public:
  /// How a mount such as NFS differs from a local disk.
  struct Remoteness {
    /// A request whose reply is lost is sent again, and a deleted file cannot be read on.
    bool is_remote = false;
    /// For how long it remembers that a name is missing, and what a directory holds. A change that
    /// this host makes there ends both.
    Time miss_life{0};
    Time listing_life{0};
  };
  struct Handle {
    std::string path;
    Inode* inode = nullptr;
    std::size_t offset = 0;
  };

  HostFiles(Chaos& chaos, Disk& disk, Remoteness remoteness)
      : chaos_(&chaos), disk_(&disk), remoteness_(remoteness) {}

  /// Forgets all listings but those that have this name.
  void forget_listings_without(const std::string& name);

  std::string identity(const Path& path) override;
  bool is_directory(const Path& path) override;
  bool is_link(const Path& /*path*/) override { return false; }
  std::optional<std::vector<std::string>> list(const Path& path) override;
  void make_directory(const Path& path) override;
  void sync(const Path& path) override;
  std::unique_ptr<FileWriter> create(const Path& path, Existing existing,
                                     const FilePlan& plan) override;
  std::unique_ptr<FileReader> open(const Path& path) override;
  void rename(const Path& from, const Path& to) override;
  void link(const Path& from, const Path& to) override;
  void remove(const Path& path) override;
  void remove_directory(const Path& path) override;

  // The system calls. Each returns an errno, or 0.
  int open_handle(Handle& handle, int flags);
  int write(Handle& handle, std::string_view bytes);
  int sync_handle(const Handle& handle);

 private:
  class Reader;
  struct CachedListing {
    std::vector<std::string> names;
    Time expiry;
  };

  int perform(std::string_view verb, const std::string& path, const std::function<int()>& effect);
  /// Gives `effect` the directory and the last name of `path`.
  int change(std::string_view verb, const std::string& path,
             const std::function<int(Inode&, const std::string&)>& effect);

  Chaos* chaos_;
  Disk* disk_;
  Remoteness remoteness_;
  std::map<std::string, Time> misses_;
  std::map<std::string, CachedListing> listings_;
};

}  // namespace shardkeep::simulation
