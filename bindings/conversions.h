// Conversions between the core's types and Python's.
//
// Nodes and arrays cross as plain tuples, because a state has one for each tensor, and bound
// objects would cost several times as much. The comments below name their fields. Every function
// needs the GIL, unless it says otherwise.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "load/match/match.h"
#include "state/staging.h"
#include "state/state.h"

namespace shardkeep::bindings {

namespace nb = nanobind;

inline std::string from_bytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes to_bytes(std::string_view bytes) { return nb::bytes(bytes.data(), bytes.size()); }

/// An annotation for def(): the function runs without the GIL.
using NoGil = nb::call_guard<nb::gil_scoped_release>;

/// Decodes a message, with escapes for bytes that are not UTF-8, as a path in it may have.
nb::str to_text(const std::string& bytes);
nb::typed<nb::list, nb::str> to_texts(const std::vector<std::string>& messages);

/// Converts arrays, whose memory the caller must keep alive. Each has one of three forms:
///
///     (dtype, shape, address)                  a whole tensor in host memory, in row-major order
///     (dtype, shape, address, offsets, sizes)  the same for a tensor's one shard on this rank
///     (dtype, shape, shards, staged_bytes, device_identity, is_sliceable, is_hashed_on_device)
///
/// In the last, the dtype may be "" if it is unknown, and each shard is (offsets, sizes, address,
/// strides in bytes, opaque_bytes). LocalArray and View describe those fields.
std::vector<LocalArray> to_arrays(nb::handle arrays);

/// Converts a tree. Each node is (parent, key, kind, type, array, fit).
State to_state(nb::handle nodes, nb::handle arrays);

/// Returns a key as Python has it: a str, or else (kind, text, pickle in hexadecimal).
nb::object from_key(const Key& key);

/// Returns a list of (parent, key, kind, type, stored array, target node, in place, saved node).
nb::list from_result(const std::vector<ResultNode>& result);

/// A Stager that calls the methods of the same names on a shardkeep._adapters.Stager, which it
/// borrows. Each method takes the GIL itself.
class PythonStager final : public Stager {
 public:
  explicit PythonStager(nb::handle stager) : stager_(stager) {}

  void stage(const std::vector<StagedSlice*>& batch, const RingPlace& room) override;
  void release(const std::vector<StagedSlice*>& batch) override;
  std::vector<BlockSums> sum_blocks(const std::vector<int>& arrays) override;
  std::byte* reserve(std::int64_t bytes) override;
  void extract(const std::vector<Extract>& extracts, std::int64_t spare_bytes) override;

 private:
  nb::handle stager_;
};

/// Takes the GIL, runs Python's signal handlers, and throws what they raise.
void check_signals();

/// Runs `work` without the GIL, and returns its result.
template <typename Work>
auto without_gil(Work&& work) {
  const nb::gil_scoped_release released;
  return std::forward<Work>(work)();
}

}  // namespace shardkeep::bindings
