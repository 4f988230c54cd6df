#include "system_calls.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

namespace shardkeep::simulation {
namespace {

struct OpenFile {
  HostFiles* files;
  HostFiles::Handle handle;
};

constexpr int kFirstDescriptor = 1 << 30;  // above all real ones

HostFiles* diverted = nullptr;
std::map<int, OpenFile> open_files;

OpenFile* find_open(int descriptor) {
  const auto found = open_files.find(descriptor);
  return found == open_files.end() ? nullptr : &found->second;
}

template <typename Result>
Result unless_failed(int code, Result result) {
  errno = code;
  return code == 0 ? result : -1;
}

}  // namespace

void divert_next_open(HostFiles& files) { diverted = &files; }

// NOLINTBEGIN(bugprone-reserved-identifier, misc-use-internal-linkage): the linker's names
extern "C" {

int __real_open(const char* path, int flags, mode_t mode);
int __real_fstat(int descriptor, struct stat* status);
ssize_t __real_write(int descriptor, const char* bytes, size_t count);
int __real_fsync(int descriptor);
int __real_close(int descriptor);

int __wrap_open(const char* path, int flags, mode_t mode) {
  if (diverted == nullptr) return __real_open(path, flags, mode);
  OpenFile file{std::exchange(diverted, nullptr), {path}};
  const int code = file.files->open_handle(file.handle, flags);
  const int descriptor = open_files.empty() ? kFirstDescriptor : open_files.rbegin()->first + 1;
  if (code == 0) open_files.emplace(descriptor, std::move(file));
  return unless_failed(code, descriptor);
}

int __wrap_fstat(int descriptor, struct stat* status) {
  if (find_open(descriptor) == nullptr) return __real_fstat(descriptor, status);
  *status = {};
  return 0;
}

ssize_t __wrap_write(int descriptor, const char* bytes, size_t count) {
  OpenFile* file = find_open(descriptor);
  if (file == nullptr) return __real_write(descriptor, bytes, count);
  return unless_failed(file->files->write(file->handle, {bytes, count}),
                       static_cast<ssize_t>(count));
}

int __wrap_fsync(int descriptor) {
  const OpenFile* file = find_open(descriptor);
  return file == nullptr ? __real_fsync(descriptor)
                         : unless_failed(file->files->sync_handle(file->handle), 0);
}

int __wrap_close(int descriptor) {
  return open_files.erase(descriptor) > 0 ? 0 : __real_close(descriptor);
}

}  // extern "C"

/// Stands in for machine_identity(). In a unity build the stores call the real one, so the storage
/// tells hosts apart by itself as well.
std::string simulated_machine() __asm__("__wrap__ZN9shardkeep16machine_identityB5cxx11Ev");
std::string simulated_machine() {
  return "host" + std::to_string(dynamic_cast<Scheduler&>(Threads::current()).process().host);
}
// NOLINTEND(bugprone-reserved-identifier, misc-use-internal-linkage)

}  // namespace shardkeep::simulation
