#include "tools/numbers.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <utility>

#include "geometry/cast.h"

namespace shardkeep {
namespace {

/// So many elements are converted at a time, which keeps them in the L1 cache.
constexpr std::int64_t kChunkElements = 2048;

/// The position in its tensor of the element that is `index` into `box`, in row-major order.
Dims position_in(const Box& box, std::int64_t index) {
  Dims position = box.offsets;
  for (std::size_t axis = box.axes(); axis-- > 0; index /= box.sizes[axis])
    position[axis] += index % box.sizes[axis];
  return position;
}

/// The dtype of a complex number's real and imaginary parts. Any other dtype is its own.
const DType& component_of(const DType& dtype) {
  if (dtype.name == "bcomplex32") return dtype_named("bfloat16");
  if (!dtype.name.starts_with("complex")) return dtype_named(dtype.name);
  return dtype_named("float" + std::to_string(4 * dtype.size));
}

/// Converts the elements of a packed view to doubles, a chunk at a time.
class Doubles {
 public:
  explicit Doubles(const View& view) : view_(&view), component_(&component_of(*view.dtype)) {}

  [[nodiscard]] std::int64_t per_element() const { return view_->dtype->size / component_->size; }

  /// Elements [first, first + count), of at most kChunkElements. Valid until the next call.
  std::span<const double> of(std::int64_t first, std::int64_t count) {
    static const DType* const float32 = &dtype_named("float32");
    static const DType* const float64 = &dtype_named("float64");
    const Row from{view_->data + (first * view_->dtype->size), component_->size, component_};
    count *= per_element();
    if (component_->kind != DType::Kind::Float || component_ == float64) {
      cast_row(from, {reinterpret_cast<std::byte*>(wide_.data()), sizeof(double), float64}, count);
    } else {  // the casts to float32 are the fast ones, and lose nothing
      auto* narrow = reinterpret_cast<std::byte*>(narrow_.data());
      if (component_ == float32) {
        std::memcpy(narrow, from.data, count * sizeof(float));
      } else {
        cast_row(from, {narrow, sizeof(float), float32}, count);
      }
      std::copy_n(narrow_.begin(), count, wide_.begin());
    }
    return std::span(wide_).first(count);
  }

 private:
  const View* view_;
  const DType* component_;
  std::array<float, 2 * kChunkElements> narrow_{};
  std::array<double, 2 * kChunkElements> wide_{};
};

std::string text_of(auto number) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), number).ptr};
}

std::string element_text(const View& view, std::int64_t index) {
  const DType& dtype = *view.dtype;
  const std::byte* element = view.data + (index * dtype.size);
  if (dtype.kind == DType::Kind::Bool) return *element == std::byte{0} ? "False" : "True";
  if (!is_numeric(dtype)) return "0x" + to_hex(std::to_integer<unsigned>(*element), 2);
  if (dtype.name == "int64") return text_of(load_as<std::int64_t>(element));
  if (dtype.name == "uint64") return text_of(load_as<std::uint64_t>(element));
  std::string text;
  Doubles doubles(view);
  for (const double component : doubles.of(index, 1)) {
    if (!text.empty() && !std::signbit(component)) text += '+';
    if (component_of(dtype).kind != DType::Kind::Float)
      return text_of(static_cast<std::int64_t>(component));
    text +=
        component_of(dtype).size == 8 ? text_of(component) : text_of(static_cast<float>(component));
  }
  return doubles.per_element() == 2 ? text + "j" : text;
}

/// |a - b|, where a NaN is equal to a NaN and infinitely far from any number.
double distance(double a, double b) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  return std::isnan(a) || std::isnan(b) ? std::numeric_limits<double>::infinity()
                                        : std::fabs(a - b);
}

/// |a - b| for integers of 64 bits, which may be too large for doubles to tell apart.
double integer_distance(const std::byte* a, const std::byte* b, const DType& dtype) {
  const std::uint64_t sign = dtype.kind == DType::Kind::Signed ? std::uint64_t{1} << 63U : 0;
  const std::uint64_t first = load_as<std::uint64_t>(a) ^ sign;
  const std::uint64_t second = load_as<std::uint64_t>(b) ^ sign;
  return static_cast<double>(std::max(first, second) - std::min(first, second));
}

/// Adds the differences between two views to a Discrepancy, a chunk at a time.
class Comparer {
 public:
  Comparer(const View& a, const View& b, const Tolerance& tolerance, Discrepancy& out)
      : a_(&a), b_(&b), first_(a), second_(b), tolerance_(tolerance), out_(&out) {}

