// Writes pickles without Python, for the items and the index that stock readers load.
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
  void unsigned_integer(std::uint64_t value);
  void real(double value);
  void string(std::string_view text);
  /// Pushes up to 255 bytes. Every Python 3 reads this opcode, whatever the protocol.
  void short_bytes(std::string_view bytes) {
    ((out_ += 'C') += static_cast<char>(bytes.size())) += bytes;
  }
  /// Pushes a tuple of integers.
  void integers(const Dims& values);
  void global(std::string_view module, std::string_view name);

  void tuple(auto items) { enclose("(", items, "t"); }
  void list(auto items) { enclose("](", items, "e"); }
  void dict(auto keys_and_values) { enclose("}(", keys_and_values, "u"); }
  /// Pushes what the unpickler's persistent_load() makes of a tuple.
  void persistent_id(auto items) { enclose("(", items, "tQ"); }

  /// Replaces what was pushed last by the result of calling it.
  void call(auto arguments) { enclose("(", arguments, "tR"); }

  /// Replaces the class that was pushed last by an instance, with a state as for __setstate__.
  void instance(auto state) { enclose(")\x81", state, "b"); }

  /// Pushes the object of a whole pickle, which must begin with its protocol. That pickle
  /// overwrites slots of the memo, so once() cannot be used with this.
  void splice(std::string_view pickle) { out_ += pickle.substr(2, pickle.size() - 3); }
  /// Pushes a string and pops it again, so that it is in the bytes but not in the result.
  void comment(std::string_view text) {
    string(text);
    out_ += '0';
  }

  /// An object's slot in the memo. Empty until the object has been written.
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
  /// Puts the top object into a slot of the memo, or else pushes the one that is there.
  void memo_access(bool put, std::size_t slot);

  std::string out_ = "\x80\x02";
  std::uint32_t slots_ = 0;
};

}  // namespace shardkeep
