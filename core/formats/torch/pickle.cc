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

class Pickle::Parser {
 public:
  Parser(Pickle& out, std::string_view bytes) : out_(&out), bytes_(bytes), scanner_(bytes) {}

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
    out_->root_ = pop();
    out_->length_ = scanner_.position();
  }

 private:
  PickleObject& push(Kind kind) {
    PickleObject& made = out_->objects_.emplace_back();
    made.kind = kind;
    stack_.push_back(&made);
    return made;
  }
  void push_scalar(Kind kind, std::int64_t value = 0, std::string_view text = {}) {
    PickleObject& made = push(kind);
    made.number = value;
    made.text = text;
    made.source = step_.source;
  }
  void push_long(std::string_view digits) {
    if (digits.size() > sizeof(std::int64_t)) {
      push_scalar(Kind::Literal);
      return;
    }
    std::int64_t value = !digits.empty() && (digits.back() & 0x80) != 0 ? -1 : 0;
    std::ranges::copy(digits, reinterpret_cast<char*>(&value));
    push_scalar(Kind::Integer, value);
  }
  void push_decimal(std::string_view digits) {
    std::int64_t value = 0;
    const auto parsed = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    const Kind kind =
        digits.starts_with("00") || digits.starts_with("01") ? Kind::Bool : Kind::Integer;
    push_scalar(parsed.ec == std::errc{} ? kind : Kind::Literal, value);
  }

  [[nodiscard]] std::size_t floor() const { return marks_.empty() ? 0 : marks_.back(); }
  PickleObject* top() {
    require_sound(stack_.size() > floor(), "an operand is missing");
    return stack_.back();
  }
  std::vector<PickleObject*> pop_many(std::size_t count) {
    require_sound(count <= stack_.size() - floor(), "an operand is missing");
    std::vector<PickleObject*> taken(stack_.end() - static_cast<std::ptrdiff_t>(count),
                                     stack_.end());
    stack_.resize(stack_.size() - count);
    return taken;
  }
  PickleObject* pop() {
    PickleObject* taken = top();
    stack_.pop_back();
    return taken;
  }
  std::vector<PickleObject*> pop_to_mark() {
    require_sound(!marks_.empty(), "a mark is missing");
    std::vector<PickleObject*> taken = pop_many(stack_.size() - floor());
    marks_.pop_back();
    return taken;
  }

  void push_filled(Kind kind, std::vector<PickleObject*> items) {
    push(kind).items = std::move(items);
  }
  PickleObject& top_to_fill(bool as_mapping) {
    const Kind kind = top()->kind;
    require_sound(kind == Kind::Call || kind == Kind::Instance ||
                      (as_mapping ? kind == Kind::Dict : kind == Kind::List || kind == Kind::Set),
                  "items have no container");
    return *top();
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
    PickleObject* arguments = pop();
    PickleObject* callable = pop();
    PickleObject& made = push(kind);
    made.callable = callable;
    made.arguments = arguments;
    made.keywords = keywords;
  }
  void discard() {
    PickleObject* dropped = pop();
    if (dropped->kind != Kind::Call || stack_.empty()) return;
    const std::vector<PickleObject*>& arguments = dropped->arguments->items;
    if (arguments.size() == 2 && arguments[0] == stack_.back())
      arguments[0]->state_setter = dropped;
  }
  void remember(std::uint64_t slot) {
    require_memo_slot(slot, bytes_.size());
    if (slot >= memo_.size()) memo_.resize(slot + 1);
    if (std::exchange(memo_[slot], top()) == nullptr) ++remembered_;
  }
  void recall(std::uint64_t slot) {
    require_sound(slot < memo_.size() && memo_[slot] != nullptr, "a reference leads nowhere");
    stack_.push_back(memo_[slot]);
  }

  // Each of these returns whether the opcode is one of its own.

  bool scalar(char opcode) {
    switch (opcode) {
      case 'N': push_scalar(Kind::None); break;
      case '\x88': push_scalar(Kind::Bool, 1); break;
      case '\x89': push_scalar(Kind::Bool, 0); break;
      case 'K':
      case 'M': push_scalar(Kind::Integer, static_cast<std::int64_t>(step_.number())); break;
      case 'J': push_scalar(Kind::Integer, load_as<std::int32_t>(step_.operand.data())); break;
      case 'I':  // this and 'L' are protocol 1's, which spells a bool as 00 or 01
      case 'L': push_decimal(step_.operand); break;
      case '\x8a':
      case '\x8b': push_long(step_.operand); break;
      case 'U':  // this and 'T' are the strings of Python 2
      case 'T':
      case 'X':
      case '\x8c':
      case '\x8d': push_scalar(Kind::Text, 0, step_.operand); break;
      case 'G':
      case 'C':
      case 'B':
      case '\x8e':
      case '\x96': push_scalar(Kind::Literal, 0, step_.operand); break;
      default: return false;
    }
    return true;
  }

  bool container(char opcode) {
    switch (opcode) {
      case ')': push(Kind::Tuple); break;
      case '\x85': push_filled(Kind::Tuple, pop_many(1)); break;
      case '\x86': push_filled(Kind::Tuple, pop_many(2)); break;
      case '\x87': push_filled(Kind::Tuple, pop_many(3)); break;
      case 't': push_filled(Kind::Tuple, pop_to_mark()); break;
      case '\x91': push_filled(Kind::FrozenSet, pop_to_mark()); break;
      case ']': push(Kind::List); break;
      case '\x8f': push(Kind::Set); break;
      case '}': push(Kind::Dict); break;
      case 'a': append(pop_many(1)); break;
      case 'e':
      case '\x90': append(pop_to_mark()); break;
      case 's': set_items(pop_many(2)); break;
      case 'u': set_items(pop_to_mark()); break;
      default: return false;
    }
    return true;
  }

  bool object(char opcode) {
    switch (opcode) {
      case 'c': {
        const std::size_t gap = step_.operand.find('\n');
        push_global(step_.operand.substr(0, gap), step_.operand.substr(gap + 1));
        break;
      }
      case '\x93': {
        const std::vector<PickleObject*> names = pop_many(2);
        require_sound(names[0]->kind == Kind::Text && names[1]->kind == Kind::Text,
                      "a name is missing");
        push_global(names[0]->text, names[1]->text);
        break;
      }
      case 'R': push_call(Kind::Call); break;
      case '\x81': push_call(Kind::Instance); break;
      case '\x92': push_call(Kind::Instance, pop()); break;
      case 'b': {
        PickleObject* state = pop();
        require_sound(top()->callable != nullptr, "a state has no object");
        top()->state = state;
        break;
      }
      case 'Q':
        out_->persistent_ids_.push_back(pop());
        push(Kind::Persistent).arguments = out_->persistent_ids_.back();
        break;
      default: return false;
    }
    return true;
  }

  bool bookkeeping(char opcode) {
    switch (opcode) {
      case '(': marks_.push_back(stack_.size()); break;
      case '0': discard(); break;
      case '1': pop_to_mark(); break;
      case 'q':
      case 'r': remember(step_.number()); break;
      case '\x94': remember(remembered_); break;
      case 'h':
      case 'j': recall(step_.number()); break;
      case '\x95': break;  // the length of a frame
      default: return false;
    }
    return true;
  }

  Pickle* out_;
  std::string_view bytes_;
  PickleScanner scanner_;
  PickleStep step_;
  std::vector<PickleObject*> stack_;
  std::vector<std::size_t> marks_;
  std::vector<PickleObject*> memo_;
  std::size_t remembered_ = 0;
};

Pickle::Pickle(std::string_view bytes) { Parser(*this, bytes).run(); }

}  // namespace shardkeep
