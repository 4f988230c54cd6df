// A selection gives each entry of the saved tree its new dotted name, and builds the tree anew from
// those names.
#include "load/match/selection.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/advice.h"
#include "base/error.h"
#include "load/match/pattern.h"
#include "manifest/file_names.h"
#include "manifest/tree_builder.h"

namespace shardkeep {
namespace {

/// The nodes that entry_names() names.
std::vector<int> find_entries(const std::vector<Node>& nodes, const TreeIndex& tree) {
  std::vector<int> entries;
  std::vector<bool> is_entered(nodes.size());
  for (int node = 0; node < std::ssize(nodes); ++node) {
    if (node != 0 && !is_entered[nodes[node].parent]) continue;
    is_entered[node] = is_container(nodes[node].kind) && !tree.children(node).empty();
    if (!is_entered[node]) entries.push_back(node);
  }
  return entries;
}

/// Names and globs, each with what it is to become. A function may give a rule for each of many
/// thousand entries, so those that apply as they are written are looked up, and not tried in turn.
class NameRules {
 public:
  /// `names` are those of all entries. They decide how each rule is read: see Pattern::fitting().
  NameRules(const std::vector<std::pair<std::string, std::string>>& rules,
            const std::vector<std::string>& names)
      : literals_(rules.begin(), rules.end()) {
    std::set<std::string_view> used;
    for (const std::string& name : names) {
      for_each_literal(name, [&](const auto& rule) { used.insert(rule.first); });
    }
    for (const auto& [text, meaning] : rules) {
      if (used.contains(text)) continue;
      if (auto pattern = Pattern::fitting(text, names)) {
        patterns_.emplace_back(std::move(*pattern), meaning);
      } else {
        unused_.push_back(text);
      }
    }
  }

  /// `name`, with the most specific rule that applies put into effect. Nothing if none applies.
  [[nodiscard]] std::optional<std::string> apply(const std::string& name) const {
    std::optional<std::string> result;
    std::size_t best = 0;
    for_each_literal(name, [&](const auto& rule) {
      best = rule.first.size();
      result =
          join_names(rule.second, name.substr(best == 0 ? 0 : std::min(best + 1, name.size())));
    });
    for (const auto& [pattern, meaning] : patterns_) {
      if (result && pattern.specificity() <= best) continue;
      if (auto rewritten = pattern.rewrite(name, meaning)) {
        best = pattern.specificity();
        result = std::move(rewritten);
      }
    }
    return result;
  }

  /// Throws if a rule fits no entry, which is most likely a typing mistake.
  void require_all_used(const char* verb, const std::vector<Node>& nodes) const {
    if (unused_.empty()) return;
    fail({.code = ErrorCode::Mismatch, .key = unused_.front()}, "cannot ", verb, " ",
         in_quotes(unused_.front()), ", which the checkpoint lacks; its top-level keys are ",
         top_level_keys(nodes));
  }

 private:
  /// Visits the rules that are `name` or lead to it, from the shortest up.
  void for_each_literal(std::string_view name, auto visit) const {
    for (std::size_t length = 0; length <= name.size() && !literals_.empty(); ++length) {
      if (length != 0 && length != name.size() && name[length] != '.') continue;
      const auto rule = literals_.find(name.substr(0, length));
      if (rule != literals_.end()) visit(*rule);
    }
  }

