// Decompresses zstd, which Orbax uses by default, and stock DCP on request.
//
// The system's libzstd is opened at first use, because the Python package index has none to link
// against. Without it, everything here throws ErrorCode::Unsupported.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "base/bytes.h"

namespace shardkeep {

/// Decompresses one or more frames step by step, so that neither side has to be in memory whole.
class ZstdDecoder {
 public:
  ZstdDecoder();

  /// Decompresses until `in` is used up or `out` is full. Removes what it has used from the front
  /// of `in`, and returns the bytes written. Throws ErrorCode::Damaged for a bad frame.
  std::int64_t decode(Bytes& in, MutableBytes out);

  /// Throws ErrorCode::Damaged unless the input so far ends with a whole frame.
  void require_end_of_frame() const;
  [[nodiscard]] bool is_at_end_of_frame() const { return is_at_end_of_frame_; }
  /// The bytes that it holds, most of which are the window that the frame has asked for.
  [[nodiscard]] std::int64_t memory() const;

 private:
  std::unique_ptr<void, std::size_t (*)(void*)> stream_;
  bool is_at_end_of_frame_ = false;
};

/// Decompresses frames into memory. They are expected to hold `element_bytes` of a tensor, and
/// little else. Throws ErrorCode::Unsupported if they hold far more than that.
std::string decompress_zstd(std::string_view frames, std::int64_t element_bytes);

}  // namespace shardkeep
