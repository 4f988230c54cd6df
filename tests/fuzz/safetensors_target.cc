// Fuzzes the reader of safetensors.
// The input is a whole file; or the JSON of an index and of two headers, with a '|' between them.
#include <algorithm>
#include <charconv>

#include "formats/safetensors/safetensors.h"
#include "samples.h"
#include "support/sample.h"
#include "targets.h"

namespace shardkeep::fuzz {
namespace {

enum class Use : std::uint8_t { File, Folder };

/// A header must account for every byte, so the data is as long as its largest number says.
std::string file_with(std::string_view header) {
  std::uint16_t largest = 0;
  for (std::size_t at = 1; at < header.size(); ++at) {
    std::uint16_t number = 0;
    if (header[at - 1] == ',') std::from_chars(&header[at], header.data() + header.size(), number);
    largest = std::max(largest, number);
  }
  std::string file;
  append_as<std::uint64_t>(file, header.size());
  return file.append(header).append(largest, 'x');
}

void run(std::string_view input) {
  if (static_cast<Use>(take_choice(input, 2)) == Use::File) {
    load_file(input);
    return;
  }
  const auto take_part = [&] {
    const std::string_view part = input.substr(0, input.find('|'));
    input.remove_prefix(std::min(part.size() + 1, input.size()));
    return part;
  };
  test::MemoryStore store;
  if (const std::string_view index = take_part(); !index.empty()) {
    succeeds([&] { weight_map_in(index); });
    store.put("model.safetensors.index.json", std::string(index));
  }
  store.put("m-00001-of-00002.safetensors", file_with(take_part()));
  store.put("m-00002-of-00002.safetensors", file_with(take_part()));
  test::read_everything(store, kLoadedBytes);
}

std::vector<std::string> seeds() {
  const std::string file = sample("model.safetensors");
  const std::string header = file.substr(8, load_as<std::uint64_t>(file.data()));
  const std::string index = R"({"metadata":{"total_size":32},"weight_map":{)"
                            R"("w":"m-00001-of-00002.safetensors",)"
                            R"("v":"m-00002-of-00002.safetensors"}})";
  const auto shard = [](const char* offsets) {
    return concat(R"(|{"__metadata__":{"DCP_SHARDING_INFO":"{\"w\":{\"saved_offsets\":)", offsets,
                  R"(}}"},"w":{"dtype":"I16","shape":[2,3],"data_offsets":[0,12]}})");
  };
  return {with_choice(Use::File, file),
          with_choice(Use::Folder, index + "|" + header +
                                       R"(|{"v":{"dtype":"F4","shape":[2],"data_offsets":[0,1]}})"),
          with_choice(Use::Folder, shard("[0,0]") + shard("[2,0]"))};
}

}  // namespace

Target safetensors_target() {
  return {.name = "safetensors", .run = run, .seeds = seeds, .is_text = true};
}

}  // namespace shardkeep::fuzz
