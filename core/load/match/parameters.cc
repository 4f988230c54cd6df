// Parameters are paired in three passes, from the surest evidence to the weakest. Each pass sees
// only what the earlier ones have left unpaired, on both sides.
//
//   1. By weight. A parameter gets the moments that were saved under the name of the tensor that
//      fills it. So moments follow their weights through renames and wrappers.
//   2. By the names that the optimizer itself was given, as by named_parameters().
//   3. By position, for what has no name on one side. position_checks.h first looks for anything
//      that contradicts the positions.
#include "load/match/parameters.h"

#include <algorithm>
#include <charconv>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "base/error.h"
#include "formats/json_bounds.h"
#include "load/match/pattern.h"
#include "load/match/position_checks.h"
#include "load/match/wrappers.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

constexpr std::string_view kFormerNameNote = "formerly ";
constexpr std::string_view kListedKeysNote = "moments of ";

/// A parameter of the saved optimizer: listed in a group, with an entry in "state", or both.
struct SavedParameter {
  /// Its key as it was saved.
  std::string key;
  /// Its key after the load's renames.
  std::string renamed = {};
  bool is_position = false;
  std::string own_name = {};
  ParameterPair where = {};
  bool is_taken = false;
};

/// Where the dotted name of a weight starts.
enum class NameScope : std::uint8_t { Module, State };

/// One pairing. Its arguments must outlive it, and run() may be called once.
class ParameterMatcher {
 public:
  ParameterMatcher(const SavedOptimizer& optimizer, const std::vector<LiveParameter>& live)
      : optimizer_(&optimizer), live_(&live), partners_(live.size(), kNone) {
    const std::string& note = optimizer.manifest->nodes[optimizer.node].note;
    if (note.starts_with(kOptimizerNote)) module_ = note.substr(kOptimizerNote.size());
  }

  std::vector<ParameterPair> run() {
    collect_saved();
    pair_by_weight();
    pair_by_own_name();
    pair_by_position();
    std::vector<ParameterPair> pairs;
    pairs.reserve(partners_.size());
    for (const int partner : partners_) {
      pairs.push_back(partner == kNone ? ParameterPair{} : saved_[partner].where);
    }
    return pairs;
  }

 private:
  /// Fills saved_: first the listed parameters in their order, and then the other keys of "state".
  void collect_saved() {
    std::unordered_map<std::string, std::size_t> by_key;
    std::unordered_map<std::string, int> positions;
    for (int i = 0; i < std::ssize(optimizer_->listed); ++i) {
      const ListedParameter& one = optimizer_->listed[i];
      if (!by_key.emplace(one.key, saved_.size()).second) continue;
      positions.emplace(one.key, i);
      saved_.push_back({.key = one.key,
                        .renamed = one.key,
                        .is_position = one.is_position,
                        .own_name = one.own_name,
                        .where = {.listed = i}});
    }
    const int state = optimizer_->tree->child(optimizer_->node, Key::of("state"));
    if (state == kNone) return;
    for (const int entry : optimizer_->tree->children(state)) {
      const Key& key = optimizer_->as_saved(entry).key;
      const auto [found, is_new] = by_key.emplace(key.text, saved_.size());
      const bool is_position = key.kind == Key::Kind::Integer;
      if (is_new) saved_.push_back({.key = key.text, .is_position = is_position});
      saved_[found->second].renamed = optimizer_->manifest->nodes[entry].key.text;
      saved_[found->second].where.entry = entry;
      if (const auto keys = listed_keys_in_note(optimizer_->as_saved(entry).note))
        saved_[found->second].where.listed = listed_with(key.text, *keys, positions);
    }
  }

  /// For an entry that a layout map has made: a listed parameter whose group is the entry's too.
  [[nodiscard]] int listed_with(const std::string& entry, const Names& keys,
                                const std::unordered_map<std::string, int>& positions) const {
    int chosen = kNone;
    for (const std::string& key : keys) {
      const auto found = positions.find(key);
      if (found == positions.end()) return kNone;
      if (chosen == kNone) chosen = found->second;
      if (optimizer_->listed[found->second].group == optimizer_->listed[chosen].group) continue;
      fail(ErrorCode::Mismatch, "the layout map makes ", in_quotes(entry), " of ",
           in_quotes(keys.front()), " and ", in_quotes(key),
           ", which were saved in different groups; leave the optimizer out, and start it afresh");
    }
    return chosen;
  }

