// Waiting for work that Python does on another thread, and lending it memory.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <memory>

#include "base/bytes.h"
#include "base/poll.h"

namespace shardkeep::bindings {

/// The result of a _Pending (see _core.pyi), which is given up if `poll` throws. The GIL is held,
/// except while it waits.
nanobind::object await(const nanobind::object& pending, const Poll& poll);

/// The start of a buffer as a NumPy array, which shares in owning it.
nanobind::object lend(const std::shared_ptr<Buffer>& buffer, std::int64_t bytes);

/// A Python object that any thread may drop.
class Held {
 public:
  explicit Held(nanobind::object object) : object_(std::move(object)) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held() {
    const nanobind::gil_scoped_acquire gil;
    object_.reset();
  }

  const nanobind::object* operator->() const { return &object_; }

 private:
  nanobind::object object_;
};

}  // namespace shardkeep::bindings
