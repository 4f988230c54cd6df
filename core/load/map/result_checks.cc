#include "load/map/result_checks.h"

#include <algorithm>
#include <set>

#include "base/advice.h"
#include "base/error.h"
#include "load/match/aliases.h"

namespace shardkeep {
namespace {

bool is_read_tensor(const ResultNode& one) {
  return one.node.kind == NodeKind::Tensor && one.node.array != kNone;
}

}  // namespace

void require_kept_in_place(const Manifest& manifest, const State& target,
                           const std::vector<ResultNode>& result) {
  if (std::ranges::none_of(manifest.arrays, &Array::has_kept_part)) return;
  // Targets that share memory are read into new tensors.
  std::set<int> aliased;
  for (const std::vector<int>& group : find_aliases(target, result))
    aliased.insert(group.begin(), group.end());
  for (int i = 0; i < std::ssize(result); ++i) {
    const ResultNode& one = result[i];
    if (is_read_tensor(one) && manifest.arrays[one.node.array].has_kept_part() &&
        (!one.in_place || aliased.contains(i))) {
      fail_for_kept_part(dotted_name(manifest.nodes, one.saved));
    }
  }
}

void require_scales_loaded(const Manifest& manifest, const std::vector<ResultNode>& result) {
  if (std::ranges::count(manifest.arrays, kNone, &Array::scales) == std::ssize(manifest.arrays))
    return;
  std::set<int> read;
  for (const ResultNode& one : result) {
    if (!is_read_tensor(one)) continue;
    for (const int array : manifest.as_mapped(one.node.array, "").arrays()) read.insert(array);
  }
  for (const ResultNode& one : result) {
    if (!is_read_tensor(one) || !one.in_place) continue;
    const int quantized = manifest.quantized_source(one.node.array);
    if (quantized != kNone && !read.contains(manifest.arrays[quantized].scales))
      fail_for_lost_scales(manifest, quantized);
  }
}

void fail_for_kept_part(const std::string& key) {
  fail({.code = ErrorCode::Usage, .key = key}, "the layout map keeps a part of ", in_quotes(key),
       ", but no tensor with values of its own is there to be filled; fill that part with zeros "
       "instead");
}

void fail_for_lost_scales(const Manifest& manifest, int array) {
  const std::vector<std::string> names = manifest.array_names();
  const std::string& name = names[array];
  fail({.code = ErrorCode::Mismatch, .key = name.substr(1, name.size() - 2)}, name,
       " is quantized, and would be wrong without its scales ",
       names[manifest.arrays[array].scales], advice(Advice::Dequantize));
}

}  // namespace shardkeep
