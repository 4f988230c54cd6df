// The compact form of a rank's boxes, and the short cut that planning takes with it. Both are
// judged by the boxes themselves.
#include "save/plan/chunk_grid.h"

#include <gtest/gtest.h>

#include <set>

#include "base/bytes.h"
#include "base/wire.h"
#include "save/plan/layout.h"
#include "support/properties.h"

namespace shardkeep::test {
namespace {

/// A device mesh that has an axis for each axis of a tensor, and then one of replicas.
struct Mesh {
  Dims chunks;
  int replicas = 1;

  [[nodiscard]] int ranks() const {
    return replicas * static_cast<int>(Box::whole(chunks).elements());
  }
  /// What torch.chunk gives a rank.
  [[nodiscard]] BoxList list_of(std::int64_t rank, const Dims& shape) const {
    Box box = Box::whole(shape);
    for (std::size_t axis = 0; axis < shape.size(); rank /= chunks[axis++]) {
      const std::int64_t full = ceil_div(shape[axis], chunks[axis]);
      box.offsets[axis] = std::min(rank % chunks[axis] * full, shape[axis]);
      box.sizes[axis] = std::min(full, shape[axis] - box.offsets[axis]);
    }
    return {.shape = shape, .boxes = box.empty() ? std::vector<Box>{} : std::vector{box}};
  }
};

/// The boxes of tensors with these shapes on all ranks of a mesh.
class MeshJob {
 public:
  MeshJob(const Mesh& mesh, const std::vector<Dims>& shapes) : shapes_(shapes) {
    for (int rank = 0; rank < mesh.ranks(); ++rank) {
      std::vector<BoxList>& lists = lists_.emplace_back();
      for (const Dims& shape : shapes) lists.push_back(mesh.list_of(rank, shape));
      described.push_back(LocalBoxes::of(lists, mesh.ranks()));
    }
  }

  std::optional<Layout> short_cut(int tensor) {
    std::vector<HeldPatterns> held;
    held.reserve(described.size());
    for (const LocalBoxes& one : described) {
      held.push_back({static_cast<int>(held.size()), &one.patterns[tensor], &one.shares});
    }
    const auto grid = ChunkGrid::of(held, static_cast<int>(held.size()), numbering());
    return grid ? grid->layout_for(shapes_[tensor]) : std::nullopt;
  }

  Layout box_by_box(int tensor) {
    std::vector<HeldBox> held;
    for (int rank = 0; rank < std::ssize(lists_); ++rank) {
      for (const Box& box : lists_[rank][tensor].boxes) held.emplace_back(&box, rank);
    }
    return lay_out_shards({.key = "w", .shape = shapes_[tensor]}, held, numbering());
  }

  std::vector<LocalBoxes> described;

 private:
  std::function<int(Ranks)> numbering() {
    return [this](Ranks ranks) {
      return numbers_.try_emplace(std::move(ranks), numbers_.size()).first->second;
    };
  }

  std::vector<Dims> shapes_;
  std::vector<std::vector<BoxList>> lists_;
  std::map<Ranks, int> numbers_;
};

TEST(LocalBoxes, GiveBackAnyBoxes) {
  check_property(500, []() -> std::string {
    std::vector<BoxList> lists(pick(1, 6));
    for (BoxList& list : lists) {
      list.shape = pick_shape();
      std::set<Box> boxes;
      for (int i = pick(0, 3); i > 0; --i) boxes.insert(pick_box(list.shape));
      std::ranges::remove_copy_if(boxes, std::back_inserter(list.boxes), &Box::empty);
    }
    const LocalBoxes local = LocalBoxes::of(lists, pick(1, 12));
    for (std::size_t i = 0; i < lists.size(); ++i) {
      if (expand_boxes(local.patterns[i], local.shares, lists[i].shape) != lists[i].boxes) {
        return "other boxes";
      }
    }
    return "";
  });
}

TEST(ChunkGrid, GivesTheLayoutOfTheBoxesOrNone) {
  int short_cuts = 0;
  check_property(300, [&]() -> std::string {
    const Mesh mesh{.chunks = {pick(1, 5), pick(1, 4)}, .replicas = pick(1, 3)};
    std::vector<Dims> shapes(4);
    for (Dims& shape : shapes) shape = {pick(1, 30), pick(1, 30)};
    MeshJob job(mesh, shapes);
    for (int tensor = 0; tensor < 4; ++tensor) {
      const std::optional<Layout> layout = job.short_cut(tensor);
      short_cuts += layout ? 1 : 0;
      if (layout && *layout != job.box_by_box(tensor)) return "another layout";
    }
    return "";
  });
  EXPECT_GT(short_cuts, 300);
}

TEST(ChunkGrid, LeavesAGapOrAStrayBoxToTheGeneralWay) {
  MeshJob job({.chunks = {4}}, {{8}});
  ASSERT_TRUE(job.short_cut(0));
  const PatternList own = std::exchange(job.described[2].patterns[0], {});
  EXPECT_FALSE(job.short_cut(0));
  job.described[2].patterns[0] = own;
  job.described.push_back(LocalBoxes::of({{.shape = {8}, .boxes = {{{1}, {2}}}}}, 4));
  EXPECT_FALSE(job.short_cut(0));
}

TEST(ChunkGrid, ServesManyShapesWhoseLastChunksAreShortOrEmpty) {
  std::vector<Dims> shapes;
  for (int rows = 40; rows < 240; ++rows) shapes.push_back({rows, 7});
  MeshJob job({.chunks = {64, 1}}, shapes);
  std::set<std::string> distinct;
  for (const LocalBoxes& one : job.described) distinct.insert(wire::encode(one.patterns));
  EXPECT_LE(distinct.size(), 4);
  int short_cuts = 0;
  for (int tensor = 0; tensor < 200; ++tensor) short_cuts += job.short_cut(tensor) ? 1 : 0;
  EXPECT_GE(short_cuts, 190);
}

}  // namespace
}  // namespace shardkeep::test
