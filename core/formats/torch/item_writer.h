// Writes items. An item is the uncompressed zip around a tensor piece or a value that lets
// torch.load, and so stock DCP, read it.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "formats/torch/pickle_writer.h"
#include "formats/torch/zip_writer.h"
#include "geometry/box.h"
#include "geometry/dtype.h"

namespace shardkeep {

/// The dtype that stock readers see: unsigned integers where torch has no such type.
std::string torch_dtype_name(const DType& dtype);

/// Pickles a row-major tensor whose elements are the zip's entry data/<key>.
void pickle_tensor(PickleWriter& pickle, const DType& dtype, const Dims& shape,
                   const std::string& key);

/// The bytes of an item before and after a tensor piece's elements: its head and its tail.
class TensorFrame {
 public:
  TensorFrame(const DType& dtype, const Dims& sizes);

  // `file_offset` is where the item starts. The head is padded so that the elements are aligned.
  [[nodiscard]] std::int64_t item_bytes(std::int64_t file_offset) const;
  void append_head(std::string& out, std::int64_t file_offset) const;
  void append_tail(std::string& out, std::int64_t file_offset, std::uint32_t elements_crc) const;

 private:
  [[nodiscard]] std::int64_t head_bytes(std::int64_t file_offset) const;

  // The entries before the elements, and their directory records.
  std::string entries_;
  std::string directory_;
  ZipRecord elements_;
  std::int64_t unpadded_head_bytes_ = 0;
  std::int64_t tail_bytes_ = 0;
};

/// A cache of frames, which all pieces of one dtype and size share.
class TensorFrames {
 public:
  const TensorFrame& of(const DType& dtype, const Dims& sizes) {
    return frames_[&dtype].try_emplace(sizes, dtype, sizes).first->second;
  }

 private:
  std::map<const DType*, std::map<Dims, TensorFrame>> frames_;
};

/// The item of a value, from its pickle and the storages that it refers to, by key. Throws
/// ErrorCode::Unsupported if that would need zip64.
std::string frame_value(std::string_view pickle,
                        const std::vector<std::pair<std::string, std::string>>& storages = {});

}  // namespace shardkeep
