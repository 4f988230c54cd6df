// The manifest as it is stored: JSON that opens with its own checksum.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "manifest/manifest.h"

namespace shardkeep {

inline constexpr int kFormatVersion = 1;

/// `files` stand in for the manifest's own.
std::string encode_manifest(const Manifest& manifest, const std::vector<DataFile>& files);
inline std::string encode_manifest(const Manifest& manifest) {
  return encode_manifest(manifest, manifest.files);
}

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

/// Of a whole manifest. Throws as decode_manifest() does.
ManifestSummary summarize_manifest(std::string_view text);

/// The values of the field `best`, from Ranking::Default on.
inline constexpr std::array<std::string_view, 3> kRankingNames{"default", "min", "max"};
std::string_view ranking_name(Ranking ranking);
/// Ranking::Unrecorded for any other text.
Ranking ranking_named(std::string_view name);

/// Checks everything, so that later code may trust the result.
Manifest decode_manifest(std::string_view text);

}  // namespace shardkeep
