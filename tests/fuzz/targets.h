// What the fuzzers run. The C++ tests run the same on the seeds and on the kept findings.
#pragma once

#include <array>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "base/limits.h"

namespace shardkeep::fuzz {

/// One thing to fuzz.
struct Target {
  const char* name;
  /// Throws an Error for an input that it refuses. Anything else is a finding.
  void (*run)(std::string_view input);
  /// Returns inputs that `run` accepts.
  std::vector<std::string> (*seeds)();
  /// Whether an input's numbers are written in decimal.
  bool is_text;
};

Target manifest_target();
Target file_index_target();
Target pickle_target();
Target zip_target();
Target safetensors_target();
Target stacks_target();
Target orbax_target();
Target messages_target();

inline std::array<Target, 8> all_targets() {
  return {manifest_target(),    file_index_target(), pickle_target(), zip_target(),
          safetensors_target(), stacks_target(),     orbax_target(),  messages_target()};
}

/// How much of a checkpoint's data a target reads.
inline constexpr std::int64_t kLoadedBytes = 64 * limits::kKiB;

/// Makes a finding of a broken invariant.
inline void expect(bool holds, const char* what) {
  if (!holds) throw std::logic_error(std::string("expected ") + what);
}

/// Takes off the first byte, which chooses one of `count` ways to use the rest.
inline std::size_t take_choice(std::string_view& input, std::size_t count) {
  if (input.empty()) return 0;
  const std::size_t choice = static_cast<unsigned char>(input.front()) % count;
  input.remove_prefix(1);
  return choice;
}

/// The reverse, for a seed.
inline std::string with_choice(auto choice, std::string_view rest) {
  return std::string(1, static_cast<char>(choice)).append(rest);
}

}  // namespace shardkeep::fuzz
