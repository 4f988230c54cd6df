// Looking at the elements of tensors as numbers.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "geometry/view.h"

namespace shardkeep {

/// Whether its elements can be had as doubles. A complex one gives two.
bool is_numeric(const DType& dtype);

/// The position of an element that is `index` into a box in row-major order.
Dims position_in(const Box& box, std::int64_t index);

/// The first elements of a packed view, as text.
std::vector<std::string> first_elements(const View& view, std::int64_t count);

struct Statistics {
  // Of the finite numbers:
  std::int64_t count = 0;
  double least = std::numeric_limits<double>::infinity();
  double most = -std::numeric_limits<double>::infinity();
  double mean = 0;
  double squares = 0;  // of the distances from the mean

  std::int64_t nans = 0;
  std::int64_t infinities = 0;
  Dims first_not_finite;

  /// A packed view of a numeric dtype.
  void add(const View& view);
};

struct Tolerance {
  double absolute = 0;
  double relative = 0;  // to the second
};

struct Discrepancy {
  /// Without a tolerance, elements of one dtype must have the same bits. Otherwise two NaNs are
  /// equal.
  std::int64_t elements = 0;
  /// Also if it is within the tolerance. NaN beside a number counts as infinite.
  double largest = 0;
  Dims where;

  /// Packed views of one box. Their dtypes are equal, or can be cast to each other.
  void add(const View& a, const View& b, const Tolerance& tolerance);
};

}  // namespace shardkeep
