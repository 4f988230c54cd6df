// _METADATA lists a tree's leaves. An array's name is its keys joined by dots, and its zarr
// metadata and its chunks lie under that name: as keys of an OCDBT, or else as files. Strings are
// in _strings.json, and the algorithms of random keys in array_metadatas/.
#include "formats/orbax/entries.h"

#include <algorithm>

#include "base/budget.h"
#include "base/contains.h"
#include "base/poll.h"
#include "formats/file_kind.h"
#include "formats/foreign_run.h"
#include "formats/orbax/json.h"
#include "formats/torch/pickle_writer.h"
#include "formats/zstd.h"
#include "geometry/dtype.h"

namespace shardkeep {
namespace {

/// The pickle of a Python number, from the element that Orbax stored it as. "" for a rare dtype.
std::string pickle_number(std::string element, const DType& dtype) {
  const bool is_negative = dtype.kind == DType::Kind::Signed && (element.back() & 0x80) != 0;
  element.resize(sizeof(std::uint64_t), is_negative ? '\xff' : '\0');
  PickleWriter pickle;
  if (dtype.kind == DType::Kind::Bool) {
    pickle.boolean(element[0] != 0);
  } else if (dtype.kind == DType::Kind::Signed) {
    pickle.integer(load_as<std::int64_t>(element.data()));
  } else if (dtype.kind == DType::Kind::Unsigned) {
    pickle.unsigned_integer(load_as<std::uint64_t>(element.data()));
  } else if (dtype.name == "float32") {
    pickle.real(load_as<float>(element.data()));
  } else if (dtype.name == "float64") {
    pickle.real(load_as<double>(element.data()));
  } else {
    return "";
  }
  return pickle.finish();
}

/// Reads a file of an item whole, and names it in any error.
void read_json_file(Store& store, const std::string& name,
                    const std::function<void(const OrbaxJson&)>& read) {
  about_file(name, store.path_of(name), [&] {
    const auto file = open_if_present(store, name);
    if (!file) fail(ErrorCode::FileLost, "the file is missing; restore it, or load another step");
    require_within(file->size(), limits::kJsonIndexBytes, "bytes in a JSON index");
    read_json(read_range(*file, 0, file->size()), read);
  });
}

/// Reads the entries of one tree. run() may be called once.
class OrbaxTreeReader {
 public:
  OrbaxTreeReader(Store& store, const OrbaxItem& item) : store_(&store), item_(&item) {}

  std::vector<OrbaxEntry> run() {
    bool uses_ocdbt = false;
    read_json_file(*store_, item_->prefix + kTreeMetadataName, [&](const OrbaxJson& json) {
      const OrbaxJson said = json.value("use_ocdbt", OrbaxJson());
      uses_ocdbt = said.is_null() ? contains(item_->names, kOcdbtManifestName) : said.get<bool>();
      is_zarr3_ = json.value("use_zarr3", false);
      for (const OrbaxJson& leaf : json.at("tree_metadata")) add_leaf(leaf);
    });
    if (!strings_.empty()) read_strings();
    if (uses_ocdbt && !arrays_.empty()) ocdbt_ = read_ocdbt(*store_, item_->prefix);
    read_arrays();
    mark_random_keys();
    return std::move(entries_);
  }

 private:
  /// An entry that has data elsewhere, under its dotted name.
  struct Named {
    std::size_t entry = 0;
    std::string name;
    bool is_number = false;

    /// The key of an array's chunk or metadata. An array that was saved by itself has no name.
    [[nodiscard]] std::string key_of(const std::string& part) const {
      return name.empty() ? part : concat(name, "/", part);
    }
  };

