#include "tools/diff.h"

#include <algorithm>
#include <map>

#include "base/fingerprint.h"
#include "geometry/cast.h"
#include "load/match/wrappers.h"
#include "tools/keys.h"
#include "tools/opened.h"
#include "tools/value_text.h"

namespace shardkeep {
namespace {

using Difference = Comparison::Difference;

/// One of the two checkpoints, with the keys that take part in the comparison.
class Side {
 public:
  /// `option` is the flag that gave the prefix. A failure begins with the path of this side.
  Side(const ToolContext& context, const Stores& host_dirs, const std::string& prefix,
       const char* option, const std::vector<std::string>& excluded) try
      : opened(context, host_dirs) {
    const std::string start = prefix.empty() || prefix.ends_with('.') ? prefix : prefix + ".";
    std::vector<std::string> all;
    bool has_prefix = start.empty();
    for (const Leaf& leaf : list_leaves(opened.manifest())) {
      all.push_back(leaf.name);
      if (!leaf.name.starts_with(start)) continue;
      has_prefix = true;
      std::string name = leaf.name.substr(start.size());
      if (std::ranges::any_of(excluded,
                              [&](const std::string& glob) { return matches(glob, name); }))
        continue;
      names.push_back(std::move(name));
      arrays.emplace(names.back(), leaf.array);
      names_by_array_.emplace(leaf.array, names.back());
    }
    if (!has_prefix) fail_for_key(option, prefix, all);
  } catch (const Error& error) {
    const std::string path = host_dirs.front()->path_of("");
    throw error.within(path + ": ", /*key=*/"", path);
  }

  /// Takes the other side's name for each key that differs from it only in its wrappers.
  void adopt_names_of(const Side& other) {
    const std::vector<int> partners =
        pair_names({names.begin(), names.end()}, {other.names.begin(), other.names.end()});
    const std::map<std::string, int> before = std::exchange(arrays, {});
    names_by_array_.clear();
    for (std::size_t i = 0; i < names.size(); ++i) {
      const int array = before.at(names[i]);
      if (partners[i] != kNone) names[i] = other.names[partners[i]];
      arrays.emplace(names[i], array);
      names_by_array_.emplace(array, names[i]);
    }
  }

  /// The dtype of a tensor, or null for a value.
  [[nodiscard]] const DType* dtype(int array) const {
    const Array& stored = opened.manifest().arrays[array];
    return stored.is_value ? nullptr : stored.dtype;
  }
  [[nodiscard]] bool has_unknown_dtype(int array) const {
    return !opened.manifest().arrays[array].unknown_dtype.empty();
  }
  void require_no_refusal(int array) const {
    if (!has_unknown_dtype(array)) opened.manifest().require_readable(array);
  }
  [[nodiscard]] const Layout& layout(int array) const { return opened.manifest().layout_of(array); }
  /// "float32 (2, 3)" or "a value".
  [[nodiscard]] std::string summary(int array) const {
    return dtype(array) == nullptr ? "a value"
                                   : concat(opened.manifest().arrays[array].dtype_name(), " ",
                                            shape_text(layout(array).shape));
  }

  /// Another name of `array` that the other side has too, or null.
  [[nodiscard]] const std::string* tied_name_in(const Side& other, int array) const {
    const auto [first, end] = names_by_array_.equal_range(array);
    const auto found = std::find_if(
        first, end, [&](const auto& one) { return other.arrays.contains(one.second); });
    return found == end ? nullptr : &found->second;
  }

  /// Whether this side has pickled, as one value, a container that `name` would lie in.
  [[nodiscard]] bool has_value_around(const std::string& name) const {
    for (std::size_t dot = name.find('.'); dot != std::string::npos;
         dot = name.find('.', dot + 1)) {
      const auto around = arrays.find(name.substr(0, dot));
      if (around != arrays.end() && dtype(around->second) == nullptr) return true;
    }
    return false;
  }
  [[nodiscard]] bool has_keys_within(const std::string& name) const {
    const auto next = arrays.lower_bound(name + ".");
    return next != arrays.end() && next->first.starts_with(name + ".");
  }

  OpenedCheckpoint opened;
  /// The keys in their saved order, and the array of each.
  std::vector<std::string> names;
  std::map<std::string, int> arrays;

 private:
  std::multimap<int, std::string> names_by_array_;
};

/// A key that both sides have, with its array on each.
struct KeyPair {
  std::string name;
  int a;
  int b;
};

/// Enough of an item to show it and to tell it from another.
struct ItemText {
  std::string shown;
  Fingerprint digest;

