// The table of the formats that a load can read: one row for each, defined in that format's folder.
//
// Every format is turned into a Manifest, which gives each piece a Placement. Matching, reading,
// resharding and the tools work on those alone. To add a format:
//
// 1. Add an enumerator at the end of `Format`, in manifest/manifest.h.
// 2. Make a folder formats/<name>/, which the build finds by itself. Define the format's FormatRow
//    in its format.cc, and build the manifest with a ManifestBuilder. safetensors/ is the shortest
//    example.
// 3. Declare the row at the end of this file, and list it in format_table.cc.
//
// A row is enough if each piece is a range of bytes in a file, with any strides, or a zstd stream.
// If each piece has to be looked into before it is read, the format also needs a PieceSource
// (load/piece_source.h).
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "manifest/file_names.h"
#include "manifest/manifest.h"
#include "store/store.h"

namespace shardkeep {

/// What the code that reads a checkpoint has to know of its format. That code asks for a trait. It
/// names a format only for what no other could share, such as a known fault of stock DCP's.
struct FormatTraits {
  /// The format's name, as the command shows it.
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
  /// The checkpoint records each leaf's name in DCP's index. Otherwise the names are derived.
  bool records_dcp_names = false;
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
  /// One file may be a whole checkpoint, whose path a load can be given.
  bool may_be_one_file = false;
  /// The index and the data files are those of stock DCP.
  bool is_stock_dcp = false;
  /// A piece may be compressed, or lie within an index: see Placement::is_streamed().
  bool may_stream_pieces = false;
  /// The faults that the format gives no means to find, in sentences for `shardkeep verify`.
  std::string_view unverifiable = {};
};

/// Which files of a path have the headers of a foreign checkpoint, or else why there is none.
struct Discovery {
  /// Names in the store. "" is the path itself, if that is a file.
  std::vector<std::string> files = {};
  /// The format, if the directory shows it and the files by themselves do not. Hosts that have
  /// directories of their own may then each name just the files that they have.
  std::optional<Format> format = {};
  /// If there are no files, the message that says why. Empty if the path does not exist.
  std::string why_none = {};
  /// The code that goes with that message.
  ErrorCode code = ErrorCode::NoCheckpoint;
  /// Whether the directory has nothing but a run's steps to offer.
  bool is_run = false;
};

/// A finished step of a run that another stack wrote.
struct ForeignStep {
  std::int64_t number = 0;
  /// The name of the step's directory in the run's root.
  std::string directory;

  auto operator<=>(const ForeignStep&) const = default;
};

/// The steps in a root. If it has none and is a stack's root all the same, the message and the code
/// say why.
struct ForeignRun {
  std::vector<ForeignStep> steps = {};
  std::string why_none = {};
  ErrorCode code = ErrorCode::NoCheckpoint;
};

/// Whether a search has to find all steps of a run, or only whether there are any.
enum class StepSearch : std::uint8_t { All, Any };

/// The part of a foreign file that describes its contents. One rank may read it for all.
struct Header {
  /// The file's name in the store.
  std::string file;
  std::int64_t file_size = 0;
  /// What FormatRow::read_header returned.
  std::string bytes;
  /// The file's full path, for errors.
  std::string path = {};

  static auto fields(auto& self) {
    return std::tie(self.file, self.file_size, self.bytes, self.path);
  }
};

/// One format. A load calls the functions in this order, and asks the rows in the order of the
/// table, until one answers. Any function may be null. None is collective.
struct FormatRow {
  Format format = Format::Native;
  FormatTraits traits;

  /// For a directory without a commit (a valid manifest or an index of stock DCP): if a save in
  /// this format has left files there, says why they are no checkpoint.
  std::optional<Discovery> (*explain_broken_save)(Store& store, const Listing& listing) = nullptr;
  /// For such a directory otherwise: finds the files of a checkpoint in this format.
  std::optional<Discovery> (*discover)(Store& store, const Listing& listing) = nullptr;

  /// For a directory with these names: finds the steps, if it is the root of a run in this format.
  ForeignRun (*find_steps)(Store& root, const std::vector<std::string>& names,
                           StepSearch search) = nullptr;
  /// Whether a directory with these names is of this format, whole or not. It makes no request, and
  /// serves only to point a user to a subdirectory.
  bool (*recognises_directory)(const std::vector<std::string>& names) = nullptr;

  /// Whether a file's name proves that it has a header in this format. Names are tried for all
  /// formats before contents are, so a format may claim files that look like another's.
  bool (*recognises_name)(std::string_view name) = nullptr;
  /// Whether a file that begins with `head` has a header in this format.
  bool (*recognises_head)(std::string_view head) = nullptr;

  /// Reads from one file all that build_manifest needs, in any encoding. `head` is empty if the
  /// file was recognised by its name. Required if the format can be one file, or recognises names.
  std::string (*read_header)(FileReader& file, std::string_view head) = nullptr;
  /// Takes the place of read_header for a file that `discover` has named with this format. It may
  /// follow that file to others in the store, and so its errors name their files themselves.
  std::string (*read_discovered)(Store& store, const std::string& name, FileReader& file) = nullptr;
  /// Builds the manifest from the headers of all the files, without I/O. `rank` is the one that
  /// loads. Required if headers are read.
  Manifest (*build_manifest)(std::vector<Header>&& headers, int rank) = nullptr;
};

/// All rows, in the order of their enumerators.
std::span<const FormatRow* const> format_table();

inline const FormatRow& row_of(Format format) {
  return *format_table()[static_cast<std::size_t>(format)];
}
inline const FormatTraits& traits_of(Format format) { return row_of(format).traits; }

extern const FormatRow kNativeFormat;
extern const FormatRow kStockDcpFormat;
extern const FormatRow kTorchSaveFormat;
extern const FormatRow kSafetensorsFormat;
extern const FormatRow kDeepSpeedFormat;
extern const FormatRow kPerRankFilesFormat;
extern const FormatRow kOrbaxFormat;
extern const FormatRow kMegatronFormat;

}  // namespace shardkeep
