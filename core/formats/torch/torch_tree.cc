// Walks a pickle's objects, and decides which containers become nodes and which stay one value.
#include "formats/torch/torch_tree.h"

#include <algorithm>
#include <unordered_map>

#include "base/budget.h"
#include "base/bytes.h"
#include "formats/torch/dtensor.h"
#include "formats/torch/pickle_excerpt.h"
#include "manifest/tree_budget.h"

namespace shardkeep {
namespace {

using Kind = PickleObject::Kind;

bool is_plain_mapping(const PickleObject& object) {
  return object.kind == Kind::Dict || object.is_call_of("collections", "OrderedDict");
}

/// Whether the object is a mapping, list or tuple, whose items could become nodes.
bool may_be_entered(const PickleObject& object) {
  return is_plain_mapping(object) || !object.pairs.empty() || object.kind == Kind::List ||
         object.kind == Kind::Tuple;
}

/// A mapping's Node::type.
std::string class_name(const PickleObject& mapping) {
  if (mapping.kind == Kind::Dict) return "";
  std::string name = concat(mapping.callable->source, ".", mapping.callable->text);
  if (mapping.is_call_of("collections", "defaultdict") && !mapping.arguments->items.empty()) {
    name += concat("[", mapping.argument(0).text, "]");
  }
  return name;
}

/// Python's str() of the usual keys.
std::string key_text(const PickleObject& key, bool is_nested) {
  if (key.kind == Kind::None) return "None";
  if (key.kind == Kind::Bool) return key.number == 0 ? "False" : "True";
  if (key.kind == Kind::Integer) return std::to_string(key.number);
  if (key.kind == Kind::Text) return in_quotes(key.string());
  if (key.kind != Kind::Tuple || is_nested) return "?";
  std::string text;
  for (const PickleObject* item : key.items) {
    text += (text.empty() ? "" : ", ") + key_text(*item, /*is_nested=*/true);
    require_within(std::ssize(text), limits::kNameBytes, "bytes in the names of all entries");
  }
  return concat("(", text, key.items.size() == 1 ? ",)" : ")");
}

/// Adds the objects of one pickle to a manifest.
class TreeReader {
 public:
  TreeReader(ManifestBuilder& builder, const PickleOrigin& origin)
      : builder_(&builder), origin_(&origin) {}

  /// Adds an object, and all that it holds, as the child `key` of `parent`.
  void add(const PickleObject& object, int parent, const Key& key, int depth) {
    const bool is_entered = enters(object, depth);
    const bool is_sequence =
        is_entered && (object.kind == Kind::List || object.kind == Kind::Tuple);
    const bool is_mapping = is_entered && !is_sequence;
    Node node;
    if (is_mapping) {
      node.type = class_name(object);
    } else if (is_sequence) {
      node.kind = object.kind == Kind::List ? NodeKind::List : NodeKind::Tuple;
    } else {
      node = builder_->leaf(array_for(object, key));
    }
    node.parent = parent;
    node.key = key;
    const int number = place(node);
    if (!is_entered) return;
    is_open_[&object] = true;
    for (const auto& [name, value] : pairs_of(object))
      add(*value, number, key_of(*name), depth + 1);
    for (std::int64_t i = 0; is_sequence && i < std::ssize(object.items); ++i) {
      add(*object.items[i], number, Key::of(i), depth + 1);
    }
    is_open_[&object] = false;
  }

 private:
  /// A mapping's items. Python 2 gave an OrderedDict those as an argument, in a list of pairs.
  std::vector<PickleObject::Pair> pairs_of(const PickleObject& object) {
    std::vector<PickleObject::Pair> pairs = object.pairs;
    if (object.is_call_of("collections", "OrderedDict") && !object.arguments->items.empty()) {
      copies_.spend(std::ssize(object.argument(0).items));
      for (const PickleObject* pair : object.argument(0).items) {
        if (pair->items.size() == 2) pairs.emplace_back(pair->items[0], pair->items[1]);
      }
    }
    return pairs;
  }

  /// Whether the object's items become nodes. One that is not entered becomes a leaf. All that
  /// holds tensors is entered, and so are small plain dicts and small lists of dicts.
  bool enters(const PickleObject& object, int depth) {
    const auto seen = is_open_.find(&object);
    const bool leads_back = seen != is_open_.end() && seen->second;
    if (!may_be_entered(object) || leads_back || depth + 1 >= limits::kNesting) return false;
    if (const std::int64_t entries = entries_to_tensors(object, depth); entries > 0) {
      require_few_entries(entries);
      return true;
    }
    if (object.kind == Kind::List) {  // such as an optimizer's groups
      const auto is_dict = [](const PickleObject* item) { return item->kind == Kind::Dict; };
      return seen == is_open_.end() && object.items.size() <= limits::kPlainKeys &&
             std::ranges::any_of(object.items, is_dict);
    }
    if (!is_plain_mapping(object)) return false;
    // A dict without tensors is entered only so that a load can choose among its keys.
    const auto is_simple = [](const PickleObject* key) {
      return key->kind == Kind::Text || key->kind == Kind::Integer;
    };
    return depth == 0 || object.pairs.empty() ||
           (seen == is_open_.end() && object.pairs.size() <= limits::kPlainKeys &&
            std::ranges::all_of(object.pairs, is_simple, &PickleObject::Pair::first));
  }

