#include "formats/torch/pickle_scan.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "base/budget.h"
#include "base/limits.h"

namespace shardkeep {
namespace {

enum class Operand : std::uint8_t { Unknown, Fixed, Counted, Lines };

enum class Effect : std::uint8_t {
  None,     // but for what it pops
  Creates,  // and pushes an object
  Wraps,    // likewise, and that object holds what was popped and may be hashed
  Other,
};

constexpr int kToMark = -1;

struct Opcode {
  Operand operand = Operand::Unknown;
  /// The bytes of the operand, the bytes of its length, or its lines.
  int width = 0;
  Effect effect = Effect::None;
  int pops = 0;
};

constexpr std::array<Opcode, 256> kOpcodes = [] {
  using enum Operand;
  using enum Effect;
  std::array<Opcode, 256> table{};
  const auto define = [&](std::string_view codes, Opcode opcode) {
    for (const char code : codes) table.at(static_cast<std::uint8_t>(code)) = opcode;
  };
  define("N)]}\x88\x89\x8f\x97", {Fixed, 0, Creates});
  define("K\x82", {Fixed, 1, Creates});
  define("M\x83", {Fixed, 2, Creates});
  define("J\x84", {Fixed, 4, Creates});
  define("G", {Fixed, 8, Creates});
  define("CU\x8a\x8c", {Counted, 1, Creates});
  define("BTX\x8b", {Counted, 4, Creates});
  define("\x8d\x8e\x96", {Counted, 8, Creates});
  define("FILPSV", {Lines, 1, Creates});
  define("c", {Lines, 2, Creates});
  define("Q", {Fixed, 0, Creates, 1});
  define("\x93", {Fixed, 0, Creates, 2});
  define("dl", {Fixed, 0, Creates, kToMark});
  define("\x85", {Fixed, 0, Wraps, 1});
  define("R\x81\x86", {Fixed, 0, Wraps, 2});
  define("\x87\x92", {Fixed, 0, Wraps, 3});
  define("ot\x91", {Fixed, 0, Wraps, kToMark});
  define("i", {Lines, 2, Wraps, kToMark});
  define(".\x98", {Fixed, 0});
  define("\x80", {Fixed, 1});
  define("\x95", {Fixed, 8});
  define("ab", {Fixed, 0, None, 1});
  define("s", {Fixed, 0, None, 2});
  define("1eu\x90", {Fixed, 0, None, kToMark});
  define("(02\x94", {Fixed, 0, Other});
  define("hq", {Fixed, 1, Other});
  define("jr", {Fixed, 4, Other});
  define("gp", {Lines, 1, Other});
  return table;
}();

const Opcode& about(char code) { return kOpcodes[static_cast<std::uint8_t>(code)]; }

std::uint64_t little_endian(std::string_view bytes) {
  std::uint64_t number = 0;
  std::memcpy(&number, bytes.data(), bytes.size());
  return number;
}

/// Follows Python's unpickler, but keeps of each object only how deeply it nests.
class DepthTracker {
 public:
  explicit DepthTracker(std::size_t pickle_bytes) : pickle_bytes_(pickle_bytes) {}

  void follow(const PickleStep& step) {
    const Opcode& opcode = about(step.opcode);
    if (opcode.effect == Effect::Other) {
      shuffle(step);
      return;
    }
    const int deepest = pop(opcode.pops);
    if (opcode.effect == Effect::None) return;
    const int depth = opcode.effect == Effect::Wraps ? deepest + 1 : 0;
    require_within(depth, limits::kPickleNesting, "levels of nesting in a pickle");
    stack_.push_back(static_cast<Depth>(depth));
  }

 private:
  using Depth = std::int16_t;
  static constexpr Depth kUnset = -1;

