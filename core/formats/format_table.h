// The table of the formats that a load can read.
#pragma once

#include <string_view>

#include "manifest/manifest.h"

namespace shardkeep {

/// What the code that reads a checkpoint has to know of its format. That code asks for a trait, and
/// does not name formats.
struct FormatTraits {
  /// As the command shows it.
  std::string_view name;
  /// No two saves give a file the same name, so a file of that name is the right one on any host.
  bool has_unique_file_names = false;
  /// Each data file ends in an index, with the place of each piece and a checksum for each block.
  /// In other formats the manifest has the places, and a checksum, if any, covers a whole chunk.
  bool has_file_indexes = false;
  /// A manifest is valid only if the pieces of each tensor tile it, so a load need not check that.
  bool has_whole_tensors = false;
  /// The manifest tells which ranks held each piece, and which wrote each file.
  bool records_holders = false;
  /// A list comes back as a list, a tuple as a tuple, and a mapping as a mapping.
  bool keeps_container_kinds = false;
  /// The keys of a mapping come back in the order in which they were saved.
  bool keeps_key_order = false;
  /// An empty mapping leaves no trace in the checkpoint.
  bool drops_empty_mappings = false;
  /// A piece may be a pickled tensor subclass, and only its own bytes tell.
  bool may_hide_subclasses = false;
  /// A data file may be longer than its pieces need.
  bool may_have_longer_files = false;
  /// All data files lie in the checkpoint's own directory, so one listing shows them.
  bool has_files_beside_index = false;
  /// A model's folder may hold its weights in this format, in one file or in several.
  bool is_model_weights = false;
};

const FormatTraits& traits_of(Format format);

}  // namespace shardkeep