  void add_leaf(const OrbaxJson& leaf) {
    constexpr int kSequenceKey = 1;
    OrbaxEntry& entry = entries_.emplace_back();
    Named named{.entry = entries_.size() - 1, .name = ""};
    require_within(std::ssize(leaf.at("key_metadata")), limits::kNesting - 2, "levels of nesting");
    for (const OrbaxJson& step : leaf.at("key_metadata")) {
      const std::string text = step.at("key");
      const auto index =
          step.at("key_type") == kSequenceKey ? number_between(text, "") : std::nullopt;
      named.name += concat(entry.path.empty() ? "" : ".", text);
      entry.path.push_back(index ? Key::of(*index) : Key::of(text));
    }
    const OrbaxJson& value = leaf.at("value_metadata");
    const std::string type = value.at("value_type");
    if (type == "Dict" || type == "NamedTuple") {
      entry.kind = NodeKind::Mapping;
    } else if (type == "List" || type == "Tuple") {
      entry.kind = type == "List" ? NodeKind::List : NodeKind::Tuple;
    } else if (type == "None") {
      entry.pickle = pickle_json(nullptr);
      entry.is_none_or_empty = true;
    } else if (value.value("skip_deserialize", false)) {
      entry.refusal =
          "lies in the msgpack file of an early Orbax; restore it with Orbax, and save "
          "it again";
    } else if (type == "string") {
      strings_.push_back(std::move(named));
    } else if (type == "jax.Array" || type == "np.ndarray" || type == "scalar") {
      entry.kind = NodeKind::Tensor;
      entry.type = type == "jax.Array" ? "jax" : "numpy";
      named.is_number = type == "scalar";
      arrays_.push_back(std::move(named));
    } else {
      entry.refusal = concat("was saved by Orbax's handler for the type ", in_quotes(type),
                             ", which only that handler can read; leave it out");
    }
  }

  void read_strings() {
    read_json_file(*store_, item_->prefix + "_strings.json", [&](const OrbaxJson& json) {
      for (const Named& one : strings_) {
        entries_[one.entry].pickle = pickle_json(json.at(OrbaxJson::json_pointer("/" + one.name)));
      }
    });
  }

  /// Where the value of a key lies. A file that is missing is given as an empty one, so that only a
  /// read of it fails, and names it.
  [[nodiscard]] std::optional<StoredValue> find(const std::string& key) const {
    if (ocdbt_) {
      const auto found = ocdbt_->find(key);
      return found == ocdbt_->end() ? std::nullopt : std::optional(found->second);
    }
    require_name_within(key);
    const auto file = open_if_present(*store_, item_->prefix + key);
    return StoredValue{.file = item_->prefix + key, .bytes = file ? file->size() : 0};
  }

  /// Reads a small value, and gives it to `take`. An error names the file.
  void read_small(const StoredValue& value, const std::function<void(std::string)>& take) const {
    about_file(value.file, store_->path_of(value.file), [&] {
      if (value.inline_bytes) {
        take(*value.inline_bytes);
        return;
      }
      require_within(value.bytes, limits::kMiB, "bytes in the metadata of an array");
      const auto file = open_if_present(*store_, value.file);
      if (!file) fail(ErrorCode::FileLost, "the file is missing; restore it, or load another step");
      take(read_range(*file, value.offset, value.bytes));
    });
  }

  void read_arrays() {
    for_each_request(*store_, arrays_.size(), [&](std::size_t i) {
      PollScope::poll();
      read_zarr_metadata(arrays_[i]);
    });
    std::vector<std::pair<const Named*, std::int64_t>> chunks;
    Budget pieces(limits::kForeignPieces, "pieces in a checkpoint of another program");
    for (const Named& array : arrays_) {
      OrbaxEntry& entry = entries_[array.entry];
      const std::int64_t count = Box::whole(entry.array.grid()).elements();
      pieces.spend(count);
      entry.chunks.resize(count);
      for (std::int64_t chunk = 0; chunk < count; ++chunk) chunks.emplace_back(&array, chunk);
    }
    for_each_request(*store_, chunks.size(), [&](std::size_t i) {
      PollScope::poll();
      const auto [array, chunk] = chunks[i];
      OrbaxEntry& entry = entries_[array->entry];
      entry.chunks[chunk] = find(array->key_of(entry.array.key_of(chunk)));
      if (array->is_number && entry.array.shape.empty()) make_number(entry);
    });
  }

