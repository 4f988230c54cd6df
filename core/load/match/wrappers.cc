// Strips the words of wrappers from names, and pairs the names that differ only in those.
#include "load/match/wrappers.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "manifest/tree.h"

namespace shardkeep {
namespace {

constexpr std::string_view kDdpWord = "module";
constexpr std::array<std::string_view, 4> kWrapperWords{
    kDdpWord, "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"};

/// A dotted name without the words of wrappers.
struct BareName {
  std::string text;
  /// How often the name had DDP's word.
  int depth = 0;
};

BareName unwrap(std::string_view name, bool keeps_ddp_word = false) {
  BareName bare;
  // The last word is the tensor's own.
  for (auto dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
    const std::string_view word = name.substr(0, dot);
    const bool stays =
        word == kDdpWord ? keeps_ddp_word : std::ranges::count(kWrapperWords, word) == 0;
    if (stays) bare.text += name.substr(0, dot + 1);
    if (word == kDdpWord) ++bare.depth;
    name.remove_prefix(dot + 1);
  }
  bare.text += name;
  return bare;
}

/// The names on both sides that are the same without wrappers, each as its depth and its position.
struct Namesakes {
  std::vector<std::pair<int, int>> wanted;
  std::vector<std::pair<int, int>> saved;

  /// Sorts both sides by depth, and returns whether that pairs them: each wanted name has one
  /// partner, and all lie the same number of wrappers from theirs.
  bool pair_up_by_depth() {
    std::ranges::sort(wanted);
    std::ranges::sort(saved);
    if (wanted.size() != saved.size()) return false;
    for (std::size_t i = 1; i < wanted.size(); ++i) {
      const int step = wanted[i].first - wanted[i - 1].first;
      if (step == 0 || step != saved[i].first - saved[i - 1].first) return false;
    }
    return true;
  }
};

}  // namespace

std::string without_wrappers(std::string_view name) { return unwrap(name).text; }

std::vector<std::string> unwrap_model(const std::vector<std::string>& names) {
  const std::string ddp = std::string(kDdpWord) + ".";
  std::vector<std::string> bare;
  bare.reserve(names.size());
  for (const std::string& name : names) bare.push_back(unwrap(name, /*keeps_ddp_word=*/true).text);
  if (std::ranges::all_of(bare, [&](const std::string& name) { return name.starts_with(ddp); })) {
    for (std::string& name : bare) name.erase(0, ddp.size());
  }
  return bare;
}

std::vector<int> pair_names(const std::vector<std::string_view>& wanted,
                            const std::vector<std::string_view>& saved) {
  std::unordered_map<std::string_view, int> positions;
  for (int i = 0; i < std::ssize(saved); ++i) positions.emplace(saved[i], i);
  std::vector<int> partners;
  for (const std::string_view name : wanted) {
    const auto found = positions.find(name);
    partners.push_back(found == positions.end() ? kNone : found->second);
  }
  if (std::ranges::count(partners, kNone) == 0) return partners;

  // Some name has no equal, so wrappers may have changed. All are paired again, without them.
  std::unordered_map<std::string, Namesakes> by_bare_name;
  for (int i = 0; i < std::ssize(wanted); ++i) {
    BareName bare = unwrap(wanted[i]);
    by_bare_name[std::move(bare.text)].wanted.emplace_back(bare.depth, i);
  }
  for (int i = 0; i < std::ssize(saved); ++i) {
    const BareName bare = unwrap(saved[i]);
    const auto found = by_bare_name.find(bare.text);
    if (found != by_bare_name.end()) found->second.saved.emplace_back(bare.depth, i);
  }
  bool has_ddp_changed = false;
  std::vector<int> doubtful;
  for (auto& [name, namesakes] : by_bare_name) {
    const bool is_paired = namesakes.pair_up_by_depth();
    for (std::size_t i = 0; i < namesakes.wanted.size(); ++i) {
      const auto [depth, position] = namesakes.wanted[i];
      if (!is_paired) {
        doubtful.push_back(position);
        continue;
      }
      partners[position] = namesakes.saved[i].second;
      has_ddp_changed |= depth != namesakes.saved[i].first;
    }
  }
  if (!has_ddp_changed) return partners;
  // DDP has come or gone, so even equal names may belong to different layers.
  for (const int position : doubtful) partners[position] = kNone;
  return partners;
}

}  // namespace shardkeep
