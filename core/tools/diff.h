#pragma once

#include <array>
#include <string>
#include <vector>

#include "tools/context.h"
#include "tools/numbers.h"

namespace shardkeep {

struct DiffOptions {
  Tolerance tolerance = {};
  bool ignores_dtype = false;
  /// For each side, the subtree to take without its name. Empty for all.
  std::array<std::string, 2> prefixes = {};
  /// Names or globs, as they are after that.
  std::vector<std::string> excluded = {};
};

struct Comparison {
  struct Difference {
    enum class Kind : std::uint8_t { OnlyInA, OnlyInB, Shape, DType, Elements, Value, Unknown };

    std::string name;
    Kind kind = Kind::Unknown;
    /// What each side has.
    std::string a = {};
    std::string b = {};
    // For Elements:
    Discrepancy discrepancy = {};
    std::int64_t elements = 0;
  };

  std::vector<Difference> differences;
  std::vector<std::string> notes;
  /// Keys that both have.
  int shared = 0;
  /// Of all elements, also those within the tolerance.
  double largest = 0;
  std::string largest_in;
};

Comparison diff(const ToolContext& context, const Stores& a, const Stores& b,
                const DiffOptions& options);

}  // namespace shardkeep
