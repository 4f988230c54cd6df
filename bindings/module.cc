// The module shardkeep._core, from which its type stub is generated. The bindings convert arguments
// and release the GIL. They decide nothing: that is for the core, which C++ programs use too.
#include <cstdio>
#include <cstdlib>

#include "base/crc32.h"
#include "base/fingerprint.h"
#include "base/stream_copy.h"
#include "conversions.h"
#include "errors.h"
#include "export.h"
#include "formats/torch/item_writer.h"
#include "formats/torch/torch_file.h"
#include "load.h"
#include "load/match/wrappers.h"
#include "manager.h"
#include "maps.h"
#include "save.h"
#include "session.h"
#include "state/policy.h"
#include "store.h"
#include "store/descriptor.h"
#include "tools.h"

namespace shardkeep::bindings {
namespace {

using StorageRanges = nb::typed<nb::dict, nb::str, std::pair<std::int64_t, std::int64_t>>;

std::string_view view_of_bytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

std::pair<nb::bytes, StorageRanges> open_value(const nb::bytes& item) {
  const Zip zip(view_of_bytes(item));
  constexpr std::string_view kFolder = "data/";
  const StorageRanges storages;
  for (const auto& [name, entry] : zip.entries()) {
    if (!name.starts_with(kFolder)) continue;
    storages[to_text(name.substr(kFolder.size()))] =
        nb::make_tuple(zip.offset_of(entry), entry.bytes);
  }
  return {to_bytes(read_torch_pickle(zip)), storages};
}

/// The types in which Python describes a state to the core.
void bind_state(const nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<Key::Kind>(module, "KeyKind")
      .value("INTEGER", Key::Kind::Integer)
      .value("PICKLED", Key::Kind::Pickled);
  nb::enum_<NodeKind>(module, "Kind")
      .value("MAPPING", NodeKind::Mapping)
      .value("LIST", NodeKind::List)
      .value("TUPLE", NodeKind::Tuple)
      .value("TENSOR", NodeKind::Tensor)
      .value("VALUE", NodeKind::Value)
      .value("PER_RANK", NodeKind::PerRank);
  nb::enum_<Fit>(module, "Fit")
      .value("EXACT", Fit::Exact)
      .value("GROWS", Fit::Grows)
      .value("FOLLOWS", Fit::Follows)
      .value("REPLACED", Fit::Replaced)
      .value("TAKES_ALL", Fit::TakesAll)
      .value("IF_SAVED", Fit::IfSaved)
      .value("UNSAVED", Fit::Unsaved)
      .value("IGNORED", Fit::Ignored);
  nb::class_<Policy>(module, "Policy")
      .def_static("native", &Policy::native)
      .def_static("dcp", &Policy::dcp, "is_strict"_a)
      .def_ro("allows_pickled_shards", &Policy::allows_pickled_shards)
      .def_ro("allows_change_before_snapshot", &Policy::allows_change_before_snapshot)
      .def_ro("framework_casts", &Policy::framework_casts)
      .def_ro("refuses_doubtful_loads", &Policy::refuses_doubtful_loads);
  nb::class_<State>(
      module, "State",
      "A flattened state. Its arrays are bare addresses, whose memory the caller keeps alive.")
      .def(
          "__init__",
          [](State* self, nb::handle nodes, nb::handle arrays) {
            new (self) State(to_state(nodes, arrays));
          },
          "nodes"_a, "arrays"_a)
      .def(
          "add_notes",
          [](State& self, const std::vector<std::pair<int, std::string>>& notes) {
            for (const auto& [node, note] : notes) self.nodes.at(node).note = note;
          },
          "notes"_a, "Takes pairs of a node and its note.")
      .def(
          "add_parameters",
          [](State& self, const std::vector<std::pair<int, int>>& pairs) {
            self.parameter_of.insert(pairs.begin(), pairs.end());
          },
          "pairs"_a,
          "Takes pairs of nodes: that of a parameter's moments, and that of the parameter.");
}

/// Functions without state, which Python needs to encode and decode the entries of a state.
void bind_entry_functions(nb::module_& module) {
  using namespace nb::literals;
  module.def("unwrap_model", unwrap_model, "names"_a,
             "The names of one model's tensors, without the words that wrappers add.");
  module.def(
      "pair_names",
      [](const std::vector<std::string>& wanted, const std::vector<std::string>& saved) {
        return pair_names({wanted.begin(), wanted.end()}, {saved.begin(), saved.end()});
      },
      "wanted"_a, "saved"_a,
      "For each wanted name, the position of the saved one that differs only in wrappers, or -1.");
  module.def(
      "block_sum_weights",
      [] {
        const std::vector<std::int16_t> weights = block_sum_weights();
        return to_bytes(text_of(std::as_bytes(std::span(weights))));
      },
      "The int16 matrix with which a device computes the first level of a fingerprint.");
  module.def("advise_huge_pages", advise_huge_pages, "address"_a, "size"_a);
  module.def("has_distinct_elements", has_distinct_elements, "sizes"_a, "strides"_a,
             "element_bytes"_a);
  module.def(
      "dtype_size",
      [](const std::string& name) {
        const DType* dtype = find_dtype(name);
        return dtype == nullptr ? 0 : dtype->size;
      },
      "name"_a, "The bytes of one element, or 0 for a dtype that the core does not know.");
  module.def(
      "storage_dtype",
      [](const std::string& name) { return std::string(storage_dtype(name).name); }, "class_name"_a,
      "The dtype of one of torch's storage classes.");
  module.def(
      "frame_value",
      [](const nb::bytes& pickle) { return to_bytes(frame_value(view_of_bytes(pickle))); },
      "pickle"_a, "Wraps a pickle in the zip archive that torch.load reads.");
  module.def("open_value", open_value, "item"_a,
             "The pickle within such an archive, and the offset and size of each storage there.");
  module.def(
      "check_pickle",
      [](const nb::bytes& pickle) { require_fit_for_python(view_of_bytes(pickle)); }, "pickle"_a,
      "Raises if a pickle is past the limits within which Python can unpickle it.");
}

/// Work on host memory that the adapters leave to the core's threads. They pass bare addresses.
void bind_memory_functions(nb::module_& module) {
  using namespace nb::literals;
  static constexpr auto kAt = [](std::uintptr_t address) {
    return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
  };
  module.def(
      "copy_bytes",
      [](std::uintptr_t target, std::uintptr_t source, std::size_t size) {
        parallel_stream_copy(kAt(target), kAt(source), size);
      },
      "target"_a, "source"_a, "size"_a, NoGil());
  module.def(
      "touch_pages",
      [](std::uintptr_t address, std::size_t size) { touch_pages(kAt(address), size); },
      "address"_a, "size"_a, NoGil(),
      "Faults in the pages of this memory, whose contents are lost.");
}

void bind_constants(const nb::module_& module) {
  module.attr("PIECE_BYTES") = limits::kPieceBytes;
  module.attr("COMBINING_RANKS") = limits::kCombiningRanks;
  module.attr("DEFAULT_MEMORY") = limits::kDefaultMemory;
  module.attr("DEFAULT_TIMEOUT") = static_cast<double>(limits::kDefaultTimeout.count());
  module.attr("FINGERPRINT_BLOCK_BYTES") = kFingerprintBlockBytes;
  module.attr("LOWEST_RANK") = kLowestRank;
  module.attr("GROUPS_NOTE") = std::string(kGroupsNote);
  module.attr("OPTIMIZER_NOTE") = std::string(kOptimizerNote);
  module.attr("PLAIN_NOTE") = std::string(kPlainNote);
  module.attr("MAX_NESTING") = limits::kNesting;
  module.attr("STAGING_ALIGNMENT") = limits::kStagingAlignment;
  module.attr("VERSION") = SHARDKEEP_VERSION;
  module.attr("CRC_KERNEL") = std::string(crc_kernels().front().name);
}

/// Makes the process end with status 1, after Python has run all its exit handlers. A handler in
/// Python could not set the status without cutting off the other handlers.
void fail_at_exit() {
  Py_AtExit([] {
    static_cast<void>(std::fflush(nullptr));
    std::_Exit(1);
  });
}

}  // namespace
}  // namespace shardkeep::bindings

NB_MODULE(_core, module) {
  using namespace shardkeep;
  // Groups are cached until exit, which is no leak.
  nanobind::set_leak_warnings(false);
  bindings::bind_errors(module);
  bindings::bind_state(module);
  bindings::bind_entry_functions(module);
  bindings::bind_memory_functions(module);
  bindings::bind_session(module);
  bindings::bind_store(module);
  bindings::bind_save(module);
  bindings::bind_maps(module);
  bindings::bind_load(module);
  bindings::bind_manager(module);
  bindings::bind_tools(module);
  bindings::bind_export(module);
  bindings::bind_constants(module);
  module.def("fail_at_exit", bindings::fail_at_exit, "Makes the process end with status 1.");
}
