// Reads what torch.save writes: a pickle of the saved object, and the storages, which hold the
// tensors' elements. Since torch 1.6 they are entries of a zip. The legacy format before that is
// five pickles in a row, and then the storages.
#pragma once

#include <string>
#include <vector>

#include "formats/manifest_builder.h"
#include "formats/torch/torch_tensor.h"
#include "formats/torch/zip.h"
#include "store/store.h"

namespace shardkeep {

/// Whether a file that begins with `head` is in either format.
bool is_torch_file(std::string_view head);

/// Reads the bytes of a Header, which are the pickle and where each storage lies, from a file that
/// begins with `head`.
std::string read_torch_header(FileReader& file, std::string_view head);

/// Builds the manifest. Several files must each hold a mapping, and together make one.
Manifest read_torch_files(const std::vector<Header>& headers);

/// The pickle in a zip. Throws ErrorCode::Unsupported for a zip that cannot be read as data:
/// TorchScript, a compressed one, or a big-endian machine's.
std::string read_torch_pickle(const Zip& zip);

/// Where a storage lies within the zip.
Extent locate_storage(const Zip& zip, const TorchStorage& storage);

}  // namespace shardkeep
