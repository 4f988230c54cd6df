// The elements of tensors as numbers: their text, their statistics, and how two tensors differ.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "geometry/view.h"

namespace shardkeep {

/// Whether the elements of `dtype` can be converted to doubles. A complex element gives two.
bool is_numeric(const DType& dtype);

/// The first elements of a packed view, as text.
std::vector<std::string> first_elements(const View& view, std::int64_t count);

/// Running statistics of one tensor, which arrives a slab at a time.
struct Statistics {
  // Of the finite numbers:
  std::int64_t count = 0;
  double least = std::numeric_limits<double>::infinity();
  double most = -std::numeric_limits<double>::infinity();
  double mean = 0;
  double squares = 0;  // the sum of the squared distances from the mean

  std::int64_t nans = 0;
  std::int64_t infinities = 0;
  Dims first_not_finite;

  /// Requires a packed view of a numeric dtype.
  void add(const View& view);
};

/// Elements a and b count as equal if |a - b| <= absolute + relative * |b|.
struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

/// How the elements of two tensors differ. They arrive a slab at a time.
struct Discrepancy {
  /// How many differ. Without a tolerance, elements of one dtype must have the same bits. Otherwise
  /// two NaNs are equal.
  std::int64_t elements = 0;
  /// The largest distance, even if it is within the tolerance, and its position. A NaN is
  /// infinitely far from a number.
  double largest = 0;
  Dims where;

  /// Requires packed views of one box, whose dtypes are equal or can be cast to each other.
  void add(const View& a, const View& b, const Tolerance& tolerance);
};

}  // namespace shardkeep