  static ItemText of(const std::string& item) {
    // Equal values may be pickled differently, so their text decides. Only references that repeat
    // can make the text reach this limit, and then the bytes decide.
    const std::size_t limit = (16 * item.size()) + limits::kShownValueBytes;
    const std::string text = value_text(item, limit);
    const std::string& decisive = text.size() >= limit ? item : text;
    return {.shown = value_text(item, limits::kListedValueBytes),
            .digest = Fingerprint::of(bytes_of(decisive))};
  }
};

/// Pairs up the keys, and then compares the pickled items and the tensors' elements.
class Differ {
 public:
  Differ(const ToolContext& context, const Stores& a, const Stores& b, DiffOptions options)
      : context_(&context),
        options_(std::move(options)),
        a_(context, a, options_.prefixes[0], "--prefix-a", options_.excluded),
        b_(context, b, options_.prefixes[1], "--prefix-b", options_.excluded) {}

  Comparison run() {
    b_.adopt_names_of(a_);
    for (const std::string& name : a_.names) {
      if (b_.arrays.contains(name))
        pair_up({.name = name, .a = a_.arrays.at(name), .b = b_.arrays.at(name)});
    }
    list_unshared(a_, b_, Difference::Kind::OnlyInA);
    list_unshared(b_, a_, Difference::Kind::OnlyInB);
    if (out_.shared == 0 && !out_.differences.empty()) {
      out_.notes.emplace_back(
          "no key is in both; if one has them in a subtree, name that with --prefix-a or "
          "--prefix-b");
    }
    set_opaque_aside();
    compare_items();
    compare_elements();
    a_.opened.finish_checks();
    b_.opened.finish_checks();
    return std::move(out_);
  }

 private:
  /// Reports what the manifests alone show of a pair, and queues it if its data can be compared.
  void pair_up(const KeyPair& pair) {
    ++out_.shared;
    a_.require_no_refusal(pair.a);
    b_.require_no_refusal(pair.b);
    const DType* a = a_.dtype(pair.a);
    const DType* b = b_.dtype(pair.b);
    if (a == nullptr && b == nullptr) {
      items_.push_back(pair);
    } else if (a == nullptr || b == nullptr || a_.has_unknown_dtype(pair.a) ||
               b_.has_unknown_dtype(pair.b)) {
      // A NumPy array is a value in all formats but the native one.
      report(pair, Difference::Kind::NotComparable);
    } else if (a_.layout(pair.a).shape != b_.layout(pair.b).shape) {
      report(pair, Difference::Kind::Shape);
    } else {
      const bool is_comparable = a == b || can_cast(*a, *b);
      if (a != b && (!options_.ignores_dtype || !is_comparable))
        report(pair, Difference::Kind::DType);
      if (is_comparable) tensors_.push_back(pair);
    }
  }

  Difference& report(const KeyPair& pair, Difference::Kind kind) {
    return out_.differences.emplace_back(pair.name, kind, a_.summary(pair.a), b_.summary(pair.b));
  }

  /// Reports the keys of `side` that `other` lacks.
  void list_unshared(const Side& side, const Side& other, Difference::Kind kind) {
    for (const std::string& name : side.names) {
      if (other.arrays.contains(name)) continue;
      const int array = side.arrays.at(name);
      // An export stores only one name of a tied weight.
      if (const std::string* tied_name = side.tied_name_in(other, array)) {
        out_.notes.push_back(concat(in_quotes(name), " is only in ",
                                    kind == Difference::Kind::OnlyInA ? "A" : "B",
                                    ", where it is tied to ", in_quotes(*tied_name)));
        continue;
      }
      // Formats differ in which containers they pickle whole.
      if (other.has_value_around(name)) continue;
      const bool is_split = side.dtype(array) == nullptr && other.has_keys_within(name);
      Difference& found =
          out_.differences.emplace_back(name, is_split ? Difference::Kind::NotComparable : kind);
      (kind == Difference::Kind::OnlyInA ? found.a : found.b) = side.summary(array);
      if (is_split) (kind == Difference::Kind::OnlyInA ? found.b : found.a) = "keys of its own";
    }
  }

