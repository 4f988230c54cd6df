// Reads the sample files, and cuts the items out of a checkpoint of stock DCP.
#include "samples.h"

#include <map>

#include "formats/dcp/index_reader.h"
#include "manifest/file_names.h"
#include "store/directory_store.h"
#include "support/sample.h"
#include "targets.h"

namespace shardkeep::fuzz {

std::string sample(const std::string& name) {
  const auto file = make_directory_store(TESTS_DIRECTORY "/fuzz/samples")->open(name);
  return read_range(*file, 0, file->size());
}

void put_stock_checkpoint(test::MemoryStore& store, const std::string& version) {
  const auto stock =
      make_directory_store(TESTS_DIRECTORY "/python/stock_checkpoints/torch-" + version);
  for (const std::string& name : stock->list("").value_or(std::vector<std::string>{})) {
    store.put(name, read_file(*stock, name, limits::kMiB).value_or(""));
  }
}

void put_stack_sample(test::MemoryStore& store, const std::string& name) {
  static std::map<std::string, std::string> packed;
  if (!packed.contains(name)) packed[name] = sample(name + ".files");
  std::string_view rest = packed[name];
  const auto take_line = [&] {
    std::string line(rest.substr(0, rest.find('\n')));
    rest.remove_prefix(line.size() + 1);
    return line;
  };
  while (!rest.empty()) {
    const std::string file = take_line();
    const std::size_t bytes = std::stoul(take_line());
    store.put(file, std::string(rest.substr(0, bytes)));
    rest.remove_prefix(bytes);
  }
}

std::vector<StockItem> stock_items(const std::string& version) {
  test::MemoryStore store;
  put_stock_checkpoint(store, version);
  const Manifest manifest = read_stock_indexes(
      {{.file = kDcpIndexName, .bytes = store.contents(kDcpIndexName)}}, /*rank=*/0);
  std::vector<StockItem> items;
  manifest.for_each_piece([&](PieceId id) {
    if (id.piece > 0) return;
    const Array& array = manifest.arrays[id.array];
    const Extent& extent = array.placements.front().extent;
    const std::string file = store.contents(manifest.file_name(extent.file));
    items.push_back({.bytes = file.substr(extent.offset, extent.bytes),
                     .box = manifest.box_of(id),
                     .dtype = array.dtype});
  });
  return items;
}

void load_file(std::string_view bytes) {
  test::MemoryStore store;
  store.put("pytorch_model.bin", std::string(bytes));
  test::read_everything(store, kLoadedBytes);
}

}  // namespace shardkeep::fuzz
