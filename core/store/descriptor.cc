// The system calls on an open file, and what their failures mean.
#include "store/descriptor.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <system_error>
#include <utility>

#include "base/error.h"
#include "store/store.h"

namespace shardkeep {
namespace {

ErrorCode code_of_errno(int code) {
  if (code == ENOENT) return ErrorCode::FileNotFound;
  if (code == ESTALE) return ErrorCode::Stale;
  if (code == ENOSPC || code == EDQUOT) return ErrorCode::NoSpace;
  if (code == EEXIST) return ErrorCode::AlreadyExists;
  if (code == ENOSYS || code == ENOTSUP || code == EXDEV) return ErrorCode::UnsupportedByStore;
  return ErrorCode::StorageFailed;
}

const char* way_out(int code) {
  switch (code) {
    case ENOSPC:
    case EDQUOT: return "; free some space (an overwrite needs room for both checkpoints)";
    case EACCES:
    case EPERM:
    case EROFS: return "; check the permissions, or choose another path";
    default: return "";
  }
}

}  // namespace

void fail_to(const char* action, const std::filesystem::path& path, int code) {
  if (code == ENOTDIR) fail_for_file(path.string());
  fail({.code = code_of_errno(code), .path = path.string()}, "cannot ", action, " ", path.string(),
       ": ", std::generic_category().message(code), way_out(code));
}

Descriptor::Descriptor(std::filesystem::path path, int flags) : path_(std::move(path)) {
  do {
    fd_ = ::open(path_.c_str(), flags | O_CLOEXEC, 0666);
  } while (fd_ < 0 && errno == EINTR);
}

Descriptor::~Descriptor() {
  if (valid()) ::close(fd_);
}

bool Descriptor::set_direct(bool is_direct) {
  if (is_direct == is_direct_) return true;
  if (is_direct && has_refused_direct_) return false;
  if (::fcntl(fd_, F_SETFL, is_direct ? O_DIRECT : 0) != 0) {
    has_refused_direct_ = true;
    return false;
  }
  is_direct_ = is_direct;
  return true;
}

bool Descriptor::should_retry() {
  if (errno != EINVAL || !is_direct_) return errno == EINTR;
  has_refused_direct_ = true;
  return set_direct(false);
}

void Descriptor::write(Bytes data) {
  while (!data.empty()) {
    const ssize_t count = ::write(fd_, data.data(), data.size());
    if (count < 0 && should_retry()) continue;
    if (count <= 0) fail_to("write", path_, count == 0 ? EIO : errno);
    data = data.subspan(count);
  }
}

void Descriptor::read(std::int64_t offset, MutableBytes out, std::int64_t needed) {
  for (std::int64_t done = 0; done < needed;) {
    const ssize_t count = ::pread(fd_, out.data() + done, out.size() - done, offset + done);
    if (count < 0 && should_retry()) continue;
    if (count < 0) fail_to("read", path_);
    if (count == 0) fail_truncated(path_.string(), offset + done);
    done += count;
  }
}

void Descriptor::drop_cached(std::int64_t offset, std::int64_t length) const {
  ::posix_fadvise(fd_, offset, length, POSIX_FADV_DONTNEED);
}

void Descriptor::close() {
  if (::close(std::exchange(fd_, -1)) != 0) fail_to("close", path_);
}

void advise_huge_pages(std::intptr_t address, std::int64_t size) {
  const std::int64_t start = round_up(address, limits::kHugePageBytes);
  const std::int64_t length =
      (address + size - start) / limits::kHugePageBytes * limits::kHugePageBytes;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address is a framework's
  if (length > 0) ::madvise(reinterpret_cast<void*>(start), length, MADV_HUGEPAGE);
}

DirectBuffer::DirectBuffer(std::int64_t size) {
  const std::size_t length = size + limits::kHugePageBytes;
  void* start = ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) {
    fail(ErrorCode::Other, "there is no memory left for ", size, " bytes of buffers");
  }
  mapping_ = {static_cast<std::byte*>(start), length};
  const auto address = reinterpret_cast<std::intptr_t>(start);
  bytes_ = mapping_.subspan(round_up(address, limits::kHugePageBytes) - address, size);
  ::madvise(start, length, MADV_DONTFORK);
  ::madvise(bytes_.data(), bytes_.size(), MADV_HUGEPAGE);
}

DirectBuffer::~DirectBuffer() { ::munmap(mapping_.data(), mapping_.size()); }

}  // namespace shardkeep
