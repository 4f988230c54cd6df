// Fuzzes the index of a data file.
// The input is the index of one data file, and the manifest is given its size and checksum.
#include "base/crc32.h"
#include "formats/native/data_file.h"
#include "formats/native/manifest_json.h"
#include "manifest/file_names.h"
#include "support/memory_store.h"
#include "support/sample.h"
#include "targets.h"

namespace shardkeep::fuzz {
namespace {

struct Saved {
  Saved() {
    test::save_sample(store, 2);
    manifest = decode_manifest(store.contents(store.files("manifest.").front()));
  }

  test::MemoryStore store;
  Manifest manifest;
};

Saved& saved() {
  static Saved made;
  return made;
}

void run(std::string_view index) {
  Manifest manifest = saved().manifest;
  const auto number = static_cast<int>(take_choice(index, manifest.files.size()));
  DataFile& file = manifest.files[number];
  file.size = file.index_offset + std::ssize(index);
  file.index_crc = crc32(bytes_of(index));
  const FileIndex parsed(manifest, number, bytes_of(index));
  manifest.for_each_piece([&](PieceId id) {
    if (manifest.file_of(id) != number) return;
    const Extent extent = parsed.find(manifest, id).extent;
    expect(extent.offset >= 0 && extent.offset + extent.bytes <= file.index_offset,
           "a piece to lie before the index");
  });

  test::MemoryStore store;
  for (const std::string& name : saved().store.files("data.")) {
    store.put(name, saved().store.contents(name));
  }
  const std::string name = manifest.file_name(number);
  store.put(name, store.contents(name).substr(0, file.index_offset).append(index));
  store.put(manifest_name(manifest.id), encode_manifest(manifest));
  test::read_everything(store, kLoadedBytes);
}

std::vector<std::string> seeds() {
  const Manifest& manifest = saved().manifest;
  std::vector<std::string> all;
  for (int number = 0; number < std::ssize(manifest.files); ++number) {
    const std::string file = saved().store.contents(manifest.file_name(number));
    all.push_back(with_choice(number, file.substr(manifest.files[number].index_offset)));
  }
  return all;
}

}  // namespace

Target file_index_target() {
  return {.name = "file_index", .run = run, .seeds = seeds, .is_text = false};
}

}  // namespace shardkeep::fuzz
