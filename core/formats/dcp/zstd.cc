// Calls libzstd's streaming interface through dlopen.
#include "formats/dcp/zstd.h"

#include <dlfcn.h>

#include <algorithm>
#include <memory>

#include "base/budget.h"
#include "base/limits.h"

namespace shardkeep {
namespace {

/// The layout of both ZSTD_inBuffer and ZSTD_outBuffer.
struct Cursor {
  const char* data = nullptr;
  std::size_t size = 0;
  std::size_t position = 0;
};

/// The part of libzstd's stable interface that is needed here.
struct Library {
  void* (*create)();
  std::size_t (*destroy)(void*);
  std::size_t (*decompress)(void*, Cursor* out, Cursor* in);
  unsigned (*is_error)(std::size_t);
  const char* (*error_name)(std::size_t);
};

Library open_library() {
  void* handle = ::dlopen("libzstd.so.1", RTLD_NOW | RTLD_LOCAL);
  const auto find = [&]<typename Function>(Function*& function, const char* name) {
    function = handle == nullptr ? nullptr : reinterpret_cast<Function*>(::dlsym(handle, name));
    if (function != nullptr) return;
    fail(ErrorCode::Unsupported,
         "it is compressed with zstd, and libzstd.so.1 is missing; install the system's package "
         "(libzstd1 or libzstd)");
  };
  Library library{};
  find(library.create, "ZSTD_createDStream");
  find(library.destroy, "ZSTD_freeDStream");
  find(library.decompress, "ZSTD_decompressStream");
  find(library.is_error, "ZSTD_isError");
  find(library.error_name, "ZSTD_getErrorName");
  return library;
}

/// Decompresses into `plain`, and returns the size of the item. If that is above `kept`, the output
/// was only counted, and `plain` is of no use.
std::int64_t decompress(std::string_view frames, std::int64_t element_bytes, std::int64_t kept,
                        std::string& plain) {
  static const Library zstd = open_library();
  const std::unique_ptr<void, decltype(zstd.destroy)> stream(zstd.create(), zstd.destroy);
  if (!stream) throw std::bad_alloc();
  std::int64_t dropped = 0;
  Cursor in{.data = frames.data(), .size = frames.size()};
  Cursor out;
  for (std::size_t pending = 1; pending != 0 || in.position < in.size;) {
    if (out.position == out.size && std::ssize(plain) > kept) {
      dropped += std::ssize(plain);
      out.position = 0;
    } else if (out.position == out.size) {
      const auto doubled = std::max(2 * std::ssize(plain), std::ssize(frames) + limits::kAlignment);
      plain.resize(std::min(doubled, kept + 1));
      out = {.data = plain.data(), .size = plain.size(), .position = out.position};
    } else if (in.position == in.size) {
      fail_damaged("its zstd frame ends too early, so it is truncated or damaged");
    }
    pending = zstd.decompress(stream.get(), &out, &in);
    if (zstd.is_error(pending) != 0) {
      fail_damaged("its zstd frame is damaged: ", zstd.error_name(pending));
    }
    require_within(dropped + static_cast<std::int64_t>(out.position) - element_bytes,
                   limits::kDecompressedBytes,
                   "bytes that a compressed item may have besides its elements");
  }
  plain.resize(out.position);
  return dropped + std::ssize(plain);
}

}  // namespace

std::string decompress_zstd(std::string_view frames, std::int64_t element_bytes) {
  std::string plain;
  // An unexpectedly large item is measured first, so that one past the limit takes little memory.
  const std::int64_t kept = element_bytes + limits::kUnmeasuredBytes;
  const std::int64_t bytes = decompress(frames, element_bytes, kept, plain);
  if (bytes > kept) decompress(frames, element_bytes, bytes, plain);
  return plain;
}

}  // namespace shardkeep
