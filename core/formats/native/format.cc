// The row of shardkeep's own format. It has no header to read: load/resolve.cc finds the newest
// manifest by its name, and decodes it.
#include "formats/format_table.h"
#include "formats/model_search.h"
#include "formats/whole_files.h"

namespace shardkeep {
namespace {

std::optional<Discovery> explain_broken_native_save(Store& store, const Listing& listing) {
  for (const std::string& id : listing.manifest_ids) {
    if (is_half_written(store, listing, id) || !open_if_present(store, manifest_name(id))) continue;
    return Discovery{.why_none = manifest_name(id) +
                                 ", the record of the last save, is damaged or cut short; "
                                 "restore it from a copy",
                     .code = ErrorCode::Damaged};
  }
  if (listing.highest_id().empty()) return std::nullopt;
  return unfinished_save(store, listing, "it holds only parts of a save that never finished");
}

}  // namespace

constexpr FormatRow kNativeFormat{
    .format = Format::Native,
    .traits = {.name = "shardkeep",
               .has_unique_file_names = true,
               .has_file_indexes = true,
               .has_whole_tensors = true,
               .records_holders = true,
               .records_dcp_names = true,
               .keeps_container_kinds = true,
               .keeps_key_order = true},
    .explain_broken_save = explain_broken_native_save,
    .recognises_head = [](std::string_view head) { return head.starts_with(R"({"crc32")"); },
};

}  // namespace shardkeep
