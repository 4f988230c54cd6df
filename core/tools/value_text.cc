#include "tools/value_text.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include "base/fingerprint.h"
#include "formats/torch/torch_file.h"
#include "formats/torch/torch_tensor.h"

namespace shardkeep {
namespace {

using Kind = PickleObject::Kind;
using Objects = std::vector<PickleObject*>;

/// The operand of pickle's BINFLOAT opcode, in the shortest text that reads back as the same
/// number.
std::string float_text(std::string_view big_endian) {
  std::array<char, sizeof(double)> bytes{};
  std::ranges::reverse_copy(big_endian, bytes.begin());
  std::array<char, 32> digits{};
  const auto end = std::to_chars(digits.data(), digits.data() + digits.size(),
                                 std::bit_cast<double>(bytes), std::chars_format::general);
  const std::string text(digits.data(), end.ptr);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string hex_text(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) text += to_hex(static_cast<std::uint8_t>(byte), 2);
  return text;
}

/// Prints the objects of one pickle. It stops at the limit, since references that repeat can make
/// the text of a small pickle exponentially long.
class ValuePrinter {
 public:
  ValuePrinter(const Zip& zip, std::size_t limit) : zip_(&zip), limit_(limit) {}

  std::string text_of(const PickleObject& object) {
    print(object);
    if (out_.size() <= limit_) return std::move(out_);
    std::size_t end = limit_;
    // The cut must not fall within a UTF-8 character.
    while (end > 0 && (static_cast<std::uint8_t>(out_[end]) & 0xC0U) == 0x80) --end;
    return out_.substr(0, end) + "...";
  }

 private:
  void print(const PickleObject& object) {
    if (out_.size() > limit_) return;
    if (std::ssize(ancestors_) > limits::kPickleNesting || !ancestors_.insert(&object).second) {
      out_ += "...";
      return;
    }
    print_itself(object);
    if (object.state != nullptr) {
      out_ += " with ";
      print(*object.state);
    }
    ancestors_.erase(&object);
  }

  void print_itself(const PickleObject& object) {
    switch (object.kind) {
      case Kind::None: out_ += "None"; break;
      case Kind::Bool: out_ += object.number == 0 ? "False" : "True"; break;
      case Kind::Integer: out_ += std::to_string(object.number); break;
      case Kind::Text: print_text(object.text); break;
      case Kind::Literal: print_literal(object); break;
      case Kind::Tuple:
        print_items("(", object.items, object.items.size() == 1 ? ",)" : ")");
        break;
      case Kind::List: print_items("[", object.items, "]"); break;
      case Kind::Dict: print_pairs(object); break;
      case Kind::Set:
      case Kind::FrozenSet: print_set(object.items); break;
      case Kind::Global: print_global(object); break;
      case Kind::Call:
      case Kind::Instance: print_call(object); break;
      case Kind::Persistent: print_storage(TorchStorage::of(*object.arguments)); break;
    }
  }

  void print_text(std::string_view text) {
    out_ += '\'';
    for (const char letter : text.substr(0, limit_)) {
      if (letter == '\'' || letter == '\\') out_ += '\\';
      out_ += letter;
    }
    out_ += '\'';
  }

  /// Prints a float (opcode G), a long integer (LONG1 or LONG4) or bytes. The last two are in
  /// hexadecimal.
  void print_literal(const PickleObject& literal) {
    if (literal.source.front() == 'G') {
      out_ += float_text(literal.text);
      return;
    }
    const bool is_integer = literal.source.front() == '\x8a' || literal.source.front() == '\x8b';
    ((out_ += is_integer ? "int(" : "bytes(") +=
     hex_text(is_integer || literal.text.empty() ? literal.source.substr(0, limit_)
                                                 : literal.text.substr(0, limit_))) += ')';
  }

  void print_global(const PickleObject& global) {
    if (global.source != "builtins" && global.source != "__builtin__")
      (out_ += global.source) += '.';
    out_ += global.text;
  }

  void print_items(const char* opening, const Objects& items, const char* closing) {
    out_ += opening;
    for (std::size_t i = 0; i < items.size() && out_.size() <= limit_; ++i) {
      if (i > 0) out_ += ", ";
      print(*items[i]);
    }
    out_ += closing;
  }

  void print_pairs(const PickleObject& object) {
    out_ += '{';
    for (std::size_t i = 0; i < object.pairs.size() && out_.size() <= limit_; ++i) {
      if (i > 0) out_ += ", ";
      print(*object.pairs[i].first);
      out_ += ": ";
      print(*object.pairs[i].second);
    }
    out_ += '}';
  }

  /// Prints the items in the order of their texts.
  void print_set(const Objects& items) {
    const std::size_t start = (out_ += '{').size();
    std::vector<std::string> texts;
    for (std::size_t i = 0; i < items.size() && out_.size() <= limit_; ++i) {
      const std::size_t at = out_.size();
      print(*items[i]);
      texts.push_back(out_.substr(at));
    }
    out_.resize(start);
    std::ranges::sort(texts);
    for (const std::string& text : texts) (out_ += out_.size() > start ? ", " : "") += text;
    out_ += '}';
  }

  void print_call(const PickleObject& call) {
    const Objects& arguments = call.arguments->items;
    const std::string_view name = call.callable->text;
    if ((name == "set" || name == "frozenset") && arguments.size() == 1) {
      print_set(arguments.front()->items);
    } else if (const auto tensor = TorchTensor::of(call); tensor && tensor->storage) {
      out_ += concat("tensor(", tensor->elements.dtype->name, ", ", shape_text(tensor->shape),
                     ", strides ", shape_text(tensor->elements.strides), " from ",
                     tensor->elements.start, " in ");
      print_storage(*tensor->storage);
      out_ += ')';
    } else {
      print(*call.callable);
      print_items("(", arguments, ")");
      if (call.keywords != nullptr) print(*call.keywords);
      if (!call.items.empty()) print_items("[", call.items, "]");
      if (!call.pairs.empty()) print_pairs(call);
    }
  }

  void print_storage(const TorchStorage& storage) {
    out_ += "storage " + Fingerprint::of(bytes_of(zip_->read("data/" + storage.key))).hex();
  }

  const Zip* zip_;
  std::size_t limit_;
  std::string out_;
  /// The objects that are being printed, by which a cycle is found.
  std::set<const PickleObject*> ancestors_;
};

}  // namespace

std::string value_text(std::string_view item, std::size_t limit) {
  std::string text;
  // A planner may have stored any bytes.
  const bool is_pickle = Zip::begins(item) && succeeds([&] {
                           const Zip zip(item);
                           const std::string bytes = read_torch_pickle(zip);
                           text = ValuePrinter(zip, limit).text_of(Pickle(bytes).root());
                         });
  return is_pickle ? text
                   : concat("<", item.size(), " bytes, hash ",
                            Fingerprint::of(bytes_of(item)).hex(), ">");
}

}  // namespace shardkeep
