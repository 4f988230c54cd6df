#include "foreign/discover.h"

#include <algorithm>
#include <set>

#include "base/budget.h"
#include "foreign/file_kind.h"
#include "foreign/safetensors.h"
#include "foreign/stock_index.h"
#include "foreign/torch_file.h"
#include "format/whole_files.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

Names ending_in(const Names& names, std::initializer_list<std::string_view> suffixes) {
  Names found;
  std::ranges::copy_if(names, std::back_inserter(found), [&](const std::string& name) {
    // macOS leaves such companions on foreign file systems.
    return !name.starts_with("._") &&
           std::ranges::any_of(suffixes, [&](auto suffix) { return name.ends_with(suffix); });
  });
  return found;
}

Names files_in_index(Store& store, const std::string& name) {
  return about_file(name, [&] {
    const std::string text = read_json_index_file(store, name).value_or("");
    require_no_lfs_pointer(text);
    return files_in_json_index(text);
  });
}

/// One file of a numbered set, as in model-00002-of-00005.safetensors.
struct Numbered {
  static constexpr std::string_view kOf = "-of-";
  static constexpr std::size_t kDigits = 5;

  std::string set;  // the name with a star for the number
  std::size_t count = 0;

  static std::optional<Numbered> of(const std::string& name) {
    const std::size_t at = name.rfind(kOf);
    if (at == std::string::npos || at < kDigits) return std::nullopt;
    const std::string count = name.substr(at + kOf.size(), kDigits);
    if (!is_number(name.substr(at - kDigits, kDigits)) || !is_number(count)) return std::nullopt;
    return Numbered{name.substr(0, at - kDigits) + "*" + name.substr(at), std::stoul(count)};
  }
};

/// The safetensors checkpoints in a directory, each under a name to show.
std::map<std::string, Names> safetensors_sets(Store& store, const Names& names) {
  std::map<std::string, Names> sets;
  std::set<std::string> indexed;
  for (const std::string& index : ending_in(names, {".safetensors.index.json"})) {
    sets[index] = files_in_index(store, index);
    indexed.insert(sets[index].begin(), sets[index].end());
  }
  for (const std::string& name : ending_in(names, {".safetensors"})) {
    if (indexed.contains(name)) continue;
    const auto numbered = Numbered::of(name);
    if (!numbered) {
      sets[name] = {name};
    } else {
      sets[name.starts_with("shard-") ? "shard-*" : numbered->set].push_back(name);
    }
  }
  return sets;
}

Discovery choose_set(const std::map<std::string, Names>& sets) {
  if (sets.size() > 1) {
    Names labels;
    for (const auto& [label, files] : sets) labels.push_back(label);
    return {{},
            concat("the folder holds several checkpoints (", short_list(labels),
                   "); pass the file or the index of one, or remove the stale ones")};
  }
  const auto& [label, files] = *sets.begin();
  const auto numbered = Numbered::of(files.front());
  if (numbered && numbered->set == label && numbered->count > files.size()) {
    return {{}, concat("the folder has only ", files.size(), " of the files ", label)};
  }
  return {files, ""};
}

bool seems_checkpoint(Store& store, const std::string& directory) {
  try {
    const Listing listing = Listing::of(store.list(directory));
    return !listing.manifest_ids.empty() || !listing.dcp_indexes.empty() ||
           !ending_in(listing.others, {".safetensors", "pytorch_model.bin"}).empty();
  } catch (const Error&) {
    return false;  // it is a file, or closed to this user
  }
}

std::string describe_contents(Store& store, const Listing& listing) {
  Names inside = ending_in(listing.others, {".pt", ".pth", ".ckpt", ".bin"});
  for (std::size_t i = 0; i < std::min(listing.others.size(), limits::kFoldersForHint); ++i) {
    if (seems_checkpoint(store, listing.others[i])) inside.push_back(listing.others[i] + "/");
  }
  if (inside.size() > 1) {
    return concat("the folder holds several checkpoints (", short_list(inside), "); pass one");
  }
  if (inside.size() == 1)
    return concat("the folder is no checkpoint; did you mean ", inside[0], " in it?");
  if (listing.others.empty()) return "the directory holds no checkpoint";
  return "the directory holds no checkpoint, only " + short_list(listing.others) +
         "; pass the very path that was saved to";
}

}  // namespace

