#include "tools/provenance.h"

#include <nlohmann/json.hpp>

#include "base/fingerprint.h"
#include "foreign/file_kind.h"
#include "foreign/safetensors.h"
#include "foreign/zip.h"
#include "format/json_bounds.h"

namespace shardkeep {
namespace {

constexpr std::size_t kStampDigits = 32;

/// Where the digits of the stamp start, or npos.
std::size_t find_stamp(std::string_view header) {
  const std::string start = concat('"', kStampKey, R"(":"convert )");
  const std::size_t at = header.find(start);
  const bool fits = at != std::string::npos && at + start.size() + kStampDigits <= header.size();
  return fits ? at + start.size() : std::string::npos;
}

/// Runs `read` on the file if it is of that kind. A failure of the storage is thrown.
void read_if_kind(Store& store, const std::string& name, FileKind kind,
                  const std::function<void(FileReader&)>& read) {
  if (store.is_link(name)) return;
  const auto file = store.open(name);
  const std::string head = read_range(*file, 0, std::min(file->size(), kFileKindBytes));
  bool is_kind = false;
  succeeds([&] { is_kind = kind_of_file(head) == kind; });
  try {
    if (is_kind) read(*file);
  } catch (const Error& error) {
    if (error.cause() != Cause::Damaged) throw;
  }
}

}  // namespace

std::string record_entry(std::string_view contents) {
  return Fingerprint::of(bytes_of(contents)).hex();
}

std::string blank_stamp() { return "convert " + std::string(kStampDigits, '0'); }

std::string encode_record(const FileRecord& record) {
  return nlohmann::json(record).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

void stamp_header(std::string& header) {
  // More padding than alignment needs, and so more than any other writer leaves.
  header.resize(round_up(std::ssize(header), 8) + 8, ' ');
  header.replace(find_stamp(header), kStampDigits, record_entry(header));
}

std::optional<FileRecord> read_safetensors_stamp(Store& store, const std::string& name) {
  std::optional<FileRecord> record;
  read_if_kind(store, name, FileKind::Safetensors, [&](FileReader& file) {
    std::string header = read_safetensors_header(file);
    const std::size_t at = find_stamp(header);
    if (at == std::string::npos) return;
    const std::string stamp = header.substr(at, kStampDigits);
    if (record_entry(header.replace(at, kStampDigits, kStampDigits, '0')) != stamp) return;
    const auto metadata = nlohmann::json::parse(bounded_json(header)).at("__metadata__");
    record = nlohmann::json::parse(metadata.value(kRecordKey, "{}")).get<FileRecord>();
  });
  return record;
}

bool has_torch_stamp(Store& store, const std::string& name) {
  bool has_stamp = false;
  read_if_kind(store, name, FileKind::TorchZip, [&](FileReader& file) {
    const Zip zip(file.size(), [&](std::int64_t offset, std::int64_t length) {
      return read_range(file, offset, length);
    });
    has_stamp = zip.entries().contains(kStampEntry);
  });
  return has_stamp;
}

}  // namespace shardkeep
