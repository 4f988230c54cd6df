// The table of opcodes, and the scans that go by it. Python's pickletools module describes them.
#include "formats/torch/pickle_scan.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <memory>

#include "base/budget.h"
#include "base/limits.h"

namespace shardkeep {
namespace {

/// How an operand is delimited: by a fixed size, by a length before it, or by newlines.
enum class Operand : std::uint8_t { Unknown, Fixed, Counted, Lines };

/// What an opcode does to the stack, after it has popped its operands.
enum class Effect : std::uint8_t {
  None,
  Creates,  // pushes a new object
  Wraps,    // pushes a new object that holds what was popped, and may be hashed
  Other,    // works on the marks, the memo, or the top of the stack
};

/// For Opcode::pops: all objects down to the last mark, and that mark.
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
  define("N)]}\x88\x89\x8f\x97", {.operand = Fixed, .effect = Creates});
  define("K\x82", {.operand = Fixed, .width = 1, .effect = Creates});
  define("M\x83", {.operand = Fixed, .width = 2, .effect = Creates});
  define("J\x84", {.operand = Fixed, .width = 4, .effect = Creates});
  define("G", {.operand = Fixed, .width = 8, .effect = Creates});
  define("CU\x8a\x8c", {.operand = Counted, .width = 1, .effect = Creates});
  define("BTX\x8b", {.operand = Counted, .width = 4, .effect = Creates});
  define("\x8d\x8e\x96", {.operand = Counted, .width = 8, .effect = Creates});
  define("FILPSV", {.operand = Lines, .width = 1, .effect = Creates});
  define("c", {.operand = Lines, .width = 2, .effect = Creates});
  define("Q", {.operand = Fixed, .effect = Creates, .pops = 1});
  define("\x93", {.operand = Fixed, .effect = Creates, .pops = 2});
  define("dl", {.operand = Fixed, .effect = Creates, .pops = kToMark});
  define("\x85", {.operand = Fixed, .effect = Wraps, .pops = 1});
  define("R\x81\x86", {.operand = Fixed, .effect = Wraps, .pops = 2});
  define("\x87\x92", {.operand = Fixed, .effect = Wraps, .pops = 3});
  define("ot\x91", {.operand = Fixed, .effect = Wraps, .pops = kToMark});
  define("i", {.operand = Lines, .width = 2, .effect = Wraps, .pops = kToMark});
  define(".\x98", {.operand = Fixed});
  define("\x80", {.operand = Fixed, .width = 1});
  define("\x95", {.operand = Fixed, .width = 8});
  define("ab", {.operand = Fixed, .pops = 1});
  define("s", {.operand = Fixed, .pops = 2});
  define("1eu\x90", {.operand = Fixed, .pops = kToMark});
  define("(02\x94", {.operand = Fixed, .effect = Other});
  define("hq", {.operand = Fixed, .width = 1, .effect = Other});
  define("jr", {.operand = Fixed, .width = 4, .effect = Other});
  define("gp", {.operand = Lines, .width = 1, .effect = Other});
  return table;
}();

const Opcode& opcode_of(char code) { return kOpcodes[static_cast<std::uint8_t>(code)]; }

std::uint64_t little_endian(std::string_view bytes) {
  std::uint64_t number = 0;
  std::memcpy(&number, bytes.data(), bytes.size());
  return number;
}

/// Follows Python's unpickler, but keeps of each object only how deeply it nests.
class DepthTracker {
 public:
  explicit DepthTracker(std::size_t pickle_bytes) : stack_(pickle_bytes) {}

  /// Throws if the step is invalid, or makes an object that nests too deeply.
  void follow(const PickleStep& step) {
    const Opcode& opcode = opcode_of(step.opcode);
    if (opcode.effect == Effect::Other) {
      shuffle(step);
      return;
    }
    const int deepest = pop(opcode.pops);
    if (opcode.effect == Effect::None) return;
    const int depth = opcode.effect == Effect::Wraps ? deepest + 1 : 0;
    require_within(depth, limits::kPickleNesting, "levels of nesting in a pickle");
    stack_.push(static_cast<Depth>(depth));
  }

 private:
  using Depth = std::int16_t;

  /// Pops objects, and returns the depth of the deepest.
  int pop(int count) {
    Depth deepest = 0;
    for (std::size_t left = count == kToMark ? stack_.height() : count; left > 0; --left) {
      deepest = std::max(deepest, stack_.pop());
    }
    if (count == kToMark) stack_.drop_mark();
    return deepest;
  }

  /// Follows an opcode with Effect::Other.
  void shuffle(const PickleStep& step) {
    switch (step.opcode) {
      case '(': stack_.mark(); break;                            // MARK
      case '0': pop(stack_.height() == 0 ? kToMark : 1); break;  // POP
      case '2': stack_.push(stack_.top()); break;                // DUP
      case '\x94': stack_.remember_next(); break;                // MEMOIZE
      case 'p':                                                  // PUT
      case 'q':                                                  // BINPUT
      case 'r': stack_.remember(step.number()); break;           // LONG_BINPUT
      default: stack_.recall(step.number());                     // the three GETs
    }
  }

  UnpicklerStack<Depth, -1> stack_;
};

}  // namespace

std::uint64_t PickleStep::number() const {
  if (opcode_of(opcode).operand == Operand::Fixed) return little_endian(operand);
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
  switch (const Opcode& opcode = opcode_of(code); opcode.operand) {
    case Operand::Fixed: operand = take(opcode.width); break;
    case Operand::Counted: operand = take(little_endian(take(opcode.width))); break;
    case Operand::Lines: operand = lines(opcode.width); break;
    case Operand::Unknown:
      fail_damaged("its pickle is damaged: byte ", start, " is no known opcode");
  }
  return {.opcode = code, .operand = operand, .source = {bytes_.data() + start, at_ - start}};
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
    const Effect effect = opcode_of(code).effect;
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
