// Boxes, pieces, the tiling proof and strided copies, each against a count of every element.
#include <gtest/gtest.h>

#include <algorithm>

#include "base/error.h"
#include "geometry/pieces.h"
#include "geometry/tiling.h"
#include "geometry/view.h"
#include "support/properties.h"

namespace shardkeep::test {
namespace {

/// The box of each element, in row-major order.
std::vector<Box> elements_of(const Box& box) {
  std::vector<Box> elements(box.elements(), {box.offsets, Dims(box.axes(), 1)});
  for (std::size_t i = 0; i < elements.size(); ++i) {
    auto rest = static_cast<std::int64_t>(i);
    for (std::size_t axis = box.axes(); axis-- > 0; rest /= box.sizes[axis]) {
      elements[i].offsets[axis] += rest % box.sizes[axis];
    }
  }
  return elements;
}

std::ptrdiff_t times_held(const Box& element, const std::vector<Box>& boxes) {
  return std::ranges::count_if(boxes, [&](const Box& box) { return box.contains(element); });
}

TEST(Tiling, AgreesWithCountingEveryElement) {
  int faults = 0;
  check_property(1000, [&]() -> std::string {
    const Box whole = Box::whole(pick_shape());
    std::vector<Box> boxes = pick_tiling(whole.sizes);
    if (pick(0, 1) == 1) boxes.erase(boxes.begin() + pick(0, static_cast<int>(boxes.size()) - 1));
    if (pick(0, 1) == 1) boxes.push_back(pick_box(whole.sizes));

    const auto fault = find_tiling_fault(whole, boxes);
    faults += fault ? 1 : 0;
    if (fault && fault->where.empty()) return "the fault is nowhere";
    for (const Box& element : elements_of(fault ? fault->where : whole)) {
      const std::ptrdiff_t count = times_held(element, boxes);
      const bool is_gap = fault && fault->kind == TilingFault::Kind::Gap;
      if ((count == 1) == fault.has_value() || (count == 0) != is_gap) {
        return concat(box_text(element), " is held ", count, " times");
      }
    }
    return "";
  });
  EXPECT_GT(faults, 200);
  EXPECT_LT(faults, 800);
}

TEST(Tiling, IsNotFooledByAGapAndAnOverlapOfOneSize) {
  const std::vector<Box> boxes{{{0}, {4}}, {{3}, {2}}, {{6}, {2}}};
  const TilingFault fault = find_tiling_fault(Box::whole({8}), boxes).value_or(TilingFault{});
  EXPECT_EQ(fault.kind, TilingFault::Kind::Overlap);
  EXPECT_EQ(box_text(fault.where), "[3:4]");
}

TEST(View, StoredStridesOfAnyKindUnpackFromAnyRanges) {
  check_property(500, []() -> std::string {
    const DType& byte = dtype_named("uint8");
    const Box stored = Box::whole(pick_shape());
    Dims strides(stored.axes());
    for (std::int64_t& stride : strides) stride = pick(0, 30);
    std::vector<std::byte> file(3000);
    for (std::size_t i = 0; i < file.size(); ++i) file[i] = static_cast<std::byte>(1 + (i % 251));
    const View source{stored, &byte, file.data(), strides};

    const Box wanted = pick_box(stored.sizes);
    std::vector<std::byte> memory(wanted.elements());
    const View target = View::packed(wanted, byte, memory.data());
    const std::int64_t step = pick(1, 200);
    for (std::int64_t begin = 0; begin < std::ssize(file); begin += step) {
      const std::int64_t end = std::min(begin + step, std::ssize(file));
      const std::vector range(file.begin() + begin, file.begin() + end);
      unpack_strided(range.data(), {&stored, &byte, begin, end}, strides, target);
    }
    const bool is_exact = std::ranges::all_of(elements_of(wanted), [&](const Box& element) {
      return *target.address_of(element.offsets) == *source.address_of(element.offsets);
    });
    return is_exact ? "" : concat(box_text(wanted), " with the strides ", shape_text(strides));
  });
}

TEST(Box, ARangeOfElementsIsAFewBoxesInOrder) {
  check_property(1000, []() -> std::string {
    const Box box = pick_box(pick_shape());
    const std::vector<Box> all = elements_of(box);
    const int begin = pick(0, static_cast<int>(all.size()));
    const int end = pick(begin, static_cast<int>(all.size()));
    std::vector<Box> visited;
    std::size_t parts = 0;
    bool starts_are_right = true;
    for_each_box_in_range(box, begin, end, [&](const Box& part, std::int64_t first) {
      starts_are_right = starts_are_right && first == begin + std::ssize(visited);
      std::ranges::copy(elements_of(part), std::back_inserter(visited));
      ++parts;
    });
    const bool is_exact = visited == std::vector(all.begin() + begin, all.begin() + end);
    return is_exact && starts_are_right && parts <= (2 * box.axes()) + 1 ? "" : box_text(box);
  });
}

TEST(Box, SplitsIntoRowMajorRunsWithinTheLimit) {
  check_property(500, []() -> std::string {
    const Box box = pick_box(pick_shape());
    const int limit = pick(1, 60);
    std::vector<Box> visited;
    for (const Box& part : split(box, limit)) {
      if (part.elements() > limit) return box_text(part) + " is too large";
      std::ranges::copy(elements_of(part), std::back_inserter(visited));
    }
    return visited == elements_of(box) ? "" : "the parts are not the box";
  });
}

TEST(Box, NumbersThatWouldOverflowAreRefused) {
  constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max();
  EXPECT_TRUE(is_valid_shape({0, 1 << 30}));
  EXPECT_FALSE(is_valid_shape({0, 1LL << 40, 1LL << 40}));
  EXPECT_FALSE(is_valid_shape({-1}));
  EXPECT_FALSE(lies_within({{kHuge}, {kHuge}}, {10}));
  EXPECT_FALSE(lies_within({{0}, {1}}, {1, 1}));
}

TEST(Pieces, CountTheirElementsAsTheirBoxesDo) {
  check_property(500, []() -> std::string {
    const Dims shape = pick_shape();
    std::vector<Box> boxes = pick_tiling(shape);
    std::erase_if(boxes, std::mem_fn(&Box::empty));
    std::ranges::sort(boxes);
    Dims counts;
    for (const Box& box : boxes) counts.push_back(box.elements());
    const Pieces pieces = Pieces::of(shape, boxes);
    if (pieces.element_counts().expand() != counts) return "other counts";
    return counts.empty() || pieces.most_elements() == std::ranges::max(counts) ? "" : "the most";
  });
}

TEST(Pieces, FormAGridOnlyWhereTheyTileTheShapeAsOne) {
  const std::vector<RunList> cuts{{0, 3}, {0, 1, 4}};
  const std::vector<Box> cells = Pieces::grid({5, 6}, cuts).boxes();
  EXPECT_EQ(cells.at(4), (Box{{3, 1}, {2, 3}}));
  EXPECT_EQ(Pieces::of({5, 6}, cells).cuts(), cuts);
  EXPECT_FALSE(Pieces::of({6, 6}, cells).is_grid());
  EXPECT_FALSE(Pieces::of({5, 6}, {cells.begin(), cells.end() - 1}).is_grid());
  EXPECT_FALSE(
      Pieces::of({2, 2}, {{{0, 0}, {1, 2}}, {{1, 0}, {1, 1}}, {{1, 1}, {1, 1}}}).is_grid());
  EXPECT_FALSE(Pieces::of({4}, {{{0}, {3}}, {{2}, {2}}}).is_grid());
}

TEST(Pieces, AreFoundAsByLookingAtEach) {
  check_property(2000, []() -> std::string {
    const Dims shape = pick_shape();
    std::vector<Box> boxes = pick_tiling(shape);
    std::erase_if(boxes, [](const Box& box) { return box.empty(); });
    std::ranges::sort(boxes);
    const Pieces pieces = Pieces::of(shape, boxes);
    if (pieces.boxes() != boxes) return "they changed";
    for (const Box& wanted : pick_tiling(shape)) {
      std::vector<int> expected;
      for (int i = 0; i < pieces.size(); ++i) {
        if (pieces.elements(i) != boxes[i].elements()) return "wrong size";
        if (intersect(boxes[i], wanted)) expected.push_back(i);
      }
      if (pieces.within(wanted) != expected) return box_text(wanted);
    }
    return "";
  });
}

}  // namespace
}  // namespace shardkeep::test
