#include "tools/output.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/poll.h"
#include "format/file_names.h"

namespace shardkeep {
namespace {

constexpr std::string_view kPrefix = ".shardkeep-";
constexpr std::string_view kSuffix = ".tmp";

}  // namespace

Output::Output(Store& store, std::vector<std::string> obsolete, std::int64_t memory, Clock& clock)
    : store_(&store), obsolete_(std::move(obsolete)), memory_(memory), clock_(&clock) {}

Output::~Output() {
  // It runs after Ctrl-C too, when the session's own poll would refuse at once.
  const PollScope scope([this, end = clock_->now() + limits::kDeletePatience] {
    if (clock_->now() >= end) fail("the storage does not answer");
  });
  for (const File& file : files_) succeeds([&] { store_->remove(file.written_as); });
  if (has_made_directory_ && !files_.empty()) succeeds([&] { store_->remove_directory(""); });
}

std::unique_ptr<FileWriter> Output::create(const std::string& name, std::int64_t bytes) {
  if (files_.empty() && !store_->list("")) {
    store_->make_directory("");
    has_made_directory_ = true;
  }
  std::string written_as = name;
  if (store_->traits().can_rename) {
    const std::string id = make_save_id("", clock_->unix_time(), clock_->random());
    written_as = concat(name.substr(0, name.rfind('/') + 1), kPrefix, id, kSuffix);
  } else {
    remove_obsolete();
  }
  auto file = store_->create(written_as, {bytes, memory_});
  files_.push_back({name, written_as, bytes});
  return file;
}

void Output::write(const std::string& name, std::string_view contents) {
  const auto file = create(name, std::ssize(contents));
  file->append(bytes_of(contents));
  file->close();
}

void Output::publish() {
  for (const File& file : files_) require_kept(*store_, file.written_as, file.bytes);
  // A file on its own is replaced in one step. Of several, old and new must never stand together.
  if (files_.size() == 1) std::erase(obsolete_, files_.front().name);
  remove_obsolete();
  // From here on they may be all that there is.
  for (const File& file : std::exchange(files_, {})) {
    if (file.written_as != file.name) store_->rename(file.written_as, file.name);
  }
}

void Output::remove_obsolete() {
  for (const std::string& name : std::exchange(obsolete_, {})) store_->remove(name);
}

std::optional<std::string> unpublished_id(std::string_view name) {
  if (!name.starts_with(kPrefix) || !name.substr(kPrefix.size()).ends_with(kSuffix))
    return std::nullopt;
  const std::string id(name.substr(kPrefix.size(), name.size() - kPrefix.size() - kSuffix.size()));
  return is_save_id(id) ? std::optional(id) : std::nullopt;
}

void copy_file(FileReader& file, FileWriter& out, const std::function<void(std::int64_t)>& each) {
  const Buffer buffer(limits::kRemoteReadBytes);
  for (std::int64_t at = 0; at < file.size(); at += buffer.size()) {
    PollScope::poll();
    const MutableBytes part = buffer.slice(0, std::min(buffer.size(), file.size() - at));
    file.read(at, part);
    out.append(part);
    each(std::ssize(part));
  }
  out.close();
}

}  // namespace shardkeep
