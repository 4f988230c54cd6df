// The leaves of a saved tree, under the names that people type.
#pragma once

#include <string>
#include <vector>

#include "manifest/manifest.h"

namespace shardkeep {

/// A tensor or a value, with the numbers of its node and array in the manifest.
struct Leaf {
  std::string name;
  int node = 0;
  int array = 0;
};

/// All leaves, each under its name in DCP's index. A version of differing replicas that has no name
/// there gets the lowest rank that held it as a suffix, as in "loss@rank3".
std::vector<Leaf> list_leaves(const Manifest& manifest);

/// Like list_leaves(), for a reader that can neither choose among versions nor warn. Of small state
/// that differed, it lists just the lowest rank's version. Of large state it lists every version
/// with its suffix, and none under the bare name.
std::vector<Leaf> list_unambiguous_leaves(const Manifest& manifest, const TreeIndex& tree);

/// Whether `pattern` is `name` or a subtree that holds it, literally or as a shell's glob.
bool matches(const std::string& pattern, const std::string& name);

/// Throws that `pattern` matches none of `names`, and suggests similar ones. `option` begins the
/// message, and may be empty.
[[noreturn]] void fail_for_key(const std::string& option, const std::string& pattern,
                               const std::vector<std::string>& names);

}  // namespace shardkeep
