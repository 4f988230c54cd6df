// Fuzzes the readers of zips.
// The input is a zip: a torch.save file, or an item of stock DCP.
#include <algorithm>

#include "formats/dcp/item_reader.h"
#include "formats/torch/item_writer.h"
#include "formats/torch/zip.h"
#include "samples.h"
#include "targets.h"
#include "tools/value_text.h"

namespace shardkeep::fuzz {
namespace {

using namespace std::string_literals;

enum class Use : std::uint8_t { File, Value, Item, Windows, Compressed };
constexpr std::size_t kUses = 5;

void use_as_item(std::string_view bytes, Use use) {
  constexpr std::size_t kWindow = 1024;
  std::vector<std::string> windows{std::string(bytes)};
  if (use == Use::Windows && bytes.size() > kWindow) {
    windows = {windows[0].substr(0, kWindow), windows[0].substr(bytes.size() - kWindow)};
  }
  const Placement item{.form = Placement::Form::Unopened,
                       .extent = {.bytes = std::ssize(bytes)},
                       .is_compressed = use == Use::Compressed};
  const Extent found = open_item(item, windows, Box::whole({1, 1}), dtype_named("float32")).extent;
  expect(found.offset >= 0 && found.bytes >= 0 && found.offset + found.bytes <= std::ssize(bytes),
         "the elements to lie within the item");
}

void run(std::string_view bytes) {
  const auto use = static_cast<Use>(take_choice(bytes, kUses));
  if (use == Use::File) {
    load_file(bytes);
  } else if (use == Use::Value) {
    value_text(bytes, limits::kKiB);
    verify_zip(bytes);
  } else {
    use_as_item(bytes, use);
  }
}

/// A zstd frame of one raw block.
std::string zstd_frame(const std::string& contents) {
  std::string frame = "\x28\xB5\x2F\xFD\x00\x58"s;
  append_as<std::uint32_t>(frame, (contents.size() * 8) + 1);
  frame.pop_back();
  return frame + contents;
}

std::vector<std::string> seeds() {
  std::vector<std::string> all{with_choice(Use::File, sample("protocol2.pt")),
                               with_choice(Use::Value, frame_value("\x80\x02N."))};
  for (const char* version : {"2.4.1", "2.13.0"}) {
    const std::vector<StockItem> items = stock_items(version);
    const std::string& item = std::ranges::find_if(items, [](const StockItem& one) {
                                return one.box.axes() == 2;
                              })->bytes;
    for (const Use use : {Use::File, Use::Value, Use::Item, Use::Windows}) {
      all.push_back(with_choice(use, item));
    }
    all.push_back(with_choice(Use::Compressed, zstd_frame(item)));
  }
  return all;
}

}  // namespace

Target zip_target() { return {.name = "zip", .run = run, .seeds = seeds, .is_text = false}; }

}  // namespace shardkeep::fuzz
