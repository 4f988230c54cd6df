// Compares one node of the target with its saved counterpart.
#include "load/match/compatibility.h"

#include "base/advice.h"
#include "base/error.h"
#include "formats/format_table.h"
#include "geometry/cast.h"

namespace shardkeep {
namespace {

/// Whether a tensor's type is that of a JAX random key, which is "jax[ALGORITHM]".
bool is_random_key(const std::string& type) { return type.starts_with("jax["); }

}  // namespace

bool is_replaced(const TreePair& trees, int target, int saved, const MatchOptions& options) {
  const Manifest& manifest = trees.manifest();
  const NodeKind kind = trees.target(target).kind;
  const NodeKind saved_kind = trees.saved(saved).kind;
  const Fit fit = trees.fit(target);
  if (kind == NodeKind::Tensor && saved_kind == NodeKind::Tensor) {
    const LocalArray& local = trees.array_of(target);
    const int array = trees.saved(saved).array;
    const bool may_resize = fit == Fit::Follows || fit == Fit::Replaced;
    const bool has_other_dtype = local.has_dtype && local.dtype != manifest.arrays[array].dtype;
    return (may_resize && local.shape != manifest.layout_of(array).shape) ||
           (fit == Fit::Replaced && has_other_dtype && !options.cast);
  }
  if (kind == saved_kind) return kind == NodeKind::Value;

  // From here on, the two kinds differ.
  if (kind == NodeKind::Value || fit == Fit::Follows) return true;
  if (fit == Fit::Replaced) {
    // Another kind of container counts only if the format has recorded the true one.
    return !is_container(kind) || !is_container(saved_kind) ||
           traits_of(manifest.format).keeps_container_kinds;
  }
  if (saved_kind != NodeKind::Value) return false;
  // Stock DCP lets a value replace a tensor. torch 2.3 and torch_xla also store a container without
  // tensors as a value.
  if (options.policy.lets_values_replace_entries) {
    return kind == NodeKind::Tensor ||
           !holds_tensor(trees.state().nodes, trees.target_tree(), target);
  }
  // DCP's rules, which the stand-in saves by, make values of tuples and NumPy arrays. A Stateful
  // object can take those as they come; anywhere else the caller's arrays would go unfilled.
  return fit == Fit::Grows && (kind == NodeKind::Tuple || kind == NodeKind::Tensor);
}

void check_tensor(const TreePair& trees, int target, int saved, const MatchOptions& options,
                  Mismatches& mismatches) {
  const Node& here = trees.target(target);
  const Node& stored = trees.saved(saved);
  const auto complain = [&](const auto& in_checkpoint, const auto& in_state, const auto& way_out) {
    const std::string name = trees.saved_name(saved);
    mismatches.add_error(name, concat(in_quotes(name), " is ", in_checkpoint,
                                      " in the checkpoint but ", in_state, " here", way_out));
  };
  if (is_leaf(stored.kind)) trees.manifest().require_readable(stored.array);
  if (here.kind != stored.kind) {
    complain(concat("a ", kind_name(stored.kind)), concat("a ", kind_name(here.kind)),
             advice(Advice::ReceiveAnything));
    return;
  }
  const DType& dtype = *trees.manifest().arrays[stored.array].dtype;
  const Dims& shape = trees.manifest().layout_of(stored.array).shape;
  const LocalArray& local = trees.array_of(target);
  const bool has_other_dtype = local.has_dtype && local.dtype != &dtype;
  // Dequantized elements have no dtype of their own, and are rounded just once: to the target's.
  const auto& mapped = trees.manifest().arrays[stored.array].mapped;
  const bool is_adaptable =
      mapped && mapped->is_dequantized() && local.dtype->kind == DType::Kind::Float;
  const bool needs_unasked_cast = has_other_dtype && !options.cast && !is_adaptable;
  if (has_other_dtype && trees.manifest().quantized_source(stored.array) != kNone) {
    complain(concat("quantized to ", dtype.name), local.dtype->name, advice(Advice::Dequantize));
  } else if (is_random_key(here.type) && is_random_key(stored.type) && here.type != stored.type) {
    complain("a key of " + stored.type, "of " + here.type, advice(Advice::SameKeyType));
  } else if (local.shape != shape) {
    complain("of shape " + shape_text(shape), "of shape " + shape_text(local.shape),
             "; give it the saved shape");
  } else if (needs_unasked_cast && options.policy.framework_casts) {
    const std::string name = trees.saved_name(saved);
    if (mismatches.cast.empty()) mismatches.first_cast_key = name;
    mismatches.cast.push_back(
        concat(in_quotes(name), " from ", dtype.name, " to ", local.dtype->name));
  } else if (needs_unasked_cast) {
    // JAX silently halves 64-bit dtypes while its 64-bit mode is off.
    const bool may_be_narrowed = here.type == "jax" && dtype.size >= 8 &&
                                 dtype.kind == local.dtype->kind &&
                                 dtype.size == 2 * local.dtype->size;
    complain(dtype.name, local.dtype->name,
             advice(may_be_narrowed ? Advice::CastNarrowed : Advice::Cast));
  }
  if (has_other_dtype && !options.policy.framework_casts && !can_cast(dtype, *local.dtype)) {
    complain(dtype.name, local.dtype->name, ", and shardkeep has no cast between these");
  }
}

}  // namespace shardkeep
