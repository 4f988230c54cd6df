// Parses a pickle into inert data. Nothing is imported or called: a call is only written down.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "formats/torch/pickle_scan.h"
#include "geometry/box.h"

namespace shardkeep {

/// One object of a pickle. Objects may be shared, and may form cycles. Their Pickle owns them.
struct PickleObject {
  enum class Kind : std::uint8_t {
    None,
    Bool,
    Integer,
    Text,
    Literal,  // a float, bytes, or an integer beyond 64 bits
    Tuple,
    List,
    Dict,
    Set,
    FrozenSet,
    Global,      // a class or function, by its module and name
    Call,        // the result of calling `callable` with `arguments`
    Instance,    // made by the class's __new__
    Persistent,  // stored outside the pickle, under the id in `arguments`
  };
  using Pair = std::pair<PickleObject*, PickleObject*>;

  Kind kind = Kind::None;
  std::int64_t number = 0;  // of an Integer or a Bool
  std::string_view text;    // for a Global, its name
  std::string_view source;  // a scalar's opcode and operand; for a Global, its module
  PickleObject* callable = nullptr;
  PickleObject* arguments = nullptr;
  PickleObject* keywords = nullptr;
  PickleObject* state = nullptr;         // the argument of __setstate__
  PickleObject* state_setter = nullptr;  // a call that sets the state, in place of __setstate__
  std::vector<PickleObject*> items;      // of a sequence or a set
  std::vector<Pair> pairs;               // of a mapping

  [[nodiscard]] bool is_global(std::string_view module, std::string_view name) const {
    return kind == Kind::Global && source == module && text == name;
  }
  [[nodiscard]] bool is_call_of(std::string_view module, std::string_view name) const {
    return kind == Kind::Call && callable->is_global(module, name);
  }
  /// Whether it has items by key, or is an empty dict or OrderedDict.
  [[nodiscard]] bool is_mapping() const {
    return kind == Kind::Dict || is_call_of("collections", "OrderedDict") || !pairs.empty();
  }
  /// The value under a text key, in a dict or in an instance's state. Null if there is none.
  [[nodiscard]] const PickleObject* find(std::string_view key) const;

  /// The same for a dict of any size, where the caller looks up only a few keys.
  [[nodiscard]] const PickleObject* find_item(std::string_view key) const;
  /// The name of an instance's class, or of the function whose result this is. Otherwise empty.
  [[nodiscard]] std::string_view class_name() const;

  // The following throw ErrorCode::Damaged if the object is not of that form.
  [[nodiscard]] const PickleObject& field(std::string_view key) const;
  [[nodiscard]] const PickleObject& item(std::size_t position) const;
  [[nodiscard]] const PickleObject& argument(std::size_t position) const;
  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] std::string string() const;
  /// The numbers in a tuple, a list or a torch.Size.
  [[nodiscard]] Dims integers() const;
};

/// A parsed pickle, which borrows the bytes that it was parsed from.
class Pickle {
 public:
  /// Parses protocols 1 to 5, up to the first STOP. Throws ErrorCode::Damaged for anything else,
  /// and ErrorCode::Unsupported past a limit.
  explicit Pickle(std::string_view bytes);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;
  ~Pickle() = default;

  [[nodiscard]] const PickleObject& root() const { return *root_; }
  [[nodiscard]] int protocol() const { return protocol_; }
  /// How many of the bytes belong to the pickle.
  [[nodiscard]] std::size_t length() const { return length_; }
  [[nodiscard]] const std::deque<PickleObject>& objects() const { return objects_; }
  /// The ids of all Persistent objects.
  [[nodiscard]] const std::vector<PickleObject*>& persistent_ids() const { return persistent_ids_; }

 private:
  class Parser;

  std::deque<PickleObject> objects_;
  std::vector<PickleObject*> persistent_ids_;
  const PickleObject* root_ = nullptr;
  int protocol_ = 0;
  std::size_t length_ = 0;
};

}  // namespace shardkeep
