// A pickle opcode by opcode, and the checks that need no objects to be built.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/error.h"

namespace shardkeep {

/// The bytes end before the pickle does.
class PickleCutShort : public Error {
 public:
  explicit PickleCutShort(std::int64_t lacking)
      : Error("its pickle ends too early, so it is truncated", ErrorCode::Damaged),
        lacking_(lacking) {}

  /// It would take at least so many bytes more.
  [[nodiscard]] std::int64_t lacking() const { return lacking_; }

 private:
  std::int64_t lacking_;
};

/// `flaw` says what is wrong with a pickle otherwise.
inline void require_sound(bool holds, const char* flaw) {
  if (!holds) fail_damaged("its pickle is damaged: ", flaw);
}

struct PickleStep {
  char opcode = 0;
  /// Without its length or its last newline.
  std::string_view operand;
  /// All its bytes.
  std::string_view source;

  /// The operand as an unsigned number, such as a slot of the memo.
  [[nodiscard]] std::uint64_t number() const;
};

/// Knows the opcodes of all protocols up to 5.
class PickleScanner {
 public:
  explicit PickleScanner(std::string_view bytes) : bytes_(bytes) {}

  /// Throws ErrorCode::Damaged.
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

/// Throws if the pickle has more objects than may be built.
void require_few_objects(std::string_view pickle);

/// Throws for what Python's own unpickler does not survive: it allocates any length and any slot
/// of the memo that it is told, and hashes tuples within tuples by unchecked recursion.
void require_fit_for_python(std::string_view pickle);

}  // namespace shardkeep
