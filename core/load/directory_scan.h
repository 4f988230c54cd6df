// What one leader finds at the path of a load. resolve.h joins the findings of all leaders.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/error.h"
#include "directory/contents.h"
#include "manifest/manifest.h"

namespace shardkeep {

/// What one leader sees at the path. It travels to rank 0. Other ranks send an empty one.
struct DirectoryScan {
  bool is_leader = false;
  /// The save id of the highest valid manifest.
  std::string newest_id = {};
  /// The id of the last save that is known to have committed, which is normally the one that
  /// .metadata names. If it is above `newest_id`, that save's manifest is damaged or missing.
  std::string published_id = {};
  /// The names and fingerprints of the indexes that stock DCP wrote.
  decltype(DcpIndexes::stock) stock_indexes = {};
  /// Where there is none of the above: the files whose headers describe a foreign checkpoint.
  std::vector<std::string> foreign_files = {};
  /// Where there is no checkpoint: the message that says what is there instead.
  std::string error_message = {};
  /// A sample_file() of each foreign file, if there are other leaders to compare with.
  std::vector<std::string> samples = {};
  ErrorCode error_code = ErrorCode::NoCheckpoint;
  /// Whether the directory holds a run's steps, and no checkpoint itself.
  bool is_run = false;
  /// The id of an earlier save that has been copied back beside the newest, as from a backup.
  std::string returned_id = {};
  /// A file with a model's weights that lies beside the checkpoint.
  std::string model_file = {};
  /// Whether a stock index lies here again, after the newest save had replaced it.
  bool has_returned_stock = false;
  /// The format of the foreign files or of the stock index, if only the directory shows it.
  std::optional<Format> format = {};

  static auto fields(auto& self) {
    return std::tie(self.is_leader, self.newest_id, self.published_id, self.stock_indexes,
                    self.foreign_files, self.error_message, self.samples, self.error_code,
                    self.is_run, self.returned_id, self.model_file, self.has_returned_stock,
                    self.format);
  }
};

/// What a leader has read during its scan, and keeps so as not to read it again.
struct ScanCache {
  /// The text of the manifest of DirectoryScan::newest_id.
  std::string manifest_text = {};
  /// Listings of data directories, by save id.
  std::map<std::string, std::optional<std::vector<std::string>>> data_names = {};
};

struct ScanOptions {
  /// Take all safetensors files of the directory, whatever else is there.
  bool wants_safetensors = false;
  /// List the newest save's data directory while its manifest is read. That spares a round trip to
  /// a bucket, but is wasted in a job so large that most leaders can do without the listing.
  bool lists_data_early = false;
};

/// Looks at the root of `store`, which may be a directory, a file or nothing. Not collective.
DirectoryScan scan_path(Store& store, const ScanOptions& options, ScanCache& cache);

}  // namespace shardkeep
