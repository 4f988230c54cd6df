// Quantized weights: narrow elements that mean something only together with their scales. Pure.
//
// Two kinds can be dequantized, both under the names that Hugging Face folders use:
//
//   FP8 blocks  NAME has 8-bit floats, and NAME_scale_inv a factor for each block of them.
//   MXFP4       NAME_blocks has 32 floats of 4 bits in each row of 16 bytes. NAME_scales has a
//               power of two for each such row.
#pragma once

#include <string_view>

#include "manifest/manifest.h"

namespace shardkeep {

/// Sets Array::scales of each array that has its scales beside it, by any usual name. Such an array
/// is never cast, as that would drop the scales.
void mark_quantized(Manifest& manifest);

/// The tensors, with each quantized one dequantized, and without its scales. `config` is the text
/// of the model's config.json, which has the size of an FP8 block, or is empty. Throws
/// ErrorCode::Unsupported for another kind of quantization.
NamedTensors dequantize(const Manifest& manifest, NamedTensors tensors, std::string_view config);

/// The stored boxes that a box of dequantized elements is computed from.
struct QuantizedBoxes {
  /// The box itself, widened to whole bytes.
  Box elements;
  Box stored;
  Box scales;

  static QuantizedBoxes of(const Manifest& manifest, const Scaling& scaling, Box box);
};

/// Computes `out`, which is packed float32, from packed views of the other two QuantizedBoxes.
void compute_dequantized(const Scaling& scaling, const View& stored, const View& scales,
                         const View& out);

}  // namespace shardkeep
