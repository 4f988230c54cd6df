// The pickle machine, with a PickleObject in place of each Python object. The opcodes' names are
// those of Python's pickletools module, which describes them.
#include "formats/torch/pickle.h"

#include <algorithm>
#include <charconv>

#include "base/budget.h"
#include "base/bytes.h"

namespace shardkeep {
namespace {

using Kind = PickleObject::Kind;

}  // namespace

const PickleObject* PickleObject::find(std::string_view key) const {
  const std::vector<Pair>& fields = (state == nullptr ? this : state)->pairs;
  require_within(std::ssize(fields), limits::kPickleFields, "fields in a pickled record");
  for (const auto& [name, value] : fields) {
    if (name->kind == Kind::Text && name->text == key) return value;
  }
  return nullptr;
}

const PickleObject* PickleObject::find_item(std::string_view key) const {
  for (const auto& [name, value] : pairs) {
    if (name->kind == Kind::Text && name->text == key) return value;
  }
  return nullptr;
}

std::string_view PickleObject::class_name() const {
  return callable != nullptr && callable->kind == Kind::Global ? callable->text : "";
}

const PickleObject& PickleObject::field(std::string_view key) const {
  const PickleObject* value = find(key);
  if (value == nullptr) fail_damaged("its pickle is damaged: the field '", key, "' is missing");
  return *value;
}

const PickleObject& PickleObject::item(std::size_t position) const {
  require_sound(position < items.size(), "a tuple is too short");
  return *items[position];
}

const PickleObject& PickleObject::argument(std::size_t position) const {
  require_sound(arguments != nullptr, "a call is missing");
  return arguments->item(position);
}

std::int64_t PickleObject::integer() const {
  require_sound(kind == Kind::Integer, "an integer is missing");
  return number;
}

std::string PickleObject::string() const {
  require_sound(kind == Kind::Text, "a string is missing");
  return std::string(text);
}

Dims PickleObject::integers() const {
  const PickleObject& list = is_call_of("torch", "Size") ? argument(0) : *this;
  require_sound(list.kind == Kind::Tuple || list.kind == Kind::List, "a shape is missing");
  require_within(std::ssize(list.items), limits::kDimensions, "dimensions");
  Dims numbers;
  numbers.reserve(list.items.size());
  for (const PickleObject* one : list.items) numbers.push_back(one->integer());
  return numbers;
}

/// Runs the opcodes of one pickle.
class Pickle::Parser {
 public:
  Parser(Pickle& out, std::string_view bytes)
      : out_(&out), bytes_(bytes), scanner_(bytes), stack_(bytes.size()) {}

  void run() {
    require_few_objects(bytes_);
    // Protocol 1 does not state itself. What it has, protocol 2 has too.
    out_->protocol_ = bytes_.starts_with('\x80') ? static_cast<int>(scanner_.next().number()) : 2;
    for (step_ = scanner_.next(); step_.opcode != '.'; step_ = scanner_.next()) {
      const char opcode = step_.opcode;
      if (!scalar(opcode) && !container(opcode) && !object(opcode) && !bookkeeping(opcode)) {
        fail_damaged("its pickle is damaged: byte ", scanner_.position() - step_.source.size(),
                     " is no known opcode");
      }
    }
    out_->root_ = stack_.pop();
    out_->length_ = scanner_.position();
  }

