#include "formats/file_kind.h"

#include <strings.h>

#include "base/budget.h"
#include "formats/dcp/index_writer.h"
#include "formats/torch/zip.h"

namespace shardkeep {
namespace {

/// As a server might take the name, if the checkpoint is at a URL.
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

FileKind kind_of_file(std::string_view head) {
  constexpr std::string_view kLegacyMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  require_no_lfs_pointer(head);
  if (Zip::begins(head)) return FileKind::TorchZip;
  if (head.starts_with('\x80') && head.find(kLegacyMagic) != std::string_view::npos) {
    return FileKind::TorchLegacy;
  }
  if (head.starts_with("L119547037146038801333356")) return FileKind::TorchLegacy;  // protocol 1
  // Its header's length comes first, and the high bytes of that are zero, which text never is.
  if (head.size() > 8 && head[7] == '\0' && head[8] == '{') return FileKind::Safetensors;
  if (is_stock_dcp_index(head) || dcp_index_owner(head) || head.starts_with(R"({"crc32")")) {
    fail("this file is the index of a checkpoint; pass the directory that it lies in");
  }
  if (head.starts_with(kByteOrderMark)) head.remove_prefix(kByteOrderMark.size());
  const std::size_t first = head.find_first_not_of(" \t\r\n");
  if (first != std::string_view::npos && head[first] == '{') return FileKind::JsonIndex;
  if (head.size() <= 8) fail_damaged("it has only ", head.size(), " bytes, so it is truncated");
  if (head.starts_with('\x80')) fail("it is a bare pickle, and was not written by torch.save");
  fail_damaged("it is neither a torch.save file nor a safetensors file, or its start is damaged");
}

void require_no_lfs_pointer(std::string_view head) {
  if (head.starts_with("version https://git-lfs")) {
    throw Error("it is a Git LFS pointer, and not the data itself; fetch that with 'git lfs pull'",
                ErrorCode::NotDownloaded);
  }
}

void require_name_within(const std::string& name) {
  require_within(std::ssize(name), limits::kFileNameBytes, "bytes in the name of a file");
  if (name.empty() || name.starts_with('/') || name.find('\0') != std::string::npos ||
      ("/" + unescaped(name) + "/").find("/../") != std::string::npos) {
    fail("it names the file ", in_quotes(name), ", which lies outside the checkpoint");
  }
}

}  // namespace shardkeep
