// `shardkeep diff`: compares two checkpoints key by key, whatever their layouts and formats.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "tools/context.h"
#include "tools/numbers.h"

namespace shardkeep {

struct DiffOptions {
  Tolerance tolerance = {};
  /// Whether tensors of two dtypes are equal if their numbers are.
  bool ignores_dtype = false;
  /// For each side, the subtree to take without its name. Empty for all.
  std::array<std::string, 2> prefixes = {};
  /// Names or globs to skip, as they are once the prefix is stripped.
  std::vector<std::string> excluded = {};
};

/// How checkpoint A differs from checkpoint B.
struct Comparison {
  struct Difference {
    enum class Kind : std::uint8_t {
      OnlyInA,
      OnlyInB,
      Shape,
      DType,
      Elements,
      Value,
      NotComparable
    };

    std::string name;
    Kind kind = Kind::NotComparable;
    /// What each side has.
    std::string a = {};
    std::string b = {};
    // Only for Kind::Elements: those that differ, and the number of all.
    Discrepancy discrepancy = {};
    std::int64_t elements = 0;
  };

  std::vector<Difference> differences;
  /// Remarks that do not count as differences.
  std::vector<std::string> notes;
  /// The number of keys that both have.
  int shared = 0;
  /// The largest distance between two elements, even if it is within the tolerance, and its key.
  double largest = 0;
  std::string largest_in;
};

/// Reads all that the two have in common. Damage on either side is thrown, and is no difference.
Comparison diff(const ToolContext& context, const Stores& a, const Stores& b,
                const DiffOptions& options);

}  // namespace shardkeep
