// The leaves of a saved tree under the names that people type.
#pragma once

#include <string>
#include <vector>

#include "manifest/manifest.h"

namespace shardkeep {

struct Leaf {
  std::string name;
  int node = 0;
  int array = 0;
};

/// Each has its name in DCP's index. A version that has none there gets "@rank3" and the like.
std::vector<Leaf> list_leaves(const Manifest& manifest);

/// The same for a reader that cannot choose among versions, or warn. Of small state that differed
/// it has just the lowest rank's version. Of large state it has each as "@rank3" and the like, and
/// none under the bare name.
std::vector<Leaf> list_unambiguous_leaves(const Manifest& manifest, const TreeIndex& tree);

/// Whether `pattern` is the name, leads to it, or fits it or what leads to it as a shell's glob.
bool matches(const std::string& pattern, const std::string& name);

/// Throws that nothing matches `pattern`, and suggests near names. `option` is for the message.
[[noreturn]] void fail_for_key(const std::string& option, const std::string& pattern,
                               const std::vector<std::string>& names);

/// Whether a manager of either style would call a step so.
bool is_step_name(const std::string& name);

/// The checkpoint that `path` is one of the files of, by its name; or else `path`.
std::string enclosing_checkpoint(const std::string& path);

}  // namespace shardkeep
