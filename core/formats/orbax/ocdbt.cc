// The manifest and each node are framed alike: a magic number, the length, a version, whether the
// body is compressed, the body, and a checksum. A body stores its entries column by column, with
// numbers as varints. Keys and file names leave out what they share with the one before.
#include "formats/orbax/ocdbt.h"

#include <algorithm>
#include <array>
#include <vector>

#include "base/budget.h"
#include "base/poll.h"
#include "formats/file_kind.h"
#include "formats/zstd.h"
#include "geometry/box.h"

namespace shardkeep {
namespace {

constexpr std::string_view kManifestMagic = "\x0c\xdb\x3a\x2a";
constexpr std::string_view kNodeMagic = "\x0c\xdb\x20\xde";

void require_ocdbt(bool holds, const char* flaw) {
  if (!holds) fail_damaged("it is damaged: ", flaw);
}

/// Takes fields from the front of some bytes.
class FieldReader {
 public:
  explicit FieldReader(std::string_view bytes) : rest_(bytes) {}

  [[nodiscard]] std::string_view rest() const { return rest_; }

  std::string_view bytes(std::int64_t count) {
    require_ocdbt(count <= std::ssize(rest_), "a record of its OCDBT ends too early");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }
  int byte() { return static_cast<std::uint8_t>(bytes(1).front()); }

  /// A varint. Any that is too large to be an offset or a count becomes kTensorBytes.
  std::int64_t number() {
    std::uint64_t value = 0;
    for (unsigned shift = 0;; shift += 7) {
      require_ocdbt(shift < 64, "a number in its OCDBT has no end");
      const auto part = static_cast<std::uint64_t>(byte());
      value |= (part & 0x7FU) << shift;
      if (part < 0x80) break;
    }
    return static_cast<std::int64_t>(std::min<std::uint64_t>(value, limits::kTensorBytes));
  }
  /// The number of the entries that follow, each of which takes a byte or more.
  std::int64_t count() {
    const std::int64_t entries = number();
    require_ocdbt(entries <= std::ssize(rest_), "a record of its OCDBT ends too early");
    require_within(entries, limits::kOcdbtEntries, "entries in an OCDBT");
    return entries;
  }
  Dims column(std::int64_t entries) {
    Dims numbers(std::max<std::int64_t>(entries, 0));
    for (std::int64_t& one : numbers) one = number();
    return numbers;
  }

 private:
  std::string_view rest_;
};

/// A file in a node's table.
struct ListedFile {
  std::string name;
  /// What the names in the nodes of this file are relative to.
  std::string base;
};

/// A node that has yet to be read.
struct NodePlace {
  ListedFile file;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
  int height = 0;
  /// What all keys below it begin with, and so leave out.
  std::string key_prefix = {};
};

/// Reads one tree, level by level. run() may be called once.
class OcdbtReader {
 public:
  OcdbtReader(Store& store, std::string prefix) : store_(&store), prefix_(std::move(prefix)) {}

  std::map<std::string, StoredValue> run() {
    const std::string manifest = prefix_ + kOcdbtManifestName;
    const std::string stored = read_record(manifest, std::nullopt);
    about(manifest, [&] { parse_manifest(unframe(stored, kManifestMagic)); });
    while (!next_level_.empty()) {
      const std::vector<NodePlace> level = std::exchange(next_level_, {});
      for (const NodePlace& node : level) bytes_.spend(node.bytes);
      std::vector<std::string> records(level.size());
      for_each_request(*store_, level.size(), [&](std::size_t i) {
        PollScope::poll();
        records[i] = read_record(level[i].file.name, std::pair(level[i].offset, level[i].bytes));
      });
      for (std::size_t i = 0; i < level.size(); ++i)
        about(level[i].file.name, [&] { parse_node(level[i], unframe(records[i], kNodeMagic)); });
    }
    return std::move(values_);
  }

 private:
  void about(const std::string& name, const std::function<void()>& work) const {
    about_file(name, store_->path_of(name), work);
  }