  std::map<std::string, std::string, std::less<>> literals_;
  std::vector<std::pair<Pattern, std::string>> patterns_;
  std::vector<std::string> unused_;
};

/// Rules that rename nothing, for a caller who asks only whether one applies.
NameRules filter_of(const std::vector<std::string>& texts, const std::vector<std::string>& names) {
  std::vector<std::pair<std::string, std::string>> rules;
  rules.reserve(texts.size());
  for (const std::string& text : texts) rules.emplace_back(text, "");
  return {rules, names};
}

/// The nodes that lead to an entry under its new name. The keys at either end that still fit that
/// name are kept, and what lies between them becomes one key.
std::vector<Node> path_for(const std::vector<Node>& nodes, int entry, const std::string& name) {
  std::vector<Node> path;
  for (const int step : path_to(nodes, entry)) path.push_back(nodes[step]);
  // The first `head` keys stay, and so do those from `tail` on. `rest` is what they do not cover.
  std::string rest = "." + name;
  std::size_t tail = path.size();
  while (tail > 0 && rest.ends_with("." + path[tail - 1].key.text)) {
    rest.resize(rest.size() - path[--tail].key.text.size() - 1);
  }
  std::size_t head = 0;
  while (head < std::min(tail, path.size() - 1) &&
         rest.starts_with("." + path[head].key.text + ".")) {
    rest.erase(0, path[head++].key.text.size() + 1);
  }
  std::vector<Node> renamed(path.begin(), path.begin() + static_cast<std::ptrdiff_t>(head));
  if (!rest.empty()) {
    Node& middle = renamed.emplace_back(tail > head ? path[tail - 1] : nodes[0]);
    const std::string text = rest.substr(1);
    const bool stays_number =
        middle.key.kind == Key::Kind::Integer && text.size() < 10 && is_number(text);
    middle.key = stays_number ? Key::of(std::stoll(text)) : Key::of(text);
  }
  renamed.insert(renamed.end(), path.begin() + static_cast<std::ptrdiff_t>(tail), path.end());
  return renamed;
}

/// Builds a copy of a tree, entry by entry, each under a name of the caller's choice.
class Rebuilder {
 public:
  Rebuilder(const std::vector<Node>& nodes, const TreeIndex& tree) : nodes_(&nodes), tree_(&tree) {
    out_.add(nodes.front());
  }

  /// Adds an entry and all below it. Returns false, without the entry, if the name is taken.
  bool add(int entry, const std::string& name, bool is_left_out) {
    std::vector<Node> path = path_for(*nodes_, entry, name);
    for (Node& node : path) node.is_left_out = is_left_out;
    const int added = out_.add_path(std::move(path));
    if (added != kNone) add_below(entry, added);
    return added != kNone;
  }

  std::vector<Node> finish() { return out_.finish(); }

 private:
  void add_below(int original, int copy) {
    for (const int child : tree_->children(original)) {
      Node node = (*nodes_)[child];
      node.parent = copy;
      if (const int added = out_.add(std::move(node)); added != kNone) add_below(child, added);
    }
  }

  const std::vector<Node>* nodes_;
  const TreeIndex* tree_;
  TreeBuilder out_;
};

}  // namespace

std::vector<std::string> entry_names(const std::vector<Node>& nodes) {
  std::vector<std::string> names;
  for (const int entry : find_entries(nodes, TreeIndex(nodes))) {
    names.push_back(dotted_name(nodes, entry));
  }
  return names;
}

std::vector<Node> apply_selection(std::vector<Node> nodes, const Selection& selection) {
  const TreeIndex tree(nodes);
  const std::vector<int> entries = find_entries(nodes, tree);
  if (entries.front() == 0) {
    fail(ErrorCode::Mismatch, "the checkpoint has no keys to select or rename");
  }
  for (int node = 0; node < std::ssize(nodes); ++node) nodes[node].origin = node;
  const std::vector<std::string> names = entry_names(nodes);
  // The empty name is the root's, and so fits all.
  const NameRules chosen = filter_of(selection.names.value_or(std::vector{std::string()}), names);
  const NameRules excluded = filter_of(selection.excluded, names);
  const NameRules renames(selection.renames, names);

  Rebuilder rebuilt(nodes, tree);
  std::vector<std::pair<int, std::string>> left_out;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const std::string& saved = names[i];
    const std::string name = renames.apply(saved).value_or(saved);
    if (!chosen.apply(saved) || excluded.apply(saved)) {
      left_out.emplace_back(entries[i], name);
    } else if (!rebuilt.add(entries[i], name, /*is_left_out=*/false)) {
      fail({.code = ErrorCode::Usage, .key = saved}, in_quotes(saved), " would become ",
           in_quotes(name), ", which another entry takes", advice(Advice::RenameOrExclude));
    }
  }
  // What is left out comes last, so that it never takes the name of an entry that is chosen.
  for (const auto& [entry, name] : left_out) rebuilt.add(entry, name, /*is_left_out=*/true);
  chosen.require_all_used("select", nodes);
  renames.require_all_used("rename", nodes);
  return rebuilt.finish();
}

std::string top_level_keys(const std::vector<Node>& nodes) {
  std::vector<std::string> keys;
  for (const Node& node : nodes) {
    if (node.parent == 0 && !node.is_left_out) keys.push_back(in_quotes(node.key.text));
  }
  return short_list(keys);
}

}  // namespace shardkeep
