#include "tools/convert/provenance.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fingerprint.h"
#include "base/poll.h"
#include "formats/file_kind.h"
#include "formats/json_bounds.h"
#include "formats/safetensors/safetensors.h"
#include "formats/torch/zip_writer.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kStampDigits = 32;
constexpr std::size_t kSegmentBytes = 256 * limits::kKiB;

/// One link of the hash chain.
std::string fold(const std::string& before, Bytes segment) {
  return Fingerprint::of(bytes_of(before + Fingerprint::of(segment).hex())).hex();
}

/// Where the digits of the stamp start in a JSON text, or npos.
std::size_t find_stamp(std::string_view json, std::string_view separator) {
  const std::string start = concat('"', kStampKey, '"', separator, R"("convert )");
  const std::size_t at = json.find(start);
  const bool fits = at != std::string::npos && at + start.size() + kStampDigits <= json.size();
  return fits ? at + start.size() : std::string::npos;
}

void add_range(RunningFingerprint& fingerprint, FileReader& file, std::int64_t start,
               std::int64_t end) {
  for (std::int64_t at = start; at < end; at += limits::kRemoteReadBytes) {
    PollScope::poll();
    fingerprint.add(bytes_of(read_range(file, at, std::min(limits::kRemoteReadBytes, end - at))));
  }
}

/// Whether the digits that start at `at` are the file's stamp.
bool is_stamp(FileReader& file, std::int64_t at) {
  const std::string stamp = read_range(file, at, kStampDigits);
  if (stamp.find_first_not_of("0123456789abcdef") != std::string::npos) return false;
  RunningFingerprint fingerprint;
  add_range(fingerprint, file, 0, at);
  fingerprint.add(bytes_of(std::string(kStampDigits, '0')));
  add_range(fingerprint, file, at + kStampDigits, file.size());
  return fingerprint.hex() == stamp;
}

/// Whether the file has that format, and passes `test`. A link or a damaged file does not, and a
/// failure of the storage is thrown.
bool test_if_format(Store& store, const std::string& name, Format format,
                    const std::function<bool(FileReader&)>& test) {
  if (store.is_link(name)) return false;
  const auto file = store.open(name);
  const std::string head = read_range(*file, 0, std::min(file->size(), kFileHeadBytes));
  bool has_format = false;
  succeeds([&] { has_format = format_of_file(head) == format; });
  try {
    return has_format && test(*file);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::Damaged) throw;
    return false;
  }
}

}  // namespace

void RunningFingerprint::add(Bytes data) {
  while (!data.empty()) {
    const Bytes part = data.first(std::min(data.size(), kSegmentBytes - rest_.size()));
    data = data.subspan(part.size());
    if (part.size() == kSegmentBytes) {
      folded_ = fold(folded_, part);
      continue;
    }
    rest_.resize(rest_.size() + part.size());
    std::ranges::copy(part, mutable_bytes_of(rest_).last(part.size()).begin());
    if (rest_.size() < kSegmentBytes) continue;
    folded_ = fold(folded_, bytes_of(rest_));
    rest_.clear();
  }
}

std::string RunningFingerprint::hex() const { return fold(folded_, bytes_of(rest_)); }

std::string record_entry(std::string_view contents) {
  RunningFingerprint fingerprint;
  fingerprint.add(bytes_of(contents));
  return fingerprint.hex();
}

bool leads_through_link(Store& store, const std::string& name) {
  const std::size_t slash = name.rfind('/');
  return store.is_link(name) ||
         (slash != std::string::npos && leads_through_link(store, name.substr(0, slash)));
}

bool matches_record(Store& store, const std::string& name, const std::string& entry) {
  const auto file = leads_through_link(store, name) ? nullptr : open_if_present(store, name);
  if (!file) return false;
  RunningFingerprint fingerprint;
  add_range(fingerprint, *file, 0, file->size());
  return fingerprint.hex() == entry;
}

std::string blank_stamp() { return "convert " + std::string(kStampDigits, '0'); }

void fill_stamp(std::string& text, const std::string& fingerprint) {
  const std::string blank = blank_stamp();
  text.replace(text.rfind(blank) + blank.size() - kStampDigits, kStampDigits, fingerprint);
}

bool has_safetensors_stamp(Store& store, const std::string& name) {
  return test_if_format(store, name, Format::Safetensors, [](FileReader& file) {
    const std::size_t at = find_stamp(read_safetensors_header(file), ":");
    // The header follows its own length.
    return at != std::string::npos &&
           is_stamp(file, static_cast<std::int64_t>(sizeof(std::uint64_t) + at));
  });
}

bool has_torch_stamp(Store& store, const std::string& name) {
  return test_if_format(store, name, Format::TorchSave, [](FileReader& file) {
    const std::int64_t at = file.size() - ZipWriter::kEndBytes - kStampDigits;
    return at >= 0 && is_stamp(file, at);
  });
}

std::optional<FolderRecord> read_folder_record(Store& directory, const std::string& index_name) {
  if (directory.is_link(index_name)) return std::nullopt;
  std::string index = read_file(directory, index_name, limits::kJsonIndexBytes + 1).value_or("");
  const std::size_t at = find_stamp(index, ": ");
  if (at == std::string::npos) return std::nullopt;
  const std::string entry = record_entry(index);
  const std::string stamp = index.substr(at, kStampDigits);
  if (record_entry(index.replace(at, kStampDigits, kStampDigits, '0')) != stamp)
    return std::nullopt;
  const auto metadata = nlohmann::json::parse(bounded_json(index)).at("metadata");
  FolderRecord record{.kind = metadata.at(kFolderKindKey).get<std::string>(),
                      .files = metadata.at(kRecordKey).get<FileRecord>()};
  for (const auto& [name, fingerprint] : record.files) require_name_within(name);
  record.files[index_name] = entry;
  return record;
}

}  // namespace shardkeep