Discovery discover_at_file(Store& store) {
  if (store.path_of("").ends_with(".distcp")) {
    return {{}, "this file is a part of a checkpoint; pass the directory that was saved to"};
  }
  const auto head = read_file(store, "", kFileKindBytes);
  if (!head) return {};
  if (kind_of_file(*head) != FileKind::JsonIndex) return {{""}, ""};
  Names files = files_in_index(store, "");
  for (std::string& file : files) file.insert(0, "../");
  return {files, ""};
}

Discovery discover_in_directory(Store& store, const Listing& listing) {
  if (!listing.exists) return {};
  if (!listing.highest_id().empty())
    return {{}, "it holds only parts of a save that never finished", true};
  if (!listing.stock_data.empty()) {
    return {{},
            "it has data files of stock DCP but no .metadata, so that save never finished; or "
            "each host saved to its own directory, and rank 0's is not among those that load",
            true};
  }
  // As for transformers, safetensors come before an older copy of the same weights.
  if (const auto sets = safetensors_sets(store, listing.others); !sets.empty()) {
    return choose_set(sets);
  }
  const auto has = [&](const char* name) { return std::ranges::count(listing.others, name) > 0; };
  if (has("pytorch_model.bin")) return {{"pytorch_model.bin"}, ""};
  if (has("pytorch_model.bin.index.json")) {
    return {files_in_index(store, "pytorch_model.bin.index.json"), ""};
  }
  return {{}, describe_contents(store, listing)};
}

Discovery discover_all_safetensors(const Listing& listing) {
  return {ending_in(listing.others, {".safetensors"}),
          listing.exists ? "the directory holds no safetensors file" : ""};
}

std::size_t size_of_set(const std::string& name) {
  const auto numbered = Numbered::of(name);
  if (!numbered) return 1;
  // DCP's writer numbers the files of each rank, and does not tell how many ranks there are.
  return std::max<std::size_t>(numbered->count, name.starts_with("shard-") ? 2 : 1);
}

TypedHeader read_header(Store& store, const std::string& name) {
  return about_file(name, [&]() -> TypedHeader {
    const auto file = open_if_present(store, name);
    if (!file) throw Error("the file is missing; restore or download it", Cause::NotFound);
    const auto typed = [&](Format format, std::string bytes) {
      return TypedHeader{format, {name, file->size(), std::move(bytes)}};
    };
    if (is_dcp_index_name(name)) {
      require_within(file->size(), limits::kPickleBytes, "bytes in an index of stock DCP");
      return typed(Format::StockDcp, read_range(*file, 0, file->size()));
    }
    switch (kind_of_file(read_range(*file, 0, std::min(file->size(), kFileKindBytes)))) {
      case FileKind::TorchZip: return typed(Format::TorchSave, read_torch_zip_header(*file));
      case FileKind::TorchLegacy: return typed(Format::TorchSave, read_torch_legacy_header(*file));
      case FileKind::Safetensors: return typed(Format::Safetensors, read_safetensors_header(*file));
      case FileKind::JsonIndex: break;
    }
    fail_damaged("it is JSON, and not the weights that its name promises; download it again");
  });
}

Manifest read_foreign(std::vector<TypedHeader> headers, int rank) {
  const Format format = headers.front().first;
  std::vector<Header> alike;
  for (auto& [its_format, header] : headers) {
    if (its_format != format) fail(header.file, " is of another format than the files beside it");
    alike.push_back(std::move(header));
  }
  if (format == Format::TorchSave) return read_torch_files(alike);
  if (format == Format::Safetensors) return read_safetensors(alike);
  Manifest manifest = read_stock_indexes(alike, rank);
  if (alike.size() == 1) manifest.stock_index = std::move(alike.front().bytes);
  return manifest;
}

}  // namespace shardkeep