 private:
  PickleObject& push(Kind kind) {
    PickleObject& made = out_->objects_.emplace_back();
    made.kind = kind;
    stack_.push(&made);
    return made;
  }
  void push_scalar(Kind kind, std::int64_t value = 0, std::string_view text = {}) {
    PickleObject& made = push(kind);
    made.number = value;
    made.text = text;
    made.source = step_.source;
  }
  /// Pushes an integer from its little-endian bytes in two's complement.
  void push_long(std::string_view digits) {
    if (digits.size() > sizeof(std::int64_t)) {
      push_scalar(Kind::Literal);
      return;
    }
    std::int64_t value = !digits.empty() && (digits.back() & 0x80) != 0 ? -1 : 0;
    std::ranges::copy(digits, reinterpret_cast<char*>(&value));
    push_scalar(Kind::Integer, value);
  }
  /// Pushes an integer from its text. Protocol 1 spells a bool as 00 or 01.
  void push_decimal(std::string_view digits) {
    std::int64_t value = 0;
    const auto parsed = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    const Kind kind =
        digits.starts_with("00") || digits.starts_with("01") ? Kind::Bool : Kind::Integer;
    push_scalar(parsed.ec == std::errc{} ? kind : Kind::Literal, value);
  }

  std::vector<PickleObject*> pop_to_mark() {
    std::vector<PickleObject*> taken = stack_.pop_many(stack_.height());
    stack_.drop_mark();
    return taken;
  }

  void push_filled(Kind kind, std::vector<PickleObject*> items) {
    push(kind).items = std::move(items);
  }
  /// The object that items are added to. A call or an instance may be any kind of container.
  PickleObject& top_to_fill(bool as_mapping) {
    const Kind kind = stack_.top()->kind;
    require_sound(kind == Kind::Call || kind == Kind::Instance ||
                      (as_mapping ? kind == Kind::Dict : kind == Kind::List || kind == Kind::Set),
                  "items have no container");
    return *stack_.top();
  }
  void append(const std::vector<PickleObject*>& items) {
    std::ranges::copy(items, std::back_inserter(top_to_fill(false).items));
  }
  void set_items(const std::vector<PickleObject*>& items) {
    require_sound(items.size() % 2 == 0, "a key has no value");
    std::vector<PickleObject::Pair>& pairs = top_to_fill(true).pairs;
    for (std::size_t i = 0; i < items.size(); i += 2) pairs.emplace_back(items[i], items[i + 1]);
  }
  void push_global(std::string_view module, std::string_view name) {
    PickleObject& made = push(Kind::Global);
    made.source = module;
    made.text = name;
  }
  void push_call(Kind kind, PickleObject* keywords = nullptr) {
    PickleObject* arguments = stack_.pop();
    PickleObject* callable = stack_.pop();
    PickleObject& made = push(kind);
    made.callable = callable;
    made.arguments = arguments;
    made.keywords = keywords;
  }
  /// Pops an object. Python pickles a state setter as a call of it with the object and the state,
  /// whose result is popped. So such a call is kept with its object.
  void discard() {
    PickleObject* dropped = stack_.pop();
    if (dropped->kind != Kind::Call || stack_.height() == 0) return;
    const std::vector<PickleObject*>& arguments = dropped->arguments->items;
    if (arguments.size() == 2 && arguments[0] == stack_.top()) arguments[0]->state_setter = dropped;
  }

  // Each of the following runs one family of opcodes, and returns false for any other.

  bool scalar(char opcode) {
    switch (opcode) {
      case 'N': push_scalar(Kind::None); break;        // NONE
      case '\x88': push_scalar(Kind::Bool, 1); break;  // NEWTRUE
      case '\x89': push_scalar(Kind::Bool, 0); break;  // NEWFALSE
      case 'K':                                        // BININT1
      case 'M':                                        // BININT2
        push_scalar(Kind::Integer, static_cast<std::int64_t>(step_.number()));
        break;
      case 'J':  // BININT
        push_scalar(Kind::Integer, load_as<std::int32_t>(step_.operand.data()));
        break;
      case 'I':                                                          // INT
      case 'L': push_decimal(step_.operand); break;                      // LONG
      case '\x8a':                                                       // LONG1
      case '\x8b': push_long(step_.operand); break;                      // LONG4
      case 'U':                                                          // SHORT_BINSTRING
      case 'T':                                                          // BINSTRING
      case 'X':                                                          // BINUNICODE
      case '\x8c':                                                       // SHORT_BINUNICODE
      case '\x8d': push_scalar(Kind::Text, 0, step_.operand); break;     // BINUNICODE8
      case 'G':                                                          // BINFLOAT
      case 'C':                                                          // SHORT_BINBYTES
      case 'B':                                                          // BINBYTES
      case '\x8e':                                                       // BINBYTES8
      case '\x96': push_scalar(Kind::Literal, 0, step_.operand); break;  // BYTEARRAY8
      default: return false;
    }
    return true;
  }

