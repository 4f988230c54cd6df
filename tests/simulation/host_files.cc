#include "host_files.h"

#include <fcntl.h>

#include <algorithm>

#include "store/descriptor.h"
#include "system_calls.h"

namespace shardkeep::simulation {
namespace {

void require(int code, const char* action, const FileSystem::Path& path) {
  if (code != 0) fail_to(action, path, code);
}

}  // namespace

class HostFiles::Reader final : public FileReader {
 public:
  Reader(HostFiles& files, std::string path, const Inode& inode)
      : files_(&files), path_(std::move(path)), inode_(&inode), size_(std::ssize(inode.bytes())) {}

  [[nodiscard]] std::int64_t size() const override { return size_; }

  void read(std::int64_t offset, MutableBytes out) override {
    const int code = files_->perform("read", path_, [&] {
      if (!files_->remoteness_.is_remote || files_->disk_->find(path_) == inode_) return 0;
      files_->chaos_->count(Event::StaleHandle);
      return ESTALE;
    });
    if (code != 0) fail_to("read", path_, code);
    if (offset + std::ssize(out) > std::ssize(inode_->bytes())) fail_truncated(path_, size_);
    std::ranges::copy(bytes_of(inode_->bytes()).subspan(offset, out.size()), out.begin());
  }

 private:
  HostFiles* files_;
  std::string path_;
  const Inode* inode_;
  std::int64_t size_;
};

int HostFiles::perform(std::string_view verb, const std::string& path,
                       const std::function<int()>& effect) {
  const Chaos::Fate fate = chaos_->meet(Chaos::Medium::Disk, verb, path);
  if (fate == Chaos::Fate::Fails) return chaos_->dice().pick({EIO, ENOSPC});
  const int code = effect();
  if (fate == Chaos::Fate::Succeeds) return code;
  return remoteness_.is_remote && chaos_->dice().one_in(2) ? effect() : EIO;
}

int HostFiles::change(std::string_view verb, const std::string& path,
                      const std::function<int(Inode&, const std::string&)>& effect) {
  const std::size_t slash = path.rfind('/');
  const std::string parent = path.substr(0, std::max<std::size_t>(slash, 1));
  return perform(verb, path, [&] {
    misses_.erase(path);
    listings_.erase(parent);
    Inode* directory = disk_->find(parent);
    return directory == nullptr ? ENOENT : effect(*directory, path.substr(slash + 1));
  });
}

void HostFiles::forget_listings_without(const std::string& name) {
  std::erase_if(listings_,
                [&](const auto& one) { return std::ranges::count(one.second.names, name) == 0; });
}

std::string HostFiles::identity(const Path& path) {
  const Inode* inode = nullptr;
  const int code = perform(
      "stat", path, [&] { return (inode = disk_->find(path.native())) == nullptr ? ENOENT : 0; });
  // A host's local tier is a disk of its own.
  return code == 0 ? std::to_string(chaos_->scheduler().process().host) + "/" +
                         std::to_string(inode->number()) +
                         (path.native().starts_with("/local") ? "L" : "")
                   : "";
}

bool HostFiles::is_directory(const Path& path) {
  return perform("stat", path, [&] {
           const Inode* inode = disk_->find(path.native());
           return inode != nullptr && inode->is_directory() ? 0 : ENOTDIR;
         }) == 0;
}

std::optional<std::vector<std::string>> HostFiles::list(const Path& path) {
  std::optional<std::vector<std::string>> names;
  const int code = perform("list", path, [&] {
    if (const Inode* directory = disk_->find(path.native())) {
      names.emplace();
      for (const auto& [name, inode] : directory->entries()) names->push_back(name);
    }
    return 0;
  });
  require(code, "list", path);
  const Time now = chaos_->scheduler().now();
  if (const auto cached = listings_.find(path);
      cached != listings_.end() && now < cached->second.expiry) {
    if (names != cached->second.names) {
      chaos_->count(Event::StaleListing);
      chaos_->note("STALE", path.native());
    }
    return cached->second.names;
  }
  if (names && remoteness_.listing_life > Time(0)) {
    listings_[path] = {*names, now + remoteness_.listing_life};
  }
  return names;
}

void HostFiles::make_directory(const Path& path) {
  const int code = change("mkdir", path, [&](Inode& directory, const std::string& name) {
    if (name.empty() || directory.child(name) != nullptr) return EEXIST;
    directory.relink("", name, &disk_->make_inode(true));
    return 0;
  });
  require(code, "create the directory", path);
}

void HostFiles::sync(const Path& path) {
  divert_next_open(*this);
  posix_file_system(IoMode::Plain).sync(path);
}

std::unique_ptr<FileWriter> HostFiles::create(const Path& path, Existing existing,
                                              const FilePlan& plan) {
  divert_next_open(*this);
  return posix_file_system(IoMode::Plain).create(path, existing, plan);
}

std::unique_ptr<FileReader> HostFiles::open(const Path& path) {
  const Inode* inode = nullptr;
  const int code = perform("open", path, [&] {
    inode = disk_->find(path.native());
    const Time now = chaos_->scheduler().now();
    if (const auto miss = misses_.find(path); miss != misses_.end() && now < miss->second) {
      chaos_->count(Event::CachedMiss);
      return ENOENT;
    }
    if (inode == nullptr) misses_[path] = now + remoteness_.miss_life;
    return inode == nullptr ? ENOENT : 0;
  });
  require(code, "open", path);
  return std::make_unique<Reader>(*this, path, *inode);
}

void HostFiles::rename(const Path& from, const Path& to) {
  const std::string old_name = from.filename();  // the engine renames within a directory only
  const int code = change("rename", to, [&](Inode& directory, const std::string& name) {
    Inode* inode = directory.child(old_name);
    if (inode == nullptr) return ENOENT;
    directory.relink(old_name, name, inode);
    return 0;
  });
  require(code, "replace", to);
}

void HostFiles::link(const Path& from, const Path& to) {
  const int code = change("link", to, [&](Inode& directory, const std::string& name) {
    Inode* inode = disk_->find(from.native());
    if (inode == nullptr) return ENOENT;
    if (directory.child(name) != nullptr) return EEXIST;
    directory.relink("", name, inode);
    return 0;
  });
  require(code, "link", to);
}

void HostFiles::remove(const Path& path) {
  const int code = change("remove", path, [](Inode& directory, const std::string& name) {
    const Inode* inode = directory.child(name);
    if (inode != nullptr && inode->entries().empty()) directory.relink(name, "", nullptr);
    return 0;
  });
  if (code != ENOENT) require(code, "delete", path);
}

void HostFiles::remove_directory(const Path& path) { remove(path); }

int HostFiles::open_handle(Handle& handle, int flags) {
  if ((flags & O_CREAT) == 0) {
    return (handle.inode = disk_->find(handle.path)) == nullptr ? ENOENT : 0;
  }
  return change("create", handle.path, [&](Inode& directory, const std::string& name) {
    handle.inode = directory.child(name);
    if (handle.inode != nullptr) return (flags & O_EXCL) != 0 ? EEXIST : 0;
    directory.relink("", name, handle.inode = &disk_->make_inode(false));
    return 0;
  });
}

int HostFiles::write(Handle& handle, std::string_view bytes) {
  const int code = perform("write", handle.path, [&] {
    if (handle.path.ends_with(".distcp") && disk_->is_full()) return ENOSPC;
    handle.inode->write(handle.offset, bytes);
    return 0;
  });
  if (code == ENOSPC) {
    handle.inode->write(handle.offset, bytes.substr(0, chaos_->dice().below(std::ssize(bytes))));
  }
  handle.offset += bytes.size();
  return code;
}

int HostFiles::sync_handle(const Handle& handle) {
  return perform("fsync", handle.path, [&] {
    handle.inode->sync();
    return 0;
  });
}

}  // namespace shardkeep::simulation
