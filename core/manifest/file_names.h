// The names in a checkpoint directory. All are built from a save id and a number, so nothing that a
// checkpoint holds can lead a read or a delete outside it.
//
// A save id is the Unix time in microseconds as 18 digits, a dash, and 12 random hexadecimal
// digits. Ids sort as text, and no two saves have the same.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep {

/// The index through which stock DCP reads a checkpoint.
inline constexpr const char* kDcpIndexName = ".metadata";

/// A new id with the time `unix_time`, or a later one if it takes that to sort above `highest`,
/// which may be empty. Throws ErrorCode::Unsupported if the digits have run out.
std::string make_save_id(const std::string& highest, std::chrono::microseconds unix_time,
                         std::uint64_t random);
/// An id with the time of `id`, and other random digits.
std::string redraw_save_id(const std::string& id, std::uint64_t random);
std::chrono::microseconds time_of_save(const std::string& id);
/// The random digits of an id.
std::string tag_of_save(const std::string& id);
bool is_save_id(std::string_view text);

std::string manifest_name(const std::string& id);
std::string data_directory(const std::string& id);
std::string data_file_name(const std::string& id, int file);
/// The name of a file on its way into place: the draft of the manifest of save `id`, or a new
/// .metadata.
std::string scratch_name(const std::string& id);
/// The name of the empty file that lies beside the manifest of save `id` until the checkpoint that
/// the save replaces has been deleted.
std::string cleanup_marker_name(const std::string& id);

/// The number of a data file, from its name within the data directory.
std::optional<int> data_file_number(std::string_view name);

/// Whether `text` is one or more decimal digits.
bool is_number(std::string_view text);

/// Whether `name` is .metadata, or the __N.metadata that rank N writes when stock DCP saves
/// without collectives.
bool is_dcp_index_name(std::string_view name);
/// The N of __N.metadata.
std::optional<int> dcp_index_rank(std::string_view name);

/// The names in a checkpoint directory, sorted by their meaning. Ids are in descending order.
struct Listing {
  bool exists = false;
  std::vector<std::string> manifest_ids;
  std::vector<std::string> data_ids;
  std::vector<std::string> scratch_ids;
  std::vector<std::string> cleanup_marker_ids;
  std::vector<std::string> dcp_indexes;  // .metadata and __N.metadata
  std::vector<std::string> stock_data;   // __N_M.distcp
  std::vector<std::string> others;       // in ascending order

  /// `names` is what Store::list() returns.
  static Listing of(const std::optional<std::vector<std::string>>& names);

  /// Whether there is a manifest or a DCP index, the files that a save commits with.
  [[nodiscard]] bool has_commit() const { return !manifest_ids.empty() || !dcp_indexes.empty(); }

  /// Whether save `id` has yet to end, as its cleanup marker shows.
  [[nodiscard]] bool has_cleanup_marker(const std::string& id) const;

  /// The highest id in any name. Empty if shardkeep has written nothing here.
  [[nodiscard]] std::string highest_id() const;
};

}  // namespace shardkeep
