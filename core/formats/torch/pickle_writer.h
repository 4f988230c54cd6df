#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "geometry/box.h"

namespace shardkeep {

/// Writes a pickle of protocol 2. Each method pushes one object on the unpickler's stack; those
/// that take a function call it to push the object's parts.
class PickleWriter {
 public:
  void none() { out_ += 'N'; }
  void boolean(bool value) { out_ += value ? '\x88' : '\x89'; }
  void integer(std::int64_t value);
  void string(std::string_view text);
  /// Up to 255. Every Python 3 reads this opcode, whatever the protocol.
  void short_bytes(std::string_view bytes) {
    ((out_ += 'C') += static_cast<char>(bytes.size())) += bytes;
  }
  void integers(const Dims& values);
  void global(std::string_view module, std::string_view name);

  void tuple(auto items) { enclose("(", items, "t"); }
  void list(auto items) { enclose("](", items, "e"); }
  void dict(auto keys_and_values) { enclose("}(", keys_and_values, "u"); }
  void persistent_id(auto items) { enclose("(", items, "tQ"); }

  /// The result of calling what was pushed last.
  void call(auto arguments) { enclose("(", arguments, "tR"); }

  /// An instance of the class that was pushed last, given a state as by __setstate__.
  void instance(auto state) { enclose(")\x81", state, "b"); }

  /// The object of a whole pickle that begins with its protocol. It takes over the slots.
  void splice(std::string_view pickle) { out_ += pickle.substr(2, pickle.size() - 3); }
  /// Leaves the stack as it was.
  void comment(std::string_view text) {
    string(text);
    out_ += '0';
  }

  /// Where an object can be referred to, once it has been written.
  using Slot = std::optional<std::uint32_t>;
  /// Runs `write` the first time that `slot` is used, and refers back to its object after that.
  void once(Slot& slot, auto write) {
    const bool is_new = !slot;
    if (is_new) write();
    memo_access(is_new, slot ? *slot : slot.emplace(slots_++));
  }
  void reserve(std::size_t bytes) { out_.reserve(bytes); }

  std::string finish() { return std::move(out_ += '.'); }

 private:
  void enclose(const char* opening, auto& write, const char* closing) {
    out_ += opening;
    write();
    out_ += closing;
  }
  void memo_access(bool put, std::size_t slot);

  std::string out_ = "\x80\x02";
  std::uint32_t slots_ = 0;
};

}  // namespace shardkeep
