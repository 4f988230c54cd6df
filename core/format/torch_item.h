// An item: the uncompressed zip around a tensor piece or a value that lets torch.load read it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "geometry/box.h"
#include "geometry/dtype.h"

namespace shardkeep {

/// The dtype that stock readers see: unsigned integers where torch has no such type.
std::string torch_dtype_name(const DType& dtype);

/// The bytes before and after a tensor piece's elements.
class TensorFrame {
 public:
  /// `file_offset` is where the item starts. The head is padded so that the elements are aligned.
  TensorFrame(const DType& dtype, const Box& box, std::int64_t file_offset);

  [[nodiscard]] const std::string& head() const { return head_; }
  /// Its length does not depend on the CRC.
  [[nodiscard]] std::string tail(std::uint32_t elements_crc) const;

 private:
  std::string head_;
  std::string directory_;
  std::int64_t header_offset_;
  std::int64_t element_bytes_;
};

/// The item of a value, from its pickle and the storages that it refers to, by key.
std::string frame_value(std::string_view pickle,
                        const std::vector<std::pair<std::string, std::string>>& storages = {});

}  // namespace shardkeep