  bool container(char opcode) {
    switch (opcode) {
      case ')': push(Kind::Tuple); break;                                // EMPTY_TUPLE
      case '\x85': push_filled(Kind::Tuple, stack_.pop_many(1)); break;  // TUPLE1
      case '\x86': push_filled(Kind::Tuple, stack_.pop_many(2)); break;  // TUPLE2
      case '\x87': push_filled(Kind::Tuple, stack_.pop_many(3)); break;  // TUPLE3
      case 't': push_filled(Kind::Tuple, pop_to_mark()); break;          // TUPLE
      case '\x91': push_filled(Kind::FrozenSet, pop_to_mark()); break;   // FROZENSET
      case ']': push(Kind::List); break;                                 // EMPTY_LIST
      case '\x8f': push(Kind::Set); break;                               // EMPTY_SET
      case '}': push(Kind::Dict); break;                                 // EMPTY_DICT
      case 'a': append(stack_.pop_many(1)); break;                       // APPEND
      case 'e':                                                          // APPENDS
      case '\x90': append(pop_to_mark()); break;                         // ADDITEMS
      case 's': set_items(stack_.pop_many(2)); break;                    // SETITEM
      case 'u': set_items(pop_to_mark()); break;                         // SETITEMS
      default: return false;
    }
    return true;
  }

  bool object(char opcode) {
    switch (opcode) {
      case 'c': {  // GLOBAL
        const std::size_t gap = step_.operand.find('\n');
        push_global(step_.operand.substr(0, gap), step_.operand.substr(gap + 1));
        break;
      }
      case '\x93': {  // STACK_GLOBAL
        const std::vector<PickleObject*> names = stack_.pop_many(2);
        require_sound(names[0]->kind == Kind::Text && names[1]->kind == Kind::Text,
                      "a name is missing");
        push_global(names[0]->text, names[1]->text);
        break;
      }
      case 'R': push_call(Kind::Call); break;                       // REDUCE
      case '\x81': push_call(Kind::Instance); break;                // NEWOBJ
      case '\x92': push_call(Kind::Instance, stack_.pop()); break;  // NEWOBJ_EX
      case 'b': {                                                   // BUILD
        PickleObject* state = stack_.pop();
        require_sound(stack_.top()->callable != nullptr, "a state has no object");
        stack_.top()->state = state;
        break;
      }
      case 'Q':  // BINPERSID
        out_->persistent_ids_.push_back(stack_.pop());
        push(Kind::Persistent).arguments = out_->persistent_ids_.back();
        break;
      default: return false;
    }
    return true;
  }

  bool bookkeeping(char opcode) {
    switch (opcode) {
      case '(': stack_.mark(); break;                    // MARK
      case '0': discard(); break;                        // POP
      case '1': pop_to_mark(); break;                    // POP_MARK
      case 'q':                                          // BINPUT
      case 'r': stack_.remember(step_.number()); break;  // LONG_BINPUT
      case '\x94': stack_.remember_next(); break;        // MEMOIZE
      case 'h':                                          // BINGET
      case 'j': stack_.recall(step_.number()); break;    // LONG_BINGET
      case '\x95': break;                                // FRAME
      default: return false;
    }
    return true;
  }

  Pickle* out_;
  std::string_view bytes_;
  PickleScanner scanner_;
  PickleStep step_;
  UnpicklerStack<PickleObject*, nullptr> stack_;
};

Pickle::Pickle(std::string_view bytes) { Parser(*this, bytes).run(); }

}  // namespace shardkeep
