// Reads what torch.save writes: a zip, or before torch 1.6 a row of pickles and storages.
#pragma once

#include <string>
#include <vector>

#include "formats/manifest_builder.h"
#include "formats/torch/torch_tensor.h"
#include "formats/torch/zip.h"
#include "store/store.h"

namespace shardkeep {

/// The bytes of a Header: the pickle, and where each storage lies.
std::string read_torch_zip_header(FileReader& file);
std::string read_torch_legacy_header(FileReader& file);

/// Several files are mappings that together make one.
Manifest read_torch_files(const std::vector<Header>& headers);

/// Throws if the zip is one that cannot be read as data.
std::string read_torch_pickle(const Zip& zip);

/// Offsets are within the zip.
Extent locate_storage(const Zip& zip, const TorchStorage& storage);

}  // namespace shardkeep