  [[nodiscard]] std::size_t height() const {
    return stack_.size() - (marks_.empty() ? 0 : marks_.back());
  }
  [[nodiscard]] Depth top() const {
    require_sound(height() > 0, "an operand is missing");
    return stack_.back();
  }
  /// Returns the depth of the deepest.
  int pop(int count) {
    Depth deepest = 0;
    for (std::size_t left = count == kToMark ? height() : count; left > 0; --left) {
      deepest = std::max(deepest, top());
      stack_.pop_back();
    }
    if (count != kToMark) return deepest;
    require_sound(!marks_.empty(), "a mark is missing");
    marks_.pop_back();
    return deepest;
  }
  void remember(std::uint64_t slot) {
    require_memo_slot(slot, pickle_bytes_);
    if (slot >= memo_.size()) memo_.resize(slot + 1, kUnset);
    if (std::exchange(memo_[slot], top()) == kUnset) ++remembered_;
  }

  void shuffle(const PickleStep& step) {
    switch (step.opcode) {
      case '(': marks_.push_back(stack_.size()); break;
      case '0': pop(height() == 0 ? kToMark : 1); break;
      case '2': stack_.push_back(top()); break;
      case '\x94': remember(remembered_); break;
      case 'p':
      case 'q':
      case 'r': remember(step.number()); break;
      default:
        require_sound(step.number() < memo_.size() && memo_[step.number()] != kUnset,
                      "a reference leads nowhere");
        stack_.push_back(memo_[step.number()]);
    }
  }

  std::size_t pickle_bytes_;
  std::vector<Depth> stack_;
  std::vector<std::size_t> marks_;
  std::vector<Depth> memo_;
  std::size_t remembered_ = 0;
};

}  // namespace

std::uint64_t PickleStep::number() const {
  if (about(opcode).operand == Operand::Fixed) return little_endian(operand);
  std::uint64_t value = 0;
  const auto [stop, error] =
      std::from_chars(operand.data(), operand.data() + operand.size(), value);
  require_sound(error == std::errc{} && stop == std::to_address(operand.end()),
                "a number is missing");
  return value;
}

std::string_view PickleScanner::take(std::uint64_t count) {
  if (const std::size_t left = bytes_.size() - at_; count > left) {
    throw PickleCutShort(
        static_cast<std::int64_t>(std::min<std::uint64_t>(count - left, limits::kTensorBytes)));
  }
  at_ += count;
  return {bytes_.data() + (at_ - count), count};
}

std::string_view PickleScanner::lines(int count) {
  const std::size_t start = at_;
  for (int line = 0; line < count; ++line) {
    take(std::min(bytes_.find('\n', at_), bytes_.size()) + 1 - at_);
  }
  return bytes_.substr(start, at_ - 1 - start);
}

PickleStep PickleScanner::next() {
  const std::size_t start = at_;
  const char code = take(1).front();
  std::string_view operand;
  switch (const Opcode& opcode = about(code); opcode.operand) {
    case Operand::Fixed: operand = take(opcode.width); break;
    case Operand::Counted: operand = take(little_endian(take(opcode.width))); break;
    case Operand::Lines: operand = lines(opcode.width); break;
    case Operand::Unknown:
      fail_damaged("its pickle is damaged: byte ", start, " is no known opcode");
  }
  return {code, operand, {bytes_.data() + start, at_ - start}};
}

void require_memo_slot(std::uint64_t slot, std::size_t pickle_bytes) {
  // Picklers number the slots in turn, and each takes a byte or more to fill.
  require_sound(slot <= std::max<std::size_t>(pickle_bytes, 255), "its memo is larger than itself");
  require_within(static_cast<std::int64_t>(slot) + 1, limits::kPickleMemo,
                 "slots in the memo of a pickle");
}

void require_few_objects(std::string_view pickle) {
  if (std::ssize(pickle) <= limits::kPickleObjects) return;  // each takes a byte or more
  Budget objects(limits::kPickleObjects, "objects in a pickle");
  PickleScanner scanner(pickle);
  for (char code = 0; code != '.';) {
    code = scanner.next().opcode;
    const Effect effect = about(code).effect;
    if (effect == Effect::Creates || effect == Effect::Wraps) objects.spend(1);
  }
}

void require_fit_for_python(std::string_view pickle) {
  PickleScanner scanner(pickle);
  DepthTracker tracker(pickle.size());
  for (PickleStep step = scanner.next(); step.opcode != '.'; step = scanner.next()) {
    require_sound(step.opcode != '\x95' || step.number() <= pickle.size(), "a frame is too long");
    tracker.follow(step);
  }
}

}  // namespace shardkeep