  /// Reads a range of a file, or else all of it.
  [[nodiscard]] std::string read_record(const std::string& name,
                                        const std::optional<FileReader::Range>& range) const {
    std::string record;
    about(name, [&] {
      const auto file = open_if_present(*store_, name);
      if (!file) {
        fail(ErrorCode::FileLost,
             "the file, a part of Orbax's index, is missing: it is lost, or "
             "the save never finished, or files of two saves are mixed");
      }
      const auto [offset, bytes] = range.value_or(FileReader::Range(0, file->size()));
      require_within(bytes, limits::kOcdbtBytes, "bytes in an OCDBT");
      if (offset + bytes > file->size()) fail_damaged("it ends too early, so it is truncated");
      record = read_range(*file, offset, bytes);
    });
    return record;
  }

  /// Checks the frame of a manifest or a node, and returns the body.
  std::string unframe(std::string_view record, std::string_view magic) {
    require_no_lfs_pointer(record);
    FieldReader fields(record);
    require_ocdbt(fields.bytes(4) == magic, "no record of an OCDBT begins there");
    require_ocdbt(load_as<std::uint64_t>(fields.bytes(8).data()) == record.size(),
                  "a record of its OCDBT is truncated, or too long");
    const std::size_t checked = record.size() - sizeof(std::uint32_t);
    require_ocdbt(load_as<std::uint32_t>(&record[checked]) == crc32c(record.substr(0, checked)),
                  "a record of its OCDBT fails its checksum");
    const std::int64_t version = fields.number();
    const std::int64_t compression = fields.number();
    if (version != 0 || compression > 1)
      fail(ErrorCode::Unsupported, "it is in a later version of OCDBT; upgrade shardkeep");
    require_ocdbt(fields.rest().size() >= sizeof(std::uint32_t), "a record has no body");
    const std::string_view stored = fields.bytes(std::ssize(fields.rest()) - 4);
    std::string body = compression == 1 ? decompress_zstd(stored, 0) : std::string(stored);
    bytes_.spend(std::ssize(body));
    return body;
  }

  /// Reads texts from the two columns of their lengths, which have been read already.
  std::vector<std::string> read_texts(FieldReader& fields, const Dims& shared, const Dims& own) {
    std::vector<std::string> texts;
    for (std::size_t i = 0; i < own.size(); ++i) {
      require_ocdbt(i == 0 || shared[i - 1] <= std::ssize(texts.back()), "a key is malformed");
      std::string text = i == 0 ? "" : texts.back().substr(0, shared[i - 1]);
      text += fields.bytes(own[i]);
      bytes_.spend(std::ssize(text));
      texts.push_back(std::move(text));
    }
    return texts;
  }

  /// Reads the table of the files that a record refers to. Its names are relative to `base`.
  std::vector<ListedFile> read_file_table(FieldReader& fields, const std::string& base) {
    const std::int64_t count = fields.count();
    const Dims shared = fields.column(count - 1);
    const Dims own = fields.column(count);
    const Dims base_lengths = fields.column(count);
    std::vector<ListedFile> files;
    for (const std::string& name : read_texts(fields, shared, own)) {
      bytes_.spend(std::ssize(base));
      files.push_back(
          {.name = base + name, .base = base + name.substr(0, base_lengths[files.size()])});
    }
    return files;
  }

  static const ListedFile& file_at(const std::vector<ListedFile>& files, std::int64_t number) {
    require_ocdbt(number < std::ssize(files), "a record of its OCDBT names no file");
    require_name_within(files[number].name);
    return files[number];
  }

  /// Finds the root of the newest version, which is the last of those that the manifest lists.
  void parse_manifest(const std::string& body) {
    constexpr std::int64_t kUuidBytes = 16;
    FieldReader fields(body);
    fields.bytes(kUuidBytes);
    if (fields.number() != 0)
      fail(ErrorCode::Unsupported, "its OCDBT has numbered manifests, which Orbax does not write");
    fields.number();                            // the largest inline value
    fields.number();                            // the largest node
    fields.byte();                              // the arity of the tree of versions
    if (fields.number() != 0) fields.bytes(4);  // the compression, and its level
    const std::vector<ListedFile> files = read_file_table(fields, prefix_);
    const std::int64_t versions = fields.count();
    require_ocdbt(versions > 0, "its OCDBT has no version");
    fields.column(versions);  // their numbers
    const auto height = static_cast<std::uint8_t>(fields.bytes(versions).back());
    const std::int64_t file = fields.column(versions).back();
    const std::int64_t offset = fields.column(versions).back();
    const std::int64_t bytes = fields.column(versions).back();
    if (fields.column(versions).back() == 0) return;  // the number of keys
    next_level_.push_back(
        {.file = file_at(files, file), .offset = offset, .bytes = bytes, .height = height});
  }

