#include "tools/convert/output.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/contains.h"
#include "base/error.h"
#include "base/poll.h"
#include "manifest/file_names.h"

namespace shardkeep {
namespace {

constexpr std::string_view kPrefix = ".shardkeep-";
constexpr std::string_view kSuffix = ".tmp";

}  // namespace

Output::Output(Store& store, std::vector<std::string> obsolete, FileMode mode, std::int64_t memory,
               Clock& clock)
    : store_(&store),
      obsolete_(std::move(obsolete)),
      mode_(mode),
      memory_(memory),
      clock_(&clock) {}

Output::~Output() {
  // After Ctrl-C the session's poll would throw at once, so the clean-up has a deadline of its own.
  const PollScope scope([this, end = clock_->now() + limits::kDeletePatience] {
    if (clock_->now() >= end) fail(ErrorCode::TimedOut, "the storage does not answer");
  });
  for (const File& file : files_) {
    if (!file.is_in_place) succeeds([&] { store_->remove(file.written_as); });
  }
  for (const std::string& directory : std::views::reverse(made_directories_)) {
    succeeds([&] { store_->remove_directory(directory); });
  }
}

void Output::make_directories_for(const std::string& name, std::optional<int> mode) {
  const auto make = [&](const std::string& directory) {
    if (contains(made_directories_, directory) || store_->list(directory)) return false;
    store_->make_directory(directory);
    made_directories_.push_back(directory);
    return true;
  };
  if (files_.empty()) make("");
  const std::size_t slash = name.rfind('/');
  if (slash != std::string::npos && make(name.substr(0, slash)) && mode)
    store_->set_mode(name.substr(0, slash), *mode | 0700);  // the owner has to write into it
}

std::unique_ptr<FileWriter> Output::create(const std::string& name, std::int64_t bytes,
                                           const std::optional<FileMode>& mode) {
  std::erase_if(files_, [&](const File& lost) { return lost.name == name; });
  FileMode wanted = mode.value_or(mode_);
  if (contains(obsolete_, name)) wanted.exact = store_->mode(name);
  make_directories_for(name, wanted.folder);
  const Store::Traits traits = store_->traits();
  // A file on its own is replaced in one step, as its upload ends.
  const bool is_in_place = traits.is_remote && files_.empty() && obsolete_ == std::vector{name};
  const bool needs_scratch = traits.can_rename || (contains(obsolete_, name) && !is_in_place);
  const std::string written_as =
      needs_scratch ? name.substr(0, name.rfind('/') + 1) + unpublished_name(*clock_) : name;
  auto file =
      store_->create(written_as, {.bytes = bytes, .memory = memory_, .overwrites = is_in_place});
  files_.push_back(
      {.name = name, .written_as = written_as, .bytes = bytes, .is_in_place = is_in_place});
  wanted.apply(*store_, written_as);
  return file;
}

void Output::write(const std::string& name, std::string_view contents,
                   const std::optional<FileMode>& mode) {
  repeat_lost_upload([&] {
    const auto file = create(name, std::ssize(contents), mode);
    file->append(bytes_of(contents));
    file->close();
  });
}

void Output::publish() {
  for (const File& file : files_) require_kept(*store_, file.written_as, file.bytes);
  // A single file is replaced in one step. Of several, all old ones go first, so that old and new
  // never stand together.
  const File& first = files_.front();
  if (first.is_in_place || (files_.size() == 1 && store_->traits().can_rename))
    std::erase(obsolete_, first.name);
  // From here on the new files may be all that there is, so the destructor must leave them.
  const std::vector<File> files = std::exchange(files_, {});
  made_directories_.clear();
  for (const std::string& name : obsolete_) store_->remove(name);
  for (const File& file : files) give_name(file);
}

void Output::give_name(const File& file) {
  if (file.written_as == file.name) return;
  if (store_->traits().can_rename) {
    store_->rename(file.written_as, file.name);
    return;
  }
  repeat_lost_upload([&] {
    copy_file(*store_->open(file.written_as),
              *store_->create(file.name, {.bytes = file.bytes, .memory = memory_}),
              [](std::int64_t /*bytes*/) {});
  });
  require_kept(*store_, file.name, file.bytes);
  store_->remove(file.written_as);
}

std::string unpublished_name(Clock& clock) {
  return concat(kPrefix, make_save_id("", clock.unix_time(), clock.random()), kSuffix);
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