  /// Pass 1. If the save recorded the optimizer's module, keys can be made full names. Otherwise
  /// they may be names within some module, as torch's get_state_dict makes them, or full already.
  void pair_by_weight() {
    const std::unordered_set<std::string> loaded = list_loaded_names();
    const auto name_of = [&](const SavedParameter& one, const std::string& key) {
      return one.is_position ? "" : join_names(module_.value_or(""), key);
    };
    for (const NameScope scope : {NameScope::Module, NameScope::State}) {
      if (module_ && scope == NameScope::Module) continue;
      pair_by([&](const auto& one) { return saved_names_of(one, scope); },
              [&](const auto& one) { return name_of(one, one.key); });
      // A weight that brings no moments along may have some under its present name.
      pair_by([&](const auto& one) { return present_names_of(one, scope, loaded); },
              [&](const auto& one) { return name_of(one, one.renamed); });
    }
  }

  /// The names under which the tensors that fill a parameter were first saved.
  [[nodiscard]] Names saved_names_of(const LiveParameter& one, NameScope scope) const {
    const bool is_full = scope == NameScope::State;
    Names names;
    for (const ParameterPlace& place : one.places) {
      if (place.saved == kNone) continue;
      const Node& weight = optimizer_->as_saved(place.saved);
      if (const auto former = FormerName::in_note(weight.note)) {
        names.push_back(is_full ? former->dotted : former->key);
      } else if (is_full) {
        names.push_back(dotted_name(*optimizer_->original, optimizer_->origin_of(place.saved)));
      } else {
        names.push_back(weight.key.text);
      }
    }
    return names;
  }

  /// A parameter's names in the state. One that is in `loaded` does not count: the moments of that
  /// name go where its weight goes, which a rename may have sent elsewhere.
  static Names present_names_of(const LiveParameter& one, NameScope scope,
                                const std::unordered_set<std::string>& loaded) {
    Names names;
    for (const ParameterPlace& place : one.places) {
      const std::string full = join_names(place.module, place.name);
      if (loaded.contains(without_wrappers(full))) continue;
      names.push_back(scope == NameScope::State ? full : place.name);
    }
    return names;
  }

  /// The first saved names, without wrappers, of the leaves that a selection has kept or that a
  /// conversion has renamed.
  [[nodiscard]] std::unordered_set<std::string> list_loaded_names() const {
    std::unordered_set<std::string> names;
    for (const Node& node : optimizer_->manifest->nodes) {
      if (node.is_left_out || is_container(node.kind)) continue;
      if (const auto former = FormerName::in_note(node.note)) {
        names.insert(without_wrappers(former->dotted));
      } else if (node.origin != kNone) {
        names.insert(without_wrappers(dotted_name(*optimizer_->original, node.origin)));
      }
    }
    return names;
  }

  /// Pass 2. The optimizer may have had names on one side only. They are then compared with the
  /// saved keys, or with the names of the live weights.
  void pair_by_own_name() {
    // Where both sides have a module's names, the first pass has decided.
    const auto is_decided = [&](const LiveParameter& one) {
      return module_ && !one.places.empty();
    };
    const auto own_name = [&](const LiveParameter& one) {
      return is_decided(one) ? Names{} : Names{one.own_name};
    };
    const auto weight_names = [&](const LiveParameter& one) {
      Names names;
      if (is_decided(one)) return names;
      for (const ParameterPlace& place : one.places) {
        names.push_back(place.saved == kNone ? place.name
                                             : optimizer_->as_saved(place.saved).key.text);
      }
      return names;
    };
    pair_by(own_name, &SavedParameter::own_name);
    pair_by(own_name, [](const SavedParameter& one) { return one.is_position ? "" : one.renamed; });
    pair_by(weight_names, &SavedParameter::own_name);
  }

  /// Pass 3. A parameter that has names on both sides, and is still unpaired, is new and stays so.
  void pair_by_position() {
    std::vector<int> unnamed;
    for (int i = 0; i < std::ssize(partners_); ++i) {
      const auto may_be_partner = [&](const SavedParameter& one) {
        return !one.is_taken && !are_both_named((*live_)[i], one);
      };
      if (partners_[i] == kNone && std::ranges::any_of(saved_, may_be_partner)) {
        unnamed.push_back(i);
      }
    }
    if (unnamed.empty()) return;
    const PositionChecks checks(*optimizer_, *live_);
    checks.require_same_groups(unnamed.front());
    // With groups of the same sizes, saved_[i] was at the position that live parameter i has now.
    checks.require_none_moved(unnamed.front(), partners_);
    std::erase_if(unnamed, [&](int i) { return are_both_named((*live_)[i], saved_.at(i)); });
    // Names may have been listed in any order, so they count as positions only if one is left.
    const auto was_named = [&](int i) { return !saved_[i].is_position; };
    if (const auto named = std::ranges::find_if(unnamed, was_named);
        named != unnamed.end() && unnamed.size() > 1) {
      fail(ErrorCode::Mismatch, "its moments were saved under names, such as ",
           in_quotes(saved_[*named].key), ", but ", checks.label(*named),
           " has no name here; put its module in the state too");
    }
    checks.require_same_stage(unnamed);
    checks.require_same_order(unnamed);
    for (const int i : unnamed) partners_[i] = i;
  }