  void parse_node(const NodePlace& node, const std::string& body) {
    FieldReader fields(body);
    require_ocdbt(fields.byte() == node.height, "a node of its OCDBT has the wrong height");
    const std::vector<ListedFile> files = read_file_table(fields, node.file.base);
    const std::int64_t count = fields.count();
    entries_.spend(count);
    bytes_.spend(count * std::ssize(node.key_prefix));
    const Dims shared = fields.column(count - 1);
    const Dims own = fields.column(count);
    if (node.height == 0) {
      parse_values(node, fields, files, read_texts(fields, shared, own));
      return;
    }
    const Dims common_lengths = fields.column(count);
    const std::vector<std::string> keys = read_texts(fields, shared, own);
    const Dims file_numbers = fields.column(count);
    const Dims offsets = fields.column(count);
    const Dims sizes = fields.column(count);
    for (std::int64_t i = 0; i < count; ++i) {
      next_level_.push_back({.file = file_at(files, file_numbers[i]),
                             .offset = offsets[i],
                             .bytes = sizes[i],
                             .height = node.height - 1,
                             .key_prefix = node.key_prefix + keys[i].substr(0, common_lengths[i])});
      bytes_.spend(2 * std::ssize(next_level_.back().file.name));
    }
  }

  /// Reads the rest of a leaf: the size and the kind of each value, the places of those that lie in
  /// files, and then the inline ones.
  void parse_values(const NodePlace& node, FieldReader& fields,
                    const std::vector<ListedFile>& files, const std::vector<std::string>& keys) {
    const Dims sizes = fields.column(std::ssize(keys));
    const Dims kinds = fields.column(std::ssize(keys));
    const std::int64_t in_files = std::ssize(keys) - std::ranges::count(kinds, 0);
    const Dims file_numbers = fields.column(in_files);
    const Dims offsets = fields.column(in_files);
    for (std::size_t i = 0, next = 0; i < keys.size(); ++i) {
      StoredValue value{.file = node.file.name, .bytes = sizes[i]};
      if (kinds[i] == 0) {
        value.inline_bytes = fields.bytes(sizes[i]);
      } else {
        value.file = file_at(files, file_numbers[next]).name;
        value.offset = offsets[next++];
      }
      bytes_.spend(std::ssize(value.file));
      values_.emplace(node.key_prefix + keys[i], std::move(value));
    }
  }

  Store* store_;
  std::string prefix_;
  std::vector<NodePlace> next_level_;
  std::map<std::string, StoredValue> values_;
  Budget bytes_{limits::kOcdbtBytes, "bytes in an OCDBT"};
  Budget entries_{limits::kOcdbtEntries, "entries in an OCDBT"};
};

}  // namespace

std::map<std::string, StoredValue> read_ocdbt(Store& store, const std::string& prefix) {
  return OcdbtReader(store, prefix).run();
}

std::uint32_t crc32c(std::string_view bytes) {
  static constexpr auto kTable = [] {
    constexpr std::uint32_t kPolynomial = 0x82F63B78;  // Castagnoli's, with its bits reversed
    std::array<std::uint32_t, 256> table{};
    for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
      std::uint32_t crc = byte;
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) * kPolynomial);
      table.at(byte) = crc;
    }
    return table;
  }();
  std::uint32_t crc = ~0U;
  for (const char byte : bytes)
    crc = (crc >> 8U) ^ kTable.at((crc ^ static_cast<std::uint8_t>(byte)) & 0xFFU);
  return ~crc;
}

}  // namespace shardkeep
