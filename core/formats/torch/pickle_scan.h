// The lower half of reading a pickle: its opcodes one by one, the unpickler's stack, and the checks
// that need no objects to be built.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"

namespace shardkeep {

/// The error for bytes that end before their pickle does.
class PickleCutShort : public Error {
 public:
  explicit PickleCutShort(std::int64_t lacking)
      : Error("its pickle ends too early, so it is truncated", ErrorCode::Damaged),
        lacking_(lacking) {}

  /// How many more bytes the pickle has, at least.
  [[nodiscard]] std::int64_t lacking() const { return lacking_; }

 private:
  std::int64_t lacking_;
};

/// Throws ErrorCode::Damaged unless `holds`. `flaw` says what is wrong with the pickle then.
inline void require_sound(bool holds, const char* flaw) {
  if (!holds) fail_damaged("its pickle is damaged: ", flaw);
}

/// One opcode and its operand.
struct PickleStep {
  char opcode = 0;
  /// The operand, without its length or its last newline.
  std::string_view operand;
  /// All bytes of the step, from the opcode on.
  std::string_view source;

  /// The operand as an unsigned number, such as a slot of the memo.
  [[nodiscard]] std::uint64_t number() const;
};

/// Cuts a pickle into steps. It knows the opcodes of all protocols up to 5.
class PickleScanner {
 public:
  explicit PickleScanner(std::string_view bytes) : bytes_(bytes) {}

  /// The next step. Throws PickleCutShort, or ErrorCode::Damaged for an unknown opcode.
  PickleStep next();
  [[nodiscard]] std::size_t position() const { return at_; }

 private:
  std::string_view take(std::uint64_t count);
  std::string_view lines(int count);

  std::string_view bytes_;
  std::size_t at_ = 0;
};

/// Throws unless a pickle of so many bytes may use this slot of its memo.
void require_memo_slot(std::uint64_t slot, std::size_t pickle_bytes);

/// The stack, marks and memo of Python's unpickler, with a T for each object. `kUnset` is no
/// object's T. A step that Python would refuse throws ErrorCode::Damaged.
template <typename T, T kUnset>
class UnpicklerStack {
 public:
  explicit UnpicklerStack(std::size_t pickle_bytes) : pickle_bytes_(pickle_bytes) {}

  /// How many objects lie above the last mark. No others can be reached.
  [[nodiscard]] std::size_t height() const {
    return stack_.size() - (marks_.empty() ? 0 : marks_.back());
  }
  [[nodiscard]] T top() const {
    require_sound(height() > 0, "an operand is missing");
    return stack_.back();
  }
  void push(T object) { stack_.push_back(object); }
  T pop() {
    const T object = top();
    stack_.pop_back();
    return object;
  }
  /// Pops `count` objects, and returns them in the order in which they were pushed.
  std::vector<T> pop_many(std::size_t count) {
    std::vector<T> objects(count);
    while (count > 0) objects[--count] = pop();
    return objects;
  }

  void mark() { marks_.push_back(stack_.size()); }
  void drop_mark() {
    require_sound(!marks_.empty(), "a mark is missing");
    marks_.pop_back();
  }

  /// Puts the top object into a slot of the memo.
  void remember(std::uint64_t slot) {
    require_memo_slot(slot, pickle_bytes_);
    if (slot >= memo_.size()) memo_.resize(slot + 1, kUnset);
    if (std::exchange(memo_[slot], top()) == kUnset) ++remembered_;
  }
  void remember_next() { remember(remembered_); }
  /// Pushes the object in a slot of the memo.
  void recall(std::uint64_t slot) {
    require_sound(slot < memo_.size() && memo_[slot] != kUnset, "a reference leads nowhere");
    push(memo_[slot]);
  }

 private:
  std::size_t pickle_bytes_;
  std::vector<T> stack_;
  std::vector<std::size_t> marks_;
  std::vector<T> memo_;
  std::size_t remembered_ = 0;
};

/// Throws ErrorCode::Unsupported if the pickle has more objects than may be built.
void require_few_objects(std::string_view pickle);

/// Throws for a pickle that would crash Python's own unpickler. That allocates any length and any
/// slot of the memo that it is told, and hashes tuples within tuples by unchecked recursion.
void require_fit_for_python(std::string_view pickle);

}  // namespace shardkeep
