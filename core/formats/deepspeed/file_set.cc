// Checks that a set of files is complete, and of one save.
#include "formats/deepspeed/file_set.h"

#include <algorithm>

#include "formats/rank_files.h"

namespace shardkeep {
namespace {

/// What comes before the name that a file has within its step's directory: the step's tag, if the
/// store is the run's root.
std::string prefix_of(const std::string& name) {
  const bool is_universal = name.starts_with(concat(kUniversalDirectory, "/"));
  return is_universal ? "" : name.substr(0, name.find('/') + 1);
}

std::string steps_text(const std::optional<double>& count) {
  std::ostringstream text;
  text.precision(std::numeric_limits<double>::digits10);
  text << "step " << count.value_or(0);
  return text.str();
}

}  // namespace

FileSet::FileSet(ManifestBuilder& builder, const std::vector<Header>& headers)
    : prefix_(prefix_of(headers.front().file)) {
  const Header& first = headers.front();
  path_prefix_ = first.path.substr(0, first.path.rfind(first.file));
  for (const Header& header : headers) {
    if (header.file.starts_with(prefix_))
      files_.try_emplace(header.file.substr(prefix_.size()), builder, header);
  }
}

const TorchFile* FileSet::find(const std::string& name) const {
  const auto found = files_.find(name);
  return found == files_.end() ? nullptr : &found->second;
}

const TorchFile& FileSet::get(const std::string& name, std::string_view way_out) const {
  if (const TorchFile* file = find(name)) return *file;
  fail_for_missing_rank_file("DeepSpeed", prefix_ + name, concat(path_prefix_, prefix_, name),
                             way_out);
}

const TorchFile* FileSet::find_any(const RankedName& kind) const {
  const auto found = std::ranges::find_if(
      files_, [&](const auto& file) { return kind.rank_in(file.first).has_value(); });
  return found == files_.end() ? nullptr : &found->second;
}

RankFiles FileSet::of_all_ranks(const RankedName& kind, std::int64_t ranks) const {
  require_sound(ranks > 0, "it counts no ranks");
  RankFiles files;
  while (std::ssize(files) < ranks) files.push_back(&get(kind.of(std::ssize(files))));
  for (const auto& [name, file] : files_) {
    if (kind.rank_in(name).value_or(0) < ranks) continue;
    file.fail_with(ErrorCode::Damaged,
                   concat("is one too many, as ", files.front()->name(), " is of a save by ", ranks,
                          " ranks; if an earlier save has left it, move it away"));
  }
  return files;
}

std::vector<std::string> FileSet::list(const std::string& directory) const {
  const std::string start = directory + "/";
  std::vector<std::string> names;
  for (auto file = files_.lower_bound(start);
       file != files_.end() && file->first.starts_with(start); ++file) {
    names.push_back(file->first.substr(start.size()));
  }
  return names;
}

void require_one_step(const RankFiles& files, const std::vector<std::optional<double>>& counts) {
  const auto odd = find_odd_one(counts);
  if (!odd) return;
  const auto [blamed, witness] = *odd;
  files[blamed]->fail_with(
      ErrorCode::Damaged,
      concat("is of ", steps_text(counts[blamed]), ", but ", files[witness]->name(), " is of ",
             steps_text(counts[witness]),
             ", so the directory has files of two saves; restore it, or load another step"));
}

}  // namespace shardkeep
