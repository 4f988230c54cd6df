// Fuzzes the readers of pickles.
// The input is a pickle, for each of the things that are read from one.
#include "formats/dcp/item_reader.h"
#include "formats/torch/item_writer.h"
#include "formats/torch/pickle_excerpt.h"
#include "formats/torch/torch_file.h"
#include "manager/xla_marker.h"
#include "manifest/file_names.h"
#include "samples.h"
#include "support/sample.h"
#include "targets.h"
#include "tools/value_text.h"

namespace shardkeep::fuzz {
namespace {

enum class Use : std::uint8_t { Value, StockIndex, RankIndexes, TorchFile, LegacyFile, StockItem };
constexpr std::size_t kUses = 6;

/// The zip gets right checksums, and as many storages as the seeds need.
std::string zipped(std::string_view pickle) {
  std::vector<std::pair<std::string, std::string>> storages;
  for (const char* key : {"0", "1", "2", "3", "4"})
    storages.emplace_back(key, std::string(128, *key));
  return frame_value(pickle, storages);
}

void use_as_value(std::string_view bytes) {
  XlaMarker::decode(bytes);
  value_text(zipped(bytes), limits::kKiB);
  const Pickle pickle(bytes);
  const std::string excerpt = make_excerpt(pickle.root(), pickle.protocol()).pickle;
  expect(succeeds([&] { const Pickle again(excerpt); }), "an excerpt to be a pickle");
}

void use_as_indexes(std::string_view bytes, Use use) {
  static test::MemoryStore store;
  static const std::string intact = sample("short.metadata");
  if (store.files().empty()) put_stock_checkpoint(store);
  store.remove(kDcpIndexName);
  store.put("__0.metadata", intact);
  store.put("__1.metadata", std::string(bytes));
  if (use == Use::StockIndex) {
    store.remove("__0.metadata");
    store.remove("__1.metadata");
    store.put(kDcpIndexName, std::string(bytes));
  }
  test::read_everything(store, kLoadedBytes);
}

void use_as_item(std::string_view bytes) {
  const std::string item = zipped(bytes);
  const Box box = Box::whole({2, 2});
  const Placement found = open_item(item, box, dtype_named("float32"));
  if (found.form != Placement::Form::Elements) return;
  const Arrangement& elements = found.elements;
  expect(elements.start + elements.strides[0] + elements.strides[1] + elements.dtype->size <=
             found.extent.bytes,
         "the elements to lie within their storage");
}

void run(std::string_view bytes) {
  switch (const auto use = static_cast<Use>(take_choice(bytes, kUses))) {
    case Use::Value: use_as_value(bytes); break;
    case Use::StockIndex:
    case Use::RankIndexes: use_as_indexes(bytes, use); break;
    case Use::TorchFile: load_file(zipped(bytes)); break;
    case Use::LegacyFile: load_file(bytes); break;
    case Use::StockItem: use_as_item(bytes); break;
  }
}

std::vector<std::string> seeds() {
  PickleWriter tensor;
  pickle_tensor(tensor, dtype_named("float16"), {2, 3}, "0");
  std::vector<std::string> all{with_choice(Use::StockItem, tensor.finish()),
                               with_choice(Use::Value, sample("marker.pickle")),
                               with_choice(Use::LegacyFile, sample("legacy.pt"))};
  for (const char* name : {"protocol2.pt", "protocol5.pt"}) {
    const std::string pickle = read_torch_pickle(Zip(sample(name)));
    for (const Use use : {Use::Value, Use::TorchFile}) all.push_back(with_choice(use, pickle));
  }
  for (const StockItem& item : stock_items()) {
    all.push_back(with_choice(Use::TorchFile, read_torch_pickle(Zip(item.bytes))));
  }
  for (const Use use : {Use::StockIndex, Use::RankIndexes}) {
    all.push_back(with_choice(use, sample("short.metadata")));
  }
  return all;
}

}  // namespace

Target pickle_target() { return {.name = "pickle", .run = run, .seeds = seeds, .is_text = false}; }

}  // namespace shardkeep::fuzz