  /// Whether the two have names that an earlier pass could compare.
  static bool are_both_named(const LiveParameter& live, const SavedParameter& saved) {
    return saved.is_position ? !saved.own_name.empty() && !live.own_name.empty() : live.has_name();
  }

  /// Pairs what is still unpaired by one kind of name, looking through wrappers. An empty name is
  /// none. Throws unless each name that both sides have stands for one parameter on each.
  void pair_by(const std::function<Names(const LiveParameter&)>& names_of_live,
               const std::function<std::string(const SavedParameter&)>& name_of_saved) {
    std::map<std::string, std::set<int>> wanted;
    std::map<std::string, std::vector<int>> offered;
    for (int i = 0; i < std::ssize(partners_); ++i) {
      if (partners_[i] != kNone) continue;
      for (std::string& name : names_of_live((*live_)[i])) {
        if (!name.empty()) wanted[std::move(name)].insert(i);
      }
    }
    for (int i = 0; i < std::ssize(saved_); ++i) {
      std::string name = saved_[i].is_taken ? "" : name_of_saved(saved_[i]);
      if (!name.empty()) offered[std::move(name)].push_back(i);
    }
    const auto keys_of = [](const auto& map) {
      std::vector<std::string_view> keys;
      keys.reserve(map.size());
      for (const auto& entry : map) keys.emplace_back(entry.first);
      return keys;
    };
    const std::vector<std::string_view> offered_names = keys_of(offered);
    const std::vector<int> found = pair_names(keys_of(wanted), offered_names);
    auto position = found.begin();
    for (const auto& [name, parameters] : wanted) {
      const int partner = *position++;
      if (partner == kNone) continue;
      const std::vector<int>& candidates = offered.at(std::string(offered_names[partner]));
      if (parameters.size() > 1 || candidates.size() > 1) {
        fail(ErrorCode::Mismatch, "several parameters are called ", in_quotes(name),
             ", so it is not known whose moments those are; put the model in the state as it was ",
             "when it was saved");
      }
      int& chosen = partners_[*parameters.begin()];
      if (chosen != kNone) {
        fail(ErrorCode::Mismatch, in_quotes(name), " and ", in_quotes(saved_[chosen].key),
             " were saved with moments of their own, but are one parameter here; untie them, or ",
             "leave the optimizer out");
      }
      chosen = candidates.front();
      saved_[chosen].is_taken = true;
    }
  }

  const SavedOptimizer* optimizer_;
  const std::vector<LiveParameter>* live_;
  /// The dotted name of the module that the saved names are within, if the save recorded it.
  std::optional<std::string> module_;
  std::vector<SavedParameter> saved_;
  /// For each live parameter, a position in saved_, or kNone.
  std::vector<int> partners_;
};

}  // namespace

std::string FormerName::to_note() const {
  return concat(kFormerNameNote, dotted.size() - key.size(), " ", dotted);
}

std::optional<FormerName> FormerName::in_note(std::string_view note) {
  if (!note.starts_with(kFormerNameNote)) return std::nullopt;
  note.remove_prefix(kFormerNameNote.size());
  std::size_t key_start = 0;
  std::from_chars(note.data(), note.data() + note.size(), key_start);
  const std::string dotted(note.substr(note.find(' ') + 1));
  return FormerName{.dotted = dotted, .key = dotted.substr(std::min(key_start, dotted.size()))};
}

std::string note_of_listed_keys(const Names& keys) {
  return concat(kListedKeysNote, nlohmann::json(keys).dump(
                                     -1, ' ', false, nlohmann::json::error_handler_t::replace));
}

std::optional<Names> listed_keys_in_note(std::string_view note) {
  if (!note.starts_with(kListedKeysNote)) return std::nullopt;
  try {
    return nlohmann::json::parse(bounded_json(note.substr(kListedKeysNote.size()))).get<Names>();
  } catch (const nlohmann::json::exception&) {
    fail_damaged("the manifest has a malformed note on an optimizer's state");
  }
}

std::vector<ParameterPair> pair_parameters(const SavedOptimizer& saved,
                                           const std::vector<LiveParameter>& live) {
  return ParameterMatcher(saved, live).run();
}

}  // namespace shardkeep
