// Finds the pickle and the storages in both formats of torch.save.
#include "formats/torch/torch_file.h"

#include <algorithm>

#include "base/budget.h"
#include "base/crc32.h"
#include "base/wire.h"
#include "formats/deepspeed/placeholders.h"

namespace shardkeep {
namespace {

/// What a Header holds of a file: its pickle, and each storage by key.
struct Contents {
  std::string pickle;
  std::vector<std::pair<std::string, Extent>> storages;
  /// The bytes of the storages that are one number each, if they were asked for.
  std::vector<std::pair<std::string, std::string>> numbers = {};

  static auto fields(auto& self) { return std::tie(self.pickle, self.storages, self.numbers); }
};

[[noreturn]] void fail_for_byte_order() {
  fail(ErrorCode::Unsupported,
       "a big-endian machine wrote it; convert it with torch.load and torch.save");
}

/// The storages that a pickle refers to, by key.
std::map<std::string, TorchStorage> storages_in(const Pickle& pickle) {
  std::map<std::string, TorchStorage> storages;
  for (const PickleObject* id : pickle.persistent_ids()) {
    if (id->item(0).text == "module") {
      fail(ErrorCode::Unsupported,
           "it holds a whole module with its source code; load it with torch.load, and save the "
           "module's state_dict()");
    }
    const TorchStorage storage = TorchStorage::of(*id);
    storages.emplace(storage.key, storage);
  }
  return storages;
}

/// Parses a legacy file from its start, `head`. Throws PickleCutShort if that is too little.
Contents legacy_contents(std::string_view head, std::int64_t file_size) {
  std::size_t at = 0;
  const auto next = [&] {
    auto pickle = std::make_unique<Pickle>(head.substr(at));
    at += pickle->length();
    return pickle;
  };
  next();  // the magic number
  next();  // the version
  if (next()->root().field("little_endian").number == 0) fail_for_byte_order();
  const std::size_t start = at;
  const auto storages = storages_in(*next());
  Contents contents{.pickle = std::string(head.substr(start, at - start)), .storages = {}};
  const auto keys = next();
  auto end = static_cast<std::int64_t>(at);
  for (const PickleObject* key : keys->root().items) {
    const auto storage = storages.find(key->string());
    if (storage == storages.end()) fail_damaged("it is damaged: it lists an unknown storage");
    end += std::int64_t{sizeof(std::int64_t)};  // the storage's length, once more
    contents.storages.emplace_back(storage->first,
                                   Extent{.offset = end, .bytes = storage->second.bytes});
    end += storage->second.bytes;
    if (end > file_size) fail_damaged("it ends within its tensors, so it is truncated");
  }
  return contents;
}

Contents read_zip_contents(FileReader& file) {
  const Zip zip(file.size(), [&](std::int64_t offset, std::int64_t length) {
    return read_range(file, offset, length);
  });
  std::vector<FileReader::Range> headers;
  for (const auto& [name, entry] : zip.entries()) {
    headers.emplace_back(entry.header_offset, Zip::kLocalHeaderBytes);
  }
  file.expect(std::move(headers));
  Contents contents{.pickle = read_torch_pickle(zip), .storages = {}};
  for (const auto& [key, storage] : storages_in(Pickle(contents.pickle))) {
    contents.storages.emplace_back(key, locate_storage(zip, storage));
  }
  return contents;
}

Contents read_legacy_contents(FileReader& file) {
  // Nothing tells where the pickles end, so more of the file is read until they parse.
  const std::int64_t most = std::min(file.size(), limits::kPickleBytes);
  for (std::int64_t length = std::min(limits::kBlockBytes, most);;) {
    try {
      return legacy_contents(read_range(file, 0, length), file.size());
    } catch (const PickleCutShort& cut) {
      const std::int64_t needed = length + cut.lacking();
      if (needed > file.size()) throw;
      require_within(needed, limits::kPickleBytes, "bytes in a pickle");
      length = std::min(std::max(4 * length, needed), most);
    }
  }
}

void read_numbers(FileReader& file, Contents& contents) {
  const auto is_number = [](const Extent& extent) {
    return extent.bytes == 4 || extent.bytes == 8;
  };
  std::vector<FileReader::Range> ranges;
  for (const auto& [key, extent] : contents.storages) {
    if (is_number(extent)) ranges.emplace_back(extent.offset, extent.bytes);
  }
  file.expect(std::move(ranges));
  for (const auto& [key, extent] : contents.storages) {
    if (!is_number(extent)) continue;
    std::string bytes = read_range(file, extent.offset, extent.bytes);
    if (extent.crc && extent.crc != crc32(bytes_of(bytes)))
      fail_damaged("it is damaged: the zip entry at byte ", extent.offset, " fails its checksum");
    contents.numbers.emplace_back(key, std::move(bytes));
  }
}

}  // namespace

std::string read_torch_pickle(const Zip& zip) {
  if (zip.entries().contains("constants.pkl")) {
    fail(ErrorCode::Unsupported,
         "it is a TorchScript archive; load it with torch.jit.load, and save its state_dict()");
  }
  if (std::ranges::any_of(zip.entries(),
                          [](const auto& one) { return one.second.is_compressed; })) {
    fail(ErrorCode::Unsupported,
         "its entries are compressed, which torch.save never does; if it is an archive of "
         "checkpoint files, unpack it, and otherwise it is damaged");
  }
  if (zip.entries().contains("byteorder") &&
      (zip.entry("byteorder").bytes > limits::kKiB || zip.read("byteorder") != "little")) {
    fail_for_byte_order();
  }
  return zip.read("data.pkl");
}

Extent locate_storage(const Zip& zip, const TorchStorage& storage) {
  const ZipEntry& entry = zip.entry("data/" + storage.key);
  if (entry.bytes < storage.bytes) fail_damaged("it is damaged: a storage is too short");
  return {.offset = zip.offset_of(entry), .bytes = entry.bytes, .crc = entry.crc};
}

bool is_torch_file(std::string_view head) {
  // A legacy file begins with the pickle of a magic number. Protocol 1 spells that in decimal.
  constexpr std::string_view kMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  return Zip::begins(head) || head.starts_with("L119547037146038801333356") ||
         (head.starts_with('\x80') && head.find(kMagic) != std::string_view::npos);
}

std::string read_torch_header(FileReader& file, std::string_view head) {
  return wire::encode(Zip::begins(head) ? read_zip_contents(file) : read_legacy_contents(file));
}

std::string read_torch_file_header(FileReader& file, bool with_numbers) {
  const std::string head = read_range(file, 0, std::min(file.size(), kFileHeadBytes));
  if (format_of_file(head) != Format::TorchSave)
    fail_damaged("it is not the file of torch.save that its name promises");
  Contents contents = Zip::begins(head) ? read_zip_contents(file) : read_legacy_contents(file);
  if (with_numbers) read_numbers(file, contents);
  return wire::encode(contents);
}

TorchFile::TorchFile(ManifestBuilder& builder, const Header& header, std::int64_t offset)
    : builder_(&builder), name_(header.file), path_(header.path) {
  naming_errors([&] {
    auto contents = wire::decode<Contents>(header.bytes);
    bytes_ = std::make_unique<const std::string>(std::move(contents.pickle));
    pickle_ = std::make_unique<const Pickle>(*bytes_);
    origin_ = {.protocol = pickle_->protocol(), .file = builder.use_file(name_, header.file_size)};
    for (auto& [key, extent] : contents.storages) {
      extent.file = origin_.file;
      extent.offset += offset;
      origin_.storages.emplace(key, extent);
    }
    numbers_ = {contents.numbers.begin(), contents.numbers.end()};
    for (PickleObject* id : pickle_->persistent_ids()) {
      // A legacy id has a sixth part, for a view of a storage. torch.load expects none in a zip.
      if (id->items.size() <= 5) continue;
      if (id->item(5).kind != PickleObject::Kind::None)
        fail(ErrorCode::Unsupported, "torch 0.3 or earlier wrote it");
      id->items.resize(5);
    }
  });
}

std::optional<double> TorchFile::number_in(const PickleObject& object) const {
  if (object.kind == PickleObject::Kind::Integer) return static_cast<double>(object.number);
  const auto tensor = TorchTensor::of(object);
  if (!tensor || !tensor->storage || !numbers_.contains(tensor->storage->key)) return std::nullopt;
  const std::string& bytes = numbers_.at(tensor->storage->key);
  const DType& dtype = *tensor->elements.dtype;
  if (std::ssize(bytes) != dtype.size) return std::nullopt;
  if (dtype.name == "float32") return load_as<float>(bytes.data());
  if (dtype.name == "float64") return load_as<double>(bytes.data());
  if (dtype.name == "int32") return load_as<std::int32_t>(bytes.data());
  if (dtype.name == "int64") return static_cast<double>(load_as<std::int64_t>(bytes.data()));
  return std::nullopt;
}

Manifest read_torch_files(const std::vector<Header>& headers) {
  ManifestBuilder builder(Format::TorchSave);
  bool has_placeholders = false;
  for (const Header& header : headers) {
    const TorchFile file(builder, header);
    file.add(file.root(), /*parent=*/kNone, Key{});
    has_placeholders |= has_zero3_placeholders(file.root());
  }
  Manifest manifest = builder.finish();
  if (has_placeholders) refuse_zero3_placeholders(manifest);
  return manifest;
}

}  // namespace shardkeep
