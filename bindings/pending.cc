// The core's side of a Pending: it waits in short slices, and polls in between.
#include "pending.h"

#include <nanobind/ndarray.h>

#include "base/error.h"
#include "conversions.h"

namespace shardkeep::bindings {

nb::object await(const nb::object& pending, const Poll& poll) {
  const double interval = std::chrono::duration<double>(limits::kPollInterval).count();
  try {
    while (!nb::cast<bool>(pending.attr("wait")(interval))) poll();
  } catch (...) {
    pending.attr("give_up")();
    throw;
  }
  const nb::object failure = pending.attr("failure");
  if (failure.is_none()) return pending.attr("result");
  const auto [message, details] = nb::cast<std::pair<std::string, ErrorDetails>>(failure);
  throw Error(message, details);
}

nb::object lend(const std::shared_ptr<Buffer>& buffer, std::int64_t bytes) {
  using Owner = std::shared_ptr<Buffer>;
  const nb::capsule owner(new Owner(buffer),
                          [](void* held) noexcept { delete static_cast<Owner*>(held); });
  return nb::cast(nb::ndarray<nb::numpy, std::uint8_t, nb::ndim<1>>(
      buffer->data(), {static_cast<std::size_t>(bytes)}, owner));
}

}  // namespace shardkeep::bindings
