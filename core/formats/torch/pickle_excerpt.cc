// The reverse of the parser in pickle.cc, which names the opcodes.
#include "formats/torch/pickle_excerpt.h"

#include <unordered_map>

#include "base/budget.h"
#include "base/bytes.h"
#include "base/limits.h"

namespace shardkeep {
namespace {

using Kind = PickleObject::Kind;

/// Writes one excerpt.
class Copier {
 public:
  explicit Copier(int protocol) : protocol_(protocol) {
    append_as<std::uint8_t>(out() += '\x80', protocol);
  }

  Excerpt run(const PickleObject& object) {
    write(object, 0);
    out() += '.';
    return std::move(excerpt_);
  }

 private:
  std::string& out() { return excerpt_.pickle; }

  /// Writes an object, or a reference to it if it has been written before.
  void write(const PickleObject& object, int depth) {
    if (const auto known = memo_.find(&object); known != memo_.end()) {
      append_as<std::uint32_t>(out() += 'j', known->second);
      return;
    }
    require_within(depth, limits::kPickleNesting, "levels of nesting in a pickle");
    create(object, depth + 1);
    require_within(std::ssize(out()), limits::kValueBytes, "bytes in a pickled value");
    if (object.kind <= Kind::Integer) return;  // None, bools and integers are never memoized
    // The object is memoized before its contents are written, which may lead back to it.
    append_as<std::uint32_t>(out() += 'r', memo_[&object] = slots_++);
    fill(object, depth + 1);
  }

  /// Writes a mark, the items, and the opcode that takes them.
  void write_marked(const std::vector<PickleObject*>& items, char closing, int depth) {
    out() += '(';
    for (const PickleObject* item : items) write(*item, depth);
    out() += closing;
  }

  void write_global(const PickleObject& global) {
    const auto is_line = [](std::string_view name) { return name.find('\n') == std::string::npos; };
    if (protocol_ < 4 && is_line(global.source) && is_line(global.text)) {
      out().append("c").append(global.source).append("\n").append(global.text).append("\n");
      return;
    }
    for (const std::string_view name : {global.source, global.text}) {
      append_as<std::uint32_t>(out() += 'X', name.size());
      out() += name;
    }
    out() += '\x93';
  }

  /// Writes the opcodes that make an object. A mutable one is still empty after them.
  void create(const PickleObject& object, int depth) {
    for (const PickleObject* part : {object.callable, object.arguments, object.keywords}) {
      if (part != nullptr) write(*part, depth);
    }
    switch (object.kind) {
      case Kind::Tuple: write_marked(object.items, 't', depth); break;
      case Kind::FrozenSet: write_marked(object.items, '\x91', depth); break;
      case Kind::List: out() += ']'; break;
      case Kind::Dict: out() += '}'; break;
      case Kind::Set: out() += '\x8f'; break;
      case Kind::Global: write_global(object); break;
      case Kind::Call: out() += 'R'; break;
      case Kind::Instance: out() += object.keywords == nullptr ? '\x81' : '\x92'; break;
      case Kind::Persistent:
        out() += 'Q';
        excerpt_.persistent_ids.push_back(object.arguments);
        break;
      default: out() += object.source;
    }
  }

  /// Writes the opcodes that give a mutable object its contents and its state.
  void fill(const PickleObject& object, int depth) {
    if (!object.items.empty() && object.kind != Kind::Tuple && object.kind != Kind::FrozenSet) {
      write_marked(object.items, object.kind == Kind::Set ? '\x90' : 'e', depth);
    }
    for (const auto& [key, value] : object.pairs) {
      write(*key, depth);
      write(*value, depth);
      out() += 's';
    }
    if (object.state != nullptr) {
      write(*object.state, depth);
      out() += 'b';
    }
    if (object.state_setter != nullptr) {
      write(*object.state_setter, depth);
      out() += '0';
    }
  }

  int protocol_;
  Excerpt excerpt_;
  std::unordered_map<const PickleObject*, std::uint32_t> memo_;
  std::uint32_t slots_ = 0;
};

}  // namespace

Excerpt make_excerpt(const PickleObject& object, int protocol) {
  return Copier(protocol).run(object);
}

}  // namespace shardkeep
