// Between the core's types and the plain tuples of _core.pyi.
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

using NoGil = nb::call_guard<nb::gil_scoped_release>;

/// Messages hold paths, and those need not be UTF-8.
nb::str to_text(const std::string& bytes);
nb::list to_texts(const std::vector<std::string>& messages);

std::vector<LocalArray> to_arrays(nb::handle arrays);
State to_state(nb::handle nodes, nb::handle arrays);
nb::object from_key(const Key& key);
nb::list from_result(const std::vector<ResultNode>& result);

class PythonStager final : public Stager {
 public:
  explicit PythonStager(nb::handle stager) : stager_(stager) {}

  void stage(const std::vector<StagedSlice*>& batch, std::int64_t peak_bytes) override;
  void release(const std::vector<StagedSlice*>& batch) override;
  std::vector<BlockSums> sum_blocks(const std::vector<int>& arrays) override;
  std::byte* reserve(std::int64_t bytes) override;
  void extract(const std::vector<Extract>& extracts) override;

 private:
  nb::handle stager_;
};

/// Runs Python's signal handlers, and throws what they raise.
void check_signals();

template <typename Work>
auto without_gil(Work&& work) {
  const nb::gil_scoped_release released;
  return std::forward<Work>(work)();
}

}  // namespace shardkeep::bindings
