// The manifest as it is stored: JSON that opens with its own checksum.
#pragma once

#include <string>
#include <string_view>

#include "manifest/manifest.h"

namespace shardkeep {

inline constexpr int kFormatVersion = 1;
/// The entry in "required_features" of a manifest that has stable arrays.
inline constexpr const char* kStableFilesFeature = "stable_files";

/// The stored text of a manifest, with `files` in place of `manifest.files`. Throws
/// ErrorCode::Unsupported if that would be too large to read.
std::string encode_manifest(const Manifest& manifest, const std::vector<DataFile>& files);
inline std::string encode_manifest(const Manifest& manifest) {
  return encode_manifest(manifest, manifest.files);
}

/// The same for a plan that is sent to other ranks, which can work out the DCP names themselves.
/// Those of PerRank state are most of a large job's manifest. This text must not be stored.
std::string encode_manifest_without_dcp_names(const Manifest& manifest);

/// Whether `text` matches its checksum. Every format version will keep this test.
bool is_whole_manifest(std::string_view text);

/// The few fields of a manifest that are of use without the rest.
struct ManifestSummary {
  std::optional<StepLabel> label;
  bool is_converted = false;
  /// Whether its save keeps a cleanup marker while an earlier checkpoint lies beside it. Those of
  /// the first release did not.
  bool marks_cleanup = false;
};

/// Reads just those fields, and skips the tables. Throws as decode_manifest() does.
ManifestSummary summarize_manifest(std::string_view text);

/// A ranking as the field `best` spells it. Ranking::Unrecorded has no name.
std::string_view ranking_name(Ranking ranking);
/// The reverse. Any other text is Ranking::Unrecorded.
Ranking ranking_named(std::string_view name);

/// Decodes a manifest and checks all of it, so that later code may trust the result. Throws
/// ErrorCode::Damaged if it is invalid, and ErrorCode::Unsupported if it is of a later format or
/// past a limit.
Manifest decode_manifest(std::string_view text);

}  // namespace shardkeep
