// Reads the pickled DTensorSpec: a device mesh, this rank's place in it, and a placement for each
// axis of the mesh.
#include "formats/torch/dtensor.h"

#include <algorithm>

#include "base/budget.h"
#include "base/bytes.h"

namespace shardkeep {
namespace {

/// A DeviceMesh, as one of its ranks pickled it.
struct Mesh {
  Dims sizes = {};
  /// The rank's position on each axis. Nothing if it is not in the mesh.
  std::optional<Dims> coordinate = {};
  int ranks = 1;
};

/// The product of the numbers in a tuple, at any depth. It counts ranks.
std::int64_t count_ranks(const PickleObject& sizes, int depth = 0) {
  if (sizes.kind == PickleObject::Kind::Integer) {
    require_sound(0 < sizes.number && sizes.number <= limits::kRanks, "a device mesh has no size");
    return sizes.number;
  }
  require_sound(depth < 2 && sizes.items.size() <= limits::kDimensions, "a mesh has no shape");
  std::int64_t ranks = 1;
  for (const PickleObject* size : sizes.items) {
    ranks *= count_ranks(*size, depth + 1);
    require_within(ranks, limits::kRanks, "ranks");
  }
  return ranks;
}

/// The size of each axis of a mesh. Up to torch 2.9, a mesh is a tensor of ranks. Later versions
/// have a layout, which has either one shape or a list of axes.
Dims mesh_sizes(const PickleObject& mesh) {
  const PickleObject* layout = mesh.find("_layout");
  if (layout == nullptr) {
    return TorchTensor::of(mesh.field("mesh")).value_or(TorchTensor{}).shape;
  }
  const PickleObject* axes = layout->find("axes");
  const auto& items = (axes == nullptr ? layout->field("shape") : *axes).items;
  require_within(std::ssize(items), limits::kDimensions, "dimensions");
  Dims sizes;
  for (const PickleObject* axis : items) {
    sizes.push_back(count_ranks(axes == nullptr ? *axis : axis->field("shape")));
  }
  return sizes;
}

Mesh read_mesh(const PickleObject& object) {
  Mesh mesh{.sizes = mesh_sizes(object)};
  for (const std::int64_t size : mesh.sizes) {
    require_sound(0 < size && size <= limits::kRanks / mesh.ranks, "a device mesh has no size");
    mesh.ranks *= static_cast<int>(size);
  }
  const PickleObject& coordinate = object.field("_coordinate_on_dim");
  if (coordinate.kind == PickleObject::Kind::None) return mesh;
  const Dims position = coordinate.integers();
  require_sound(lies_within({.offsets = position, .sizes = Dims(position.size(), 1)}, mesh.sizes),
                "a rank lies outside its device mesh");
  mesh.coordinate = position;
  return mesh;
}

/// For each axis of a tensor, the axes of the mesh that cut it, in the order of the cuts.
using CutOrder = std::vector<std::vector<std::size_t>>;

/// Adds the cut of one axis of the mesh, given those of all later ones. Returns false if the
/// placement gives no box.
///
/// A Shard cuts before the later axes do. A _StridedShard cuts after as many of them as make its
/// split factor, as FSDP2 does where tensor parallelism has cut the same axis.
bool add_cut(const PickleObject& placement, std::size_t mesh_axis, const Mesh& mesh,
             CutOrder& order) {
  const std::string_view kind = placement.class_name();
  if (kind == "Replicate") return true;
  if (kind != "Shard" && kind != "_StridedShard") return false;
  std::int64_t axis = placement.field("dim").integer();
  if (axis < 0) axis += std::ssize(order);
  require_sound(0 <= axis && axis < std::ssize(order), "a placement names no axis");
  const std::int64_t split_factor = kind == "Shard" ? 1 : placement.field("split_factor").integer();
  std::vector<std::size_t>& cuts = order[axis];
  auto place = cuts.begin();
  std::int64_t parts = 1;
  for (; parts < split_factor && place != cuts.end(); ++place) parts *= mesh.sizes[*place];
  cuts.insert(place, mesh_axis);
  return parts == split_factor;
}

/// Applies a spec's "shard_order", where newer versions of torch may record another order of cuts.
void apply_shard_order(const PickleObject& spec, CutOrder& order) {
  const PickleObject* entries = spec.find("shard_order");
  if (entries == nullptr) return;
  require_within(std::ssize(entries->items), limits::kDimensions, "dimensions");
  for (const PickleObject* entry : entries->items) {
    const Dims mesh_axes = entry->argument(1).integers();
    if (std::ranges::is_sorted(mesh_axes)) continue;  // the default, which the placements decide
    const std::int64_t axis = entry->argument(0).integer();
    const std::vector<std::size_t> cuts(mesh_axes.begin(), mesh_axes.end());
    require_sound(
        0 <= axis && axis < std::ssize(order) && std::ranges::is_permutation(cuts, order[axis]),
        "a DTensor's order of cuts does not fit its placements");
    order[axis] = cuts;
  }
}

/// The box of the rank at `coordinate`. Each cut is as torch.chunk makes it, so the last parts may
/// be short or empty.
Box cut_box(const Dims& shape, const CutOrder& order, const Mesh& mesh, const Dims& coordinate) {
  Box box = Box::whole(shape);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    std::int64_t& size = box.sizes[axis];
    for (const std::size_t cut : order[axis]) {
      const std::int64_t chunk = ceil_div(size, mesh.sizes[cut]);
      const std::int64_t start = std::min(size, chunk * coordinate[cut]);
      box.offsets[axis] += start;
      size = std::min(chunk, size - start);
    }
  }
  return box;
}

}  // namespace

