#include "job.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>

#include "base/bytes.h"
#include "base/clock.h"
#include "base/error.h"

namespace shardkeep::scale {
namespace {

constexpr std::int64_t kHidden = 16384;
constexpr int kReplicatedTensors = 8;

/// One weight of a transformer layer.
struct Weight {
  const char* name;
  std::int64_t rows;
  /// Zero for a vector.
  std::int64_t columns = 0;
  /// The axis that tensor parallelism splits, if any.
  int parallel_axis = kNone;
};

constexpr std::array<Weight, 9> kLayer{
    {{.name = "attention.wq", .rows = kHidden, .columns = kHidden, .parallel_axis = 0},
     {.name = "attention.wk", .rows = 1024, .columns = kHidden, .parallel_axis = 0},
     {.name = "attention.wv", .rows = 1024, .columns = kHidden, .parallel_axis = 0},
     {.name = "attention.wo", .rows = kHidden, .columns = kHidden, .parallel_axis = 1},
     {.name = "feed_forward.w1", .rows = 53248, .columns = kHidden, .parallel_axis = 0},
     {.name = "feed_forward.w2", .rows = kHidden, .columns = 53248, .parallel_axis = 1},
     {.name = "feed_forward.w3", .rows = 53248, .columns = kHidden, .parallel_axis = 0},
     {.name = "attention_norm", .rows = kHidden},
     {.name = "ffn_norm", .rows = kHidden}}};

/// Narrows a box to one of `chunks` along an axis as torch.chunk does, which may leave the last
/// ones empty.
void take_chunk(Box& box, std::size_t axis, int chunk, int chunks) {
  const std::int64_t size = ceil_div(box.sizes[axis], chunks);
  const std::int64_t start = std::min(size * chunk, box.sizes[axis]);
  box.offsets[axis] += start;
  box.sizes[axis] = std::min(size, box.sizes[axis] - start);
}

/// Returns address space that reads as zeros, and takes no memory until it is written.
std::byte* zeros() {
  constexpr std::size_t kBytes = 64 * limits::kGiB;
  static void* const memory = ::mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) {
    fail(ErrorCode::Other, "cannot reserve addresses for the simulated tensors");
  }
  return static_cast<std::byte*>(memory);
}

/// Returns a mebibyte of random bytes.
std::byte* noise() {
  static std::vector<std::uint64_t> words = [] {
    std::vector<std::uint64_t> made(limits::kMiB / sizeof(std::uint64_t));
    std::ranges::generate(made, [] { return Clock::system().random(); });
    return made;
  }();
  return reinterpret_cast<std::byte*>(words.data());
}

/// Builds a State whose arrays lie one after another in zeros().
class StateBuilder {
 public:
  int add_mapping(int parent, const std::string& key) {
    return add_node(parent, key, NodeKind::Mapping, kNone);
  }

  int add_per_rank_mapping(int parent, const std::string& key) {
    return add_mapping(add_node(parent, key, NodeKind::PerRank, kNone), "");
  }

  void add_leaf(int parent, const std::string& key, NodeKind kind, const Dims& shape,
                const Box& box) {
    const DType& dtype = dtype_named(kind == NodeKind::Value ? "uint8" : "bfloat16");
    const View view = View::packed(box, dtype, zeros() + used_);
    used_ += round_up(view.bytes(), limits::kStagingAlignment);
    add_node(parent, key, kind, static_cast<int>(state.arrays.size()));
    state.arrays.push_back({.dtype = &dtype, .shape = shape, .shards = {view}});
  }

  State state;

 private:
  int add_node(int parent, const std::string& key, NodeKind kind, int array) {
    state.nodes.push_back({.parent = parent,
                           .key = Key::of(key),
                           .kind = kind,
                           .type = kind == NodeKind::Tensor ? "torch" : "",
                           .array = array,
                           .dcp_name = {}});
    state.fits.push_back(Fit::Exact);
    return static_cast<int>(state.nodes.size()) - 1;
  }

  std::int64_t used_ = 0;
};

}  // namespace

State Job::state_of(int rank) const {
  const int shards = ranks / stages / replicas / tensor_parallel;
  const int weights = tensors - kReplicatedTensors;
  const auto layers = static_cast<int>(ceil_div(weights, std::ssize(kLayer)));
  StateBuilder out;
  const int root = out.add_mapping(kNone, "");
  const int model = out.add_mapping(root, "model");
  for (int i = 0; i < weights; ++i) {
    const auto layer = static_cast<int>(i / kLayer.size());
    if (layer * stages / layers != rank / (ranks / stages)) continue;
    const Weight& weight = kLayer.at(i % kLayer.size());
    Dims shape{weight.rows};
    if (weight.columns > 0) shape.push_back((weight.columns / narrowing) + (8 * (layer % widths)));
    for (std::int64_t& size : shape) size += has_distinct_shapes ? i : 0;
    Box box = Box::whole(shape);
    if (weight.parallel_axis != kNone) {
      take_chunk(box, weight.parallel_axis, rank % tensor_parallel, tensor_parallel);
    }
    take_chunk(box, 0, rank / tensor_parallel % shards, shards);
    out.add_leaf(model, "layers." + std::to_string(layer) + "." + weight.name + ".weight",
                 NodeKind::Tensor, shape, box);
  }
  const int counters = out.add_mapping(root, "counters");
  for (int i = 0; i < kReplicatedTensors; ++i) {
    out.add_leaf(counters, std::to_string(i), NodeKind::Tensor, /*shape=*/{}, /*box=*/{});
  }
  const int own = per_rank_leaves == 0 ? kNone : out.add_per_rank_mapping(root, "loader");
  for (int i = 0; i < per_rank_leaves; ++i) {
    const Dims shape{700};
    out.add_leaf(own, std::to_string(i), NodeKind::Value, shape, Box::whole(shape));
    out.state.arrays.back().shards.front().data = noise() + rank + (i * std::int64_t{ranks});
  }
  if (has_own_key) {
    const Dims shape{700 + (rank % 3)};
    out.add_leaf(out.add_mapping(root, "loader"), "dp_rank_" + std::to_string(rank),
                 NodeKind::Value, shape, Box::whole(shape));
  }
  return std::move(out.state);
}

}  // namespace shardkeep::scale
