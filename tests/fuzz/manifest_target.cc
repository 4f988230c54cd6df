// Fuzzes the manifest.
// The input is a manifest after its checksum, which is made to fit.
#include "base/crc32.h"
#include "formats/dcp/flat_names.h"
#include "formats/dcp/index_writer.h"
#include "formats/native/manifest_json.h"
#include "load/match/selection.h"
#include "manifest/file_names.h"
#include "support/memory_store.h"
#include "support/sample.h"
#include "targets.h"

namespace shardkeep::fuzz {
namespace {

constexpr std::size_t kSealBytes = 20;

/// The data files of several saves in one directory, and their manifests apart.
struct Saves {
  Saves() {
    for (const int ranks : {1, 2, 4}) {
      test::MemoryStore one;
      test::save_sample(one, ranks, ranks);
      for (const std::string& name : one.files("data.")) store.put(name, one.contents(name));
      bodies.push_back(one.contents(one.files("manifest.").front()).substr(kSealBytes));
    }
    bodies.push_back(R"("copies":2,"step":5,"metric":0.5,)" + bodies.front());
  }

  test::MemoryStore store;
  std::vector<std::string> bodies;
};

Saves& saves() {
  static Saves made;
  return made;
}

void run(std::string_view body) {
  const std::string text = concat(R"({"crc32":")", to_hex(crc32(bytes_of(body)), 8), R"(",)", body);
  Manifest manifest = decode_manifest(text);
  const std::string again = encode_manifest(manifest);
  expect(encode_manifest(decode_manifest(again)) == again, "to read back what was written");

  succeeds([&] { build_dcp_index(manifest); });
  succeeds([&] {
    const std::string last = entry_names(manifest.nodes).back();
    apply_selection(manifest.nodes, {{{last}}, {{last, "renamed.0"}}});
  });
  assign_dcp_names(manifest, 0);
  describe_for_dcp(manifest);

  test::MemoryStore& store = saves().store;
  for (const std::string& name : store.files("manifest.")) store.remove(name);
  store.put(manifest_name(manifest.id), text);
  test::read_everything(store, kLoadedBytes);
}

}  // namespace

Target manifest_target() {
  return {.name = "manifest", .run = run, .seeds = [] { return saves().bodies; }, .is_text = true};
}

}  // namespace shardkeep::fuzz
