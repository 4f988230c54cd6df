// Waiting for work that Python does on another thread, and lending it memory.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <memory>

#include "base/bytes.h"
#include "base/poll.h"

namespace shardkeep::bindings {

/// Waits for a Pending (shardkeep/_runtime/pending_result.py), and returns its result or throws its
/// failure. If `poll` throws, the work is given up. The caller holds the GIL, which is released
/// during the wait.
nanobind::object await(const nanobind::object& pending, const Poll& poll);

/// The first `bytes` of a buffer as a NumPy array, which keeps the buffer alive.
nanobind::object lend(const std::shared_ptr<Buffer>& buffer, std::int64_t bytes);

/// A reference to a Python object that a thread without the GIL may drop.
class Held {
 public:
  explicit Held(nanobind::object object) : object_(std::move(object)) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held() {
    const nanobind::gil_scoped_acquire gil;
    object_.reset();
  }

  const nanobind::object& operator*() const { return object_; }
  const nanobind::object* operator->() const { return &object_; }

 private:
  nanobind::object object_;
};

}  // namespace shardkeep::bindings
