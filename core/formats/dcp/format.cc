// The row of stock DCP, which is torch.distributed.checkpoint. Its index is the header. That is
// also its commit, which load/resolve.cc finds, as it has to be weighed against any native one.
#include "base/budget.h"
#include "formats/dcp/index_reader.h"
#include "formats/dcp/index_writer.h"
#include "formats/format_table.h"
#include "formats/model_search.h"

namespace shardkeep {
namespace {

std::optional<Discovery> explain_broken_stock_save(Store& store, const Listing& listing) {
  if (listing.stock_data.empty()) return std::nullopt;
  return unfinished_save(
      store, listing,
      "it has data files of stock DCP but no .metadata, so that save never finished; or "
      "each host saved to its own directory, and rank 0's is not among those that load");
}

bool is_any_dcp_index(std::string_view head) {
  return is_stock_dcp_index(head) || dcp_index_owner(head);
}

std::string read_whole_index(FileReader& file, std::string_view /*head*/) {
  require_within(file.size(), limits::kPickleBytes, "bytes in an index of stock DCP");
  return read_range(file, 0, file.size());
}

}  // namespace

constexpr FormatRow kStockDcpFormat{
    .format = Format::StockDcp,
    .traits = stock_dcp_traits("dcp"),
    .explain_broken_save = explain_broken_stock_save,
    .recognises_name = is_dcp_index_name,
    .recognises_head = is_any_dcp_index,
    .read_header = read_whole_index,
    .build_manifest = [](std::vector<Header>&& headers,
                         int rank) { return read_stock_indexes(std::move(headers), rank); },
};

}  // namespace shardkeep