  /// Takes tensor subclasses out of `tensors_`. They can be compared only as pickles, piece by
  /// piece, so both sides must be cut alike.
  void set_opaque_aside() {
    const auto opaque_in = [&](Side& side, int KeyPair::* array) {
      std::vector<int> arrays(tensors_.size());
      std::ranges::transform(tensors_, arrays.begin(), array);
      return side.opened.find_opaque(arrays);
    };
    const std::vector<bool> in_a = opaque_in(a_, &KeyPair::a);
    const std::vector<bool> in_b = opaque_in(b_, &KeyPair::b);
    const std::vector<KeyPair> all = std::exchange(tensors_, {});
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (!in_a[i] && !in_b[i]) {
        tensors_.push_back(all[i]);
      } else if (in_a[i] && in_b[i] && is_all_pickled(a_, all[i].a) &&
                 is_all_pickled(b_, all[i].b) &&
                 a_.layout(all[i].a).pieces == b_.layout(all[i].b).pieces) {
        items_.push_back(all[i]);
      } else {
        report(all[i], Difference::Kind::NotComparable);
      }
    }
  }

  static bool is_all_pickled(Side& side, int array) {
    for (PieceId id{array, 0}; id.piece < side.layout(array).pieces.size(); ++id.piece) {
      if (side.opened.checkpoint().placement(id).form != Placement::Form::Pickled) return false;
    }
    return true;
  }

  std::vector<ItemText> item_texts(Side& side, int KeyPair::* array) {
    std::vector<PieceId> pieces;
    for (const KeyPair& pair : items_) {
      for (PieceId id{pair.*array, 0}; id.piece < side.layout(id.array).pieces.size(); ++id.piece)
        pieces.push_back(id);
    }
    std::vector<ItemText> texts;
    side.opened.read_items(pieces, [&](std::size_t /*position*/, const std::string& item) {
      texts.push_back(ItemText::of(item));
    });
    return texts;
  }

  void compare_items() {
    const std::vector<ItemText> a = item_texts(a_, &KeyPair::a);
    const std::vector<ItemText> b = item_texts(b_, &KeyPair::b);
    std::size_t end = 0;
    for (const KeyPair& pair : items_) {
      std::size_t i = std::exchange(end, end + a_.layout(pair.a).pieces.size());
      while (i < end && a[i].digest == b[i].digest) ++i;
      if (i < end)
        out_.differences.push_back(
            {.name = pair.name, .kind = Difference::Kind::Value, .a = a[i].shown, .b = b[i].shown});
    }
  }

  /// Reads the same slabs from both sides, a batch at a time. Batches are planned for the wider of
  /// the two dtypes, so that B's fit their buffer too.
  void compare_elements() {
    std::vector<OpenedCheckpoint::Request> requests;
    std::int64_t widest = 1;
    for (const KeyPair& pair : tensors_) {
      requests.push_back({.array = pair.a});
      widest = std::max(
          widest, b_.dtype(pair.b)->size > a_.dtype(pair.a)->size ? b_.dtype(pair.b)->size : 1);
      context_->progress->total += a_.opened.bytes_of(pair.a);
    }
    std::vector<Discrepancy> found(tensors_.size());
    const Buffer first(a_.opened.batch_bytes());
    const Buffer second(a_.opened.batch_bytes());
    for (OpenedCheckpoint::Batch& batch : a_.opened.plan_batches(requests, widest)) {
      OpenedCheckpoint::Batch same;
      for (const Slab& slab : batch) {
        const int array = tensors_[slab.request].b;
        same.push_back({.request = slab.request,
                        .array = array,
                        .view = View::packed(slab.view.box, *b_.dtype(array), nullptr)});
      }
      a_.opened.read(batch, first);
      b_.opened.read(same, second);
      for (std::size_t i = 0; i < batch.size(); ++i) {
        found[batch[i].request].add(batch[i].view, same[i].view, options_.tolerance);
        context_->progress->done += batch[i].view.bytes();
      }
    }
    for (std::size_t i = 0; i < found.size(); ++i) {
      if (found[i].largest > out_.largest) {
        out_.largest = found[i].largest;
        out_.largest_in = tensors_[i].name;
      }
      if (found[i].elements == 0) continue;
      Difference& difference = report(tensors_[i], Difference::Kind::Elements);
      difference.discrepancy = found[i];
      difference.elements = Box::whole(a_.layout(tensors_[i].a).shape).elements();
    }
  }

  const ToolContext* context_;
  DiffOptions options_;
  Side a_;
  Side b_;
  /// The pairs whose data has yet to be compared: by elements, and as pickles.
  std::vector<KeyPair> tensors_;
  std::vector<KeyPair> items_;
  Comparison out_;
};

}  // namespace

Comparison diff(const ToolContext& context, const Stores& a, const Stores& b,
                const DiffOptions& options) {
  return Differ(context, a, b, options).run();
}

}  // namespace shardkeep
