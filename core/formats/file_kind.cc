// Asks the table of formats about a file, and explains the files that none recognises.
#include "formats/file_kind.h"

#include <strings.h>

#include "base/budget.h"
#include "formats/format_table.h"

namespace shardkeep {
namespace {

/// The name as a server might take it, if the checkpoint is at a URL: with escaped dots and slashes
/// decoded, and with backslashes as slashes.
std::string unescaped(std::string name) {
  for (std::size_t at = 0; at < name.size(); ++at) {
    const auto replace = [&](std::string_view escape, char meaning) {
      if (::strncasecmp(&name[at], escape.data(), escape.size()) != 0) return;
      name.replace(at, escape.size(), 1, meaning);
    };
    replace("%2e", '.');
    for (const char* slash : {"%2f", "%5c", "\\"}) replace(slash, '/');
  }
  return name;
}

}  // namespace

std::optional<Format> format_of_name(std::string_view name) {
  for (const FormatRow* row : format_table()) {
    if (row->recognises_name != nullptr && row->recognises_name(name)) return row->format;
  }
  return std::nullopt;
}

std::optional<Format> format_of_file(std::string_view head) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  require_no_lfs_pointer(head);
  for (const FormatRow* row : format_table()) {
    if (row->recognises_head == nullptr || !row->recognises_head(head)) continue;
    if (row->traits.may_be_one_file) return row->format;
    fail(ErrorCode::Usage,
         "this file is the index of a checkpoint; pass the directory that it lies in");
  }
  if (head.starts_with(kByteOrderMark)) head.remove_prefix(kByteOrderMark.size());
  const std::size_t first = head.find_first_not_of(" \t\r\n");
  if (first != std::string_view::npos && head[first] == '{') return std::nullopt;
  if (head.size() <= 8) fail_damaged("it has only ", head.size(), " bytes, so it is truncated");
  if (head.starts_with('\x80'))
    fail(ErrorCode::Unsupported, "it is a bare pickle, and was not written by torch.save");
  fail_damaged("it is neither a torch.save file nor a safetensors file, or its start is damaged");
}

void require_no_lfs_pointer(std::string_view head) {
  if (head.starts_with("version https://git-lfs")) {
    fail(ErrorCode::NotDownloaded,
         "it is a Git LFS pointer, and not the data itself; fetch that with 'git lfs pull'");
  }
}

void require_name_within(const std::string& name) {
  require_within(std::ssize(name), limits::kFileNameBytes, "bytes in the name of a file");
  if (name.empty() || name.starts_with('/') || name.find('\0') != std::string::npos ||
      ("/" + unescaped(name) + "/").find("/../") != std::string::npos) {
    // A null character would end the message.
    fail(ErrorCode::Unsupported, "it names the file ", in_quotes(name.substr(0, name.find('\0'))),
         ", which lies outside the checkpoint");
  }
}

}  // namespace shardkeep