std::optional<DTensorShard> DTensorShard::of(const PickleObject& object, const TorchTensor& whole) {
  if (!object.is_call_of("torch._tensor", "_rebuild_from_type_v2") ||
      object.argument(1).text != "DTensor") {
    return std::nullopt;
  }
  // The state of a class with slots is a pair, of its dict and its slots.
  const PickleObject& state = object.argument(3);
  const PickleObject& slots = state.kind == PickleObject::Kind::Tuple ? state.item(1) : state;
  const PickleObject& spec = slots.field("_spec");
  const Mesh mesh = read_mesh(spec.field("mesh"));
  const auto refused = [&](const auto&... why) {
    return DTensorShard{.mesh_ranks = mesh.ranks,
                        .refusal = concat("is a DTensor ", why...,
                                          "; leave it out, or load it with the job that saved it")};
  };

  const auto local = TorchTensor::of(slots.field("_local_tensor"));
  if (!local || !local->storage) return refused("whose shards are a tensor subclass");
  const std::vector<PickleObject*>& placements = spec.field("placements").items;
  require_sound(placements.size() == mesh.sizes.size(), "a DTensor does not fit its device mesh");
  CutOrder order(whole.shape.size());
  for (std::size_t axis = placements.size(); axis-- > 0;) {
    if (add_cut(*placements[axis], axis, mesh, order)) continue;
    return refused("with the placement ", placements[axis]->class_name(),
                   ", which gives a rank no single box of its values");
  }
  apply_shard_order(spec, order);

  const Dims zeros(whole.shape.size(), 0);
  if (!mesh.coordinate && zeros.empty()) return refused("of a mesh that this rank was not in");
  const Box box = mesh.coordinate ? cut_box(whole.shape, order, mesh, *mesh.coordinate)
                                  : Box{.offsets = zeros, .sizes = zeros};
  const bool are_both_empty = box.empty() && Box::whole(local->shape).empty();
  if ((!are_both_empty && local->shape != box.sizes) ||
      local->elements.dtype != whole.elements.dtype) {
    return refused("whose shard is ", local->elements.dtype->name, " ", shape_text(local->shape),
                   ", where its placements give ", whole.elements.dtype->name, " ",
                   shape_text(box.sizes));
  }
  return DTensorShard{.box = box, .local = *local, .mesh_ranks = mesh.ranks};
}

MeshEvidence MeshEvidence::of(const Pickle& pickle) {
  MeshEvidence evidence;
  Budget listed(limits::kPickleObjects, "objects in a pickle");
  for (const PickleObject& object : pickle.objects()) {
    if (object.class_name() != "DeviceMesh" || object.state == nullptr) continue;
    const Mesh mesh = read_mesh(object);
    evidence.world_size = std::max(evidence.world_size, mesh.ranks);
    // The first lists the ranks of the mesh, and the second those of the mesh that it was cut from.
    const PickleObject* own_ranks = object.find("_flatten_mesh_list");
    const PickleObject* ranks = own_ranks == nullptr ? object.find("_flatten_rank_map") : own_ranks;
    if (ranks == nullptr) continue;
    listed.spend(std::ssize(ranks->items));
    for (const PickleObject* rank : ranks->items) {
      require_sound(0 <= rank->integer() && rank->number < limits::kRanks, "a rank is impossible");
      evidence.world_size = std::max(evidence.world_size, static_cast<int>(rank->number) + 1);
    }
    if (const PickleObject* rank = object.find("_rank")) {
      evidence.rank = rank->integer();
    } else if (own_ranks != nullptr && mesh.coordinate) {
      std::int64_t position = 0;
      for (std::size_t axis = 0; axis < mesh.sizes.size(); ++axis)
        position = (position * mesh.sizes[axis]) + (*mesh.coordinate)[axis];
      evidence.rank = own_ranks->item(position).integer();
    }
  }
  return evidence;
}

}  // namespace shardkeep
