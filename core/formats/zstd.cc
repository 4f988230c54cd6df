// Calls libzstd's streaming interface through dlopen.
#include "formats/zstd.h"

#include <dlfcn.h>

#include <algorithm>
#include <utility>

#include "base/budget.h"
#include "base/limits.h"

namespace shardkeep {
namespace {

/// The layout of both ZSTD_inBuffer and ZSTD_outBuffer.
struct Cursor {
  const void* data = nullptr;
  std::size_t size = 0;
  std::size_t position = 0;
};

/// The part of libzstd's stable interface that is needed here.
struct Library {
  void* (*create)();
  std::size_t (*destroy)(void*);
  std::size_t (*decompress)(void*, Cursor* out, Cursor* in);
  std::size_t (*size_of)(const void*);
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
  find(library.size_of, "ZSTD_sizeof_DStream");
  find(library.is_error, "ZSTD_isError");
  find(library.error_name, "ZSTD_getErrorName");
  return library;
}

const Library& library() {
  static const Library opened = open_library();
  return opened;
}

/// Decompresses into `plain`, and returns the size of the item. If that is above `kept`, the output
/// was only counted, and `plain` is of no use.
std::int64_t decompress(std::string_view frames, std::int64_t element_bytes, std::int64_t kept,
                        std::string& plain) {
  ZstdDecoder decoder;
  Bytes in = bytes_of(frames);
  std::int64_t dropped = 0;
  std::int64_t filled = 0;
  while (!decoder.is_at_end_of_frame() || !in.empty()) {
    if (filled == std::ssize(plain) && filled > kept) {
      dropped += std::exchange(filled, 0);
    } else if (filled == std::ssize(plain)) {
      const auto doubled = std::max(2 * filled, std::ssize(frames) + limits::kAlignment);
      plain.resize(std::min(doubled, kept + 1));
    } else if (in.empty()) {
      decoder.require_end_of_frame();
    }
    filled += decoder.decode(in, mutable_bytes_of(plain).subspan(filled));
    require_within(dropped + filled - element_bytes, limits::kDecompressedBytes,
                   "bytes that a compressed item may have besides its elements");
  }
  plain.resize(filled);
  return dropped + filled;
}

}  // namespace

ZstdDecoder::ZstdDecoder() : stream_(library().create(), library().destroy) {
  if (!stream_) throw std::bad_alloc();
}

std::int64_t ZstdDecoder::decode(Bytes& in, MutableBytes out) {
  // After a whole frame, libzstd would take a call without input for the start of another.
  if (in.empty() && is_at_end_of_frame_) return 0;
  Cursor input{.data = in.data(), .size = in.size()};
  Cursor output{.data = out.data(), .size = out.size()};
  const std::size_t pending = library().decompress(stream_.get(), &output, &input);
  if (library().is_error(pending) != 0) {
    fail_damaged("its zstd frame is damaged: ", library().error_name(pending));
  }
  is_at_end_of_frame_ = pending == 0;
  in = in.subspan(input.position);
  return static_cast<std::int64_t>(output.position);
}

std::int64_t ZstdDecoder::memory() const {
  return static_cast<std::int64_t>(library().size_of(stream_.get()));
}

void ZstdDecoder::require_end_of_frame() const {
  if (!is_at_end_of_frame_)
    fail_damaged("its zstd frame ends too early, so it is truncated or damaged");
}

std::string decompress_zstd(std::string_view frames, std::int64_t element_bytes) {
  std::string plain;
  // An unexpectedly large item is measured first, so that one past the limit takes little memory.
  const std::int64_t kept = element_bytes + limits::kUnmeasuredBytes;
  const std::int64_t bytes = decompress(frames, element_bytes, kept, plain);
  if (bytes > kept) decompress(frames, element_bytes, bytes, plain);
  return plain;
}

}  // namespace shardkeep