  void read_zarr_metadata(const Named& array) {
    const auto stored = find(array.key_of(is_zarr3_ ? "zarr.json" : ".zarray"));
    if (!stored) {
      const std::string name = item_->prefix + kOcdbtManifestName;
      fail({.code = ErrorCode::Damaged, .key = array.name, .path = store_->path_of(name)}, name,
           " lacks ", in_quotes(array.name), ", which ", kTreeMetadataName,
           " lists, so the two are of different saves, or the save never finished");
    }
    read_small(*stored, [&](const std::string& text) {
      try {
        entries_[array.entry].array = ZarrArray::parse(text, is_zarr3_);
      } catch (const Error& error) {
        throw error.within(concat("the array ", in_quotes(array.name), ": "), array.name);
      }
    });
  }

  /// Turns the array that stands for a Python number into that number, as Orbax restores it.
  void make_number(OrbaxEntry& entry) const {
    const DType* dtype = find_dtype(entry.array.dtype);
    const std::optional<StoredValue> chunk = entry.chunks.front();
    if (dtype == nullptr || !chunk) return;
    read_small(*chunk, [&](std::string bytes) {
      bytes.resize(std::max<std::int64_t>(std::ssize(bytes) - entry.array.trailer_bytes, 0));
      if (entry.array.is_compressed) bytes = decompress_zstd(bytes, dtype->size);
      if (std::ssize(bytes) != dtype->size)
        fail_damaged("it is damaged: a number has a wrong size");
      entry.pickle = pickle_number(std::move(bytes), *dtype);
    });
    if (!entry.pickle.empty()) entry.kind = NodeKind::Value;
  }

  /// Gives each typed random key, which is stored as its data, the name of its algorithm.
  void mark_random_keys() {
    const auto may_be_key = [&](const Named& one) {
      return entries_[one.entry].array.dtype == "uint32";
    };
    const std::string directory = item_->prefix + "array_metadatas";
    if (std::ranges::none_of(arrays_, may_be_key) || !contains(item_->names, "array_metadatas"))
      return;
    std::map<std::string, std::string> algorithms;
    read_json_file(*store_, directory + "/process_0", [&](const OrbaxJson& json) {
      for (const OrbaxJson& one : json.at("array_metadatas")) {
        const OrbaxJson extra = one.at("array_metadata").value("ext_metadata", OrbaxJson());
        if (extra.contains("random_key_impl"))
          algorithms[one.at("array_metadata").at("param_name")] = extra.at("random_key_impl");
      }
    });
    for (const Named& array : arrays_) {
      if (algorithms.contains(array.name))
        entries_[array.entry].type = concat("jax[", algorithms[array.name], "]");
    }
  }

  Store* store_;
  const OrbaxItem* item_;
  bool is_zarr3_ = false;
  std::optional<std::map<std::string, StoredValue>> ocdbt_;
  std::vector<OrbaxEntry> entries_;
  std::vector<Named> arrays_;
  std::vector<Named> strings_;
};

/// The one entry of an item that is a JSON file.
OrbaxEntry read_json_item(Store& store, const OrbaxItem& item) {
  OrbaxEntry entry;
  try {
    read_json_file(store, item.prefix + item.names.front(),
                   [&](const OrbaxJson& json) { entry.pickle = pickle_json(json); });
  } catch (const Error& error) {
    // Python also writes NaN and Infinity, which are no JSON. The other items can still be read.
    if (error.code() != ErrorCode::Damaged && error.code() != ErrorCode::Unsupported) throw;
    entry.refusal = concat("cannot be read (", error.what(),
                           "); leave it out, and read that file "
                           "with Python's json");
  }
  return entry;
}

}  // namespace

std::vector<OrbaxEntry> read_orbax_entries(Store& store, const OrbaxItem& item) {
  if (item.kind == OrbaxItem::Kind::Tree) return OrbaxTreeReader(store, item).run();
  if (item.kind == OrbaxItem::Kind::Json) return {read_json_item(store, item)};
  return {{.refusal = "is an item of Orbax that is neither a tree nor JSON, and that only its own "
                      "handler can read; leave it out"}};
}

}  // namespace shardkeep
