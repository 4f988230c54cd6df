// Fuzzes the reader of Orbax: its JSON, its chunks, and the manifest and the nodes of an OCDBT.
// The input chooses one file of a sample checkpoint, and takes its place. For an OCDBT it is the
// body of a record, and gets a frame with a right checksum.
#include "base/wire.h"
#include "formats/orbax/ocdbt.h"
#include "formats/zstd.h"
#include "samples.h"
#include "support/sample.h"
#include "targets.h"

namespace shardkeep::fuzz {
namespace {

struct OrbaxFile {
  const char* sample;
  const char* name;
};

constexpr auto kOrbaxFiles = std::to_array<OrbaxFile>({
    {"zarr2", "_METADATA"},
    {"zarr2", "_strings.json"},
    {"zarr2", "array_metadatas/process_0"},
    {"zarr2", "w/.zarray"},
    {"zarr2", "w/1.0"},
    {"zarr2", "step/.zarray"},
    {"zarr2", "step/0"},
    {"zarr3", "w/zarr.json"},
    {"zarr3", "w/c/0/0"},
    {"zarr3", "step/zarr.json"},
});

/// The ways to use an input, after those of the files above.
enum class Use : std::uint8_t { Manifest = kOrbaxFiles.size(), Leaf, InnerNode };
constexpr std::size_t kOrbaxUses = kOrbaxFiles.size() + 3;

constexpr std::string_view kManifestMagic = "\x0c\xdb\x3a\x2a";
constexpr std::string_view kNodeMagic = "\x0c\xdb\x20\xde";
/// The magic number, the length, the version and the compression.
constexpr std::size_t kFrameBytes = 14;

std::string framed(std::string_view magic, std::string_view body) {
  std::string record(magic);
  append_as<std::uint64_t>(record, kFrameBytes + body.size() + sizeof(std::uint32_t));
  record.append(2, '\0').append(body);
  append_as<std::uint32_t>(record, crc32c(record));
  return record;
}

std::string varint(std::size_t number) { return wire::encode(number); }

/// A table of files that has just this one.
std::string table_of(const std::string& name) {
  return varint(1) + varint(name.size()) + varint(0) + name;
}

/// The body of a manifest whose root is all of the file "root".
std::string manifest_for(int height, std::size_t root_bytes) {
  const std::string settings(16 + 5, '\0');
  return settings + table_of("root") + varint(1) + varint(1) + varint(height) + varint(0) +
         varint(0) + varint(root_bytes) + varint(1);
}

/// The body of the sample's one node, which is a leaf and all of the one file in d/.
std::string sample_leaf() {
  test::MemoryStore store;
  put_stack_sample(store, "ocdbt");
  const std::string record = store.contents(store.files("d/").at(0));
  return decompress_zstd(record.substr(kFrameBytes, record.size() - kFrameBytes - 4), 0);
}

void put_ocdbt(test::MemoryStore& store, Use use, std::string_view body) {
  static const std::string leaf = framed(kNodeMagic, sample_leaf());
  put_stack_sample(store, "ocdbt");
  const std::string root = use == Use::Manifest ? leaf : framed(kNodeMagic, body);
  store.put("leaf", leaf);
  store.put("root", root);
  const std::string manifest = manifest_for(use == Use::InnerNode ? 1 : 0, root.size());
  store.put(kOcdbtManifestName, framed(kManifestMagic, use == Use::Manifest ? body : manifest));
}

void run(std::string_view input) {
  const std::size_t choice = take_choice(input, kOrbaxUses);
  test::MemoryStore store;
  if (choice < kOrbaxFiles.size()) {
    put_stack_sample(store, kOrbaxFiles.at(choice).sample);
    store.put(kOrbaxFiles.at(choice).name, std::string(input));
  } else {
    put_ocdbt(store, static_cast<Use>(choice), input);
  }
  test::read_everything(store, kLoadedBytes);
}

std::vector<std::string> seeds() {
  std::vector<std::string> all;
  for (const OrbaxFile& file : kOrbaxFiles) {
    test::MemoryStore store;
    put_stack_sample(store, file.sample);
    all.push_back(with_choice(all.size(), store.contents(file.name)));
  }
  const std::string leaf = sample_leaf();
  const std::size_t leaf_bytes = framed(kNodeMagic, leaf).size();
  const std::string inner = varint(1) + table_of("leaf") + varint(1) + varint(0) + varint(0) +
                            varint(0) + varint(0) + varint(leaf_bytes);
  all.insert(all.end(), {with_choice(Use::Manifest, manifest_for(0, leaf_bytes)),
                         with_choice(Use::Leaf, leaf), with_choice(Use::InnerNode, inner)});
  return all;
}

}  // namespace

Target orbax_target() { return {.name = "orbax", .run = run, .seeds = seeds, .is_text = true}; }

}  // namespace shardkeep::fuzz