  void compare(std::int64_t start, std::int64_t count) {
    if (have_same_bits(start, count)) return;
    const DType& dtype = *a_->dtype;
    const bool is_one_dtype = a_->dtype == b_->dtype;
    if (!is_numeric(dtype)) {
      for (std::int64_t i = start; i < start + count; ++i)
        out_->elements += have_same_bits(i, 1) ? 0 : 1;
      return;
    }
    const bool is_exact = is_one_dtype && tolerance_.absolute == 0 && tolerance_.relative == 0;
    const bool is_int64 = is_one_dtype && dtype.name.ends_with("int64");
    const auto a = first_.of(start, count);
    const auto b = second_.of(start, count);
    const std::int64_t components = first_.per_element();
    for (std::int64_t i = 0; i < count; ++i) {
      double gap = distance(a[i * components], b[i * components]);
      double size = std::fabs(b[i * components]);
      if (components == 2) {
        gap = std::hypot(gap, distance(a[(2 * i) + 1], b[(2 * i) + 1]));
        size = std::hypot(size, b[(2 * i) + 1]);
      }
      if (is_int64) gap = integer_distance(at(*a_, start + i), at(*b_, start + i), dtype);
      const bool differs =
          is_exact ? gap > 0 || !have_same_bits(start + i, 1)
                   : std::isinf(gap) || gap > tolerance_.absolute + (tolerance_.relative * size);
      out_->elements += differs ? 1 : 0;
      if (gap > out_->largest || (differs && out_->elements == 1 && out_->largest == 0)) {
        out_->largest = gap;
        out_->where = position_in(a_->box, start + i);
      }
    }
  }

 private:
  static const std::byte* at(const View& view, std::int64_t index) {
    return view.data + (index * view.dtype->size);
  }

  [[nodiscard]] bool have_same_bits(std::int64_t start, std::int64_t count) const {
    return a_->dtype == b_->dtype &&
           std::memcmp(at(*a_, start), at(*b_, start), count * a_->dtype->size) == 0;
  }

  const View* a_;
  const View* b_;
  Doubles first_;
  Doubles second_;
  Tolerance tolerance_;
  Discrepancy* out_;
};

}  // namespace

bool is_numeric(const DType& dtype) { return component_of(dtype).kind != DType::Kind::Raw; }

std::vector<std::string> first_elements(const View& view, std::int64_t count) {
  std::vector<std::string> texts(std::min(count, view.box.elements()));
  for (std::int64_t i = 0; i < std::ssize(texts); ++i) texts[i] = element_text(view, i);
  return texts;
}

void Statistics::add(const View& view) {
  Doubles doubles(view);
  const std::int64_t elements = view.box.elements();
  for (std::int64_t first = 0; first < elements; first += kChunkElements) {
    const auto numbers = doubles.of(first, std::min(kChunkElements, elements - first));
    // Sums are taken around a value of the chunk, so that a large mean does not swamp a small
    // spread.
    const double origin = std::isfinite(numbers.front()) ? numbers.front() : mean;
    std::int64_t finite = 0;
    double sum = 0;
    double sum_of_squares = 0;
    for (const double& number : numbers) {
      if (!std::isfinite(number)) {
        if (nans + infinities == 0) {
          first_not_finite =
              position_in(view.box, first + ((&number - numbers.data()) / doubles.per_element()));
        }
        ++(std::isnan(number) ? nans : infinities);
        continue;
      }
      ++finite;
      sum += number - origin;
      sum_of_squares += (number - origin) * (number - origin);
      least = std::min(least, number);
      most = std::max(most, number);
    }
    if (finite == 0) continue;
    // Chan's formula joins the chunk's mean and variance with those so far.
    const auto added = static_cast<double>(finite);
    const auto before = static_cast<double>(std::exchange(count, count + finite));
    const double shift = origin + (sum / added) - mean;
    mean += shift * added / (before + added);
    squares +=
        sum_of_squares - (sum * sum / added) + (shift * shift * before * added / (before + added));
  }
}

void Discrepancy::add(const View& a, const View& b, const Tolerance& tolerance) {
  Comparer comparer(a, b, tolerance, *this);
  const std::int64_t total = a.box.elements();
  for (std::int64_t first = 0; first < total; first += kChunkElements)
    comparer.compare(first, std::min(kChunkElements, total - first));
}

}  // namespace shardkeep