  /// Adds a node to the tree, and returns its number. The root of a later file joins the first's.
  int place(const Node& node) {
    const std::vector<Node>& nodes = builder_->tree().nodes();
    if (node.parent == kNone && !nodes.empty()) {
      if (node.kind == NodeKind::Mapping && nodes.front().kind == NodeKind::Mapping) return 0;
      fail(ErrorCode::Unsupported, "it is one of several files, but not all of them hold a dict");
    }
    return builder_->add_node(node.parent, node.key, node);
  }

  /// How many nodes it takes to reach all tensors in the object, or 0 if it holds none. A shared
  /// object counts each time, so even a small pickle can need any number.
  std::int64_t entries_to_tensors(const PickleObject& object, int depth) {
    if (object.items.empty() && object.pairs.empty() && !is_plain_mapping(object)) {
      return TorchTensor::of(object) ? 1 : 0;
    }
    // While an object is being looked through, a way back to it finds nothing.
    if (const auto [known, is_new] = entries_.try_emplace(&object, 0); !is_new) {
      return known->second;
    }
    if (depth >= limits::kNesting) return 0;
    std::int64_t inner = 0;
    for (const PickleObject* item : object.items) inner += entries_to_tensors(*item, depth + 1);
    for (const auto& [key, value] : pairs_of(object))
      inner += entries_to_tensors(*value, depth + 1);
    if (inner == 0) return 0;
    return entries_[&object] = 1 + (may_be_entered(object) ? std::min(inner, limits::kEntries) : 0);
  }

  [[nodiscard]] Key key_of(const PickleObject& key) const {
    if (key.kind == Kind::Text) return Key::of(key.string());
    if (key.kind == Kind::Integer) return Key::of(key.number);
    Key pickled{.kind = Key::Kind::Pickled, .text = key_text(key, /*is_nested=*/false)};
    for (const char byte : make_excerpt(key, origin_->protocol).pickle) {
      pickled.pickle += to_hex(static_cast<std::uint8_t>(byte), 2);
    }
    return pickled;
  }

  /// The placement of an object that Python has to unpickle: an excerpt, and its storages.
  Placement pickled(const PickleObject& object) {
    Excerpt excerpt = make_excerpt(object, origin_->protocol);
    copies_.spend(std::ssize(excerpt.pickle));
    std::map<std::string, Extent> storages;
    for (const PickleObject* id : excerpt.persistent_ids) {
      const TorchStorage storage = TorchStorage::of(*id);
      copies_.spend(std::ssize(storage.key));
      storages.emplace(storage.key, origin_->extent_of(storage));
    }
    return {.form = Placement::Form::Pickled,
            .extent = {.file = origin_->file},
            .pickle = std::move(excerpt.pickle),
            .storages = {storages.begin(), storages.end()}};
  }

  /// The array of a leaf.
  int array_for(const PickleObject& object, const Key& key) {
    const auto tensor = TorchTensor::of(object);
    if (!tensor) return builder_->add_value(pickled(object));
    const Box whole = Box::whole(tensor->shape);
    if (tensor->storage) return array_of_view(key, tensor->shape, whole, *tensor);
    const DType& dtype = *tensor->elements.dtype;
    const auto shard = DTensorShard::of(object, *tensor);
    if (!shard)
      return builder_->add_tensor(key.text, dtype, tensor->shape, {{whole, pickled(object)}});
    if (shard->box != whole) builder_->note_other_ranks(shard->mesh_ranks - 1);
    if (shard->refusal.empty()) return array_of_view(key, tensor->shape, shard->box, shard->local);
    return builder_->add_refused(ErrorCode::Unsupported, shard->refusal, &dtype, tensor->shape);
  }

  /// The array of a tensor of this shape, whose elements in `box` are those of `view`. Tensors that
  /// are the same view of one storage are tied, and share an array.
  int array_of_view(const Key& key, const Dims& shape, const Box& box, const TorchTensor& view) {
    const Placement placement = origin_->place(view);
    const Arrangement& elements = view.elements;
    const std::string identity =
        concat(view.storage.value_or(TorchStorage{}).key, " ", elements.dtype->name, " ",
               elements.start, shape_text(shape), box_text(box), shape_text(elements.strides),
               elements.is_conjugated, elements.is_negated);
    const auto [tied, is_new] = tied_.try_emplace(identity, kNone);
    if (is_new) {
      tied->second = builder_->add_tensor(key.text, *elements.dtype, shape, {{box, placement}});
    }
    return tied->second;
  }

  ManifestBuilder* builder_;
  const PickleOrigin* origin_;
  std::unordered_map<const PickleObject*, std::int64_t>
      entries_;  // what entries_to_tensors() found
  // All containers that have been entered, and whether they are yet to be left.
  std::unordered_map<const PickleObject*, bool> is_open_;
  std::unordered_map<std::string, int> tied_;  // the array of each view
  Budget copies_{limits::kValueBytes, "bytes in all values of a torch.save file"};
};

}  // namespace

const Extent& PickleOrigin::extent_of(const TorchStorage& storage) const {
  const auto found = storages.find(storage.key);
  if (found == storages.end() || found->second.bytes < storage.bytes) {
    fail_damaged("it is damaged: a tensor's storage is missing or too short");
  }
  return found->second;
}

Placement PickleOrigin::place(const TorchTensor& tensor) const {
  if (!tensor.storage) fail(ErrorCode::Unsupported, "it has a tensor subclass for a plain tensor");
  return {.extent = extent_of(*tensor.storage), .elements = tensor.elements};
}

void add_torch_tree(ManifestBuilder& builder, const PickleOrigin& origin,
                    const PickleObject& object, int parent, const Key& key) {
  TreeReader(builder, origin).add(object, parent, key, /*depth=*/parent == kNone ? 0 : 1);
}

}  // namespace shardkeep
