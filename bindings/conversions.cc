#include "conversions.h"

#include <algorithm>

#include "base/error.h"

namespace shardkeep::bindings {
namespace {

/// Points a shard at the memory that Python has given for it.
void place(View& shard, std::uintptr_t address, Dims strides) {
  if (shard.opaque_bytes == 0 && strides.size() != shard.box.axes()) {
    fail(ErrorCode::Other, "a shard's strides do not fit its shape");
  }
  shard.data = reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
  shard.strides = std::move(strides);
}

Key to_key(nb::handle key) {
  if (nb::isinstance<nb::str>(key)) return Key::of(nb::cast<std::string>(key));
  return std::make_from_tuple<Key>(nb::cast<std::tuple<Key::Kind, std::string, std::string>>(key));
}

/// Converts a tuple of integers, such as a torch.Size, or any other sequence of them.
Dims to_dims(nb::handle sequence) {
  if (!nb::isinstance<nb::tuple>(sequence)) return nb::cast<Dims>(sequence);
  const auto numbers = nb::borrow<nb::tuple>(sequence);
  Dims dims;
  dims.reserve(numbers.size());
  for (const nb::handle number : numbers) dims.push_back(nb::cast<std::int64_t>(number));
  return dims;
}

/// Converts an array in one of the two short forms that to_arrays() lists.
LocalArray to_packed_array(const nb::tuple& item) {
  LocalArray array{.dtype = &dtype_named(nb::borrow<nb::str>(item[0]).c_str()),
                   .shape = to_dims(item[1])};
  const auto address = nb::cast<std::uintptr_t>(item[2]);
  auto* data = reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
  Box box = item.size() == 3 ? Box::whole(array.shape)
                             : Box{.offsets = to_dims(item[3]), .sizes = to_dims(item[4])};
  array.shards.push_back(View::packed(std::move(box), *array.dtype, data));
  return array;
}

}  // namespace

nb::str to_text(const std::string& bytes) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "backslashreplace"));
}

nb::typed<nb::list, nb::str> to_texts(const std::vector<std::string>& messages) {
  nb::list texts;
  for (const std::string& message : messages) texts.append(to_text(message));
  return texts;
}

std::vector<LocalArray> to_arrays(nb::handle arrays) {
  using Shard = std::tuple<Dims, Dims, std::uintptr_t, Dims, std::int64_t>;
  using Spec =
      std::tuple<std::string, Dims, std::vector<Shard>, std::int64_t, std::string, bool, bool>;
  std::vector<LocalArray> converted;
  converted.reserve(nb::len(arrays));
  for (const nb::handle item : arrays) {
    if (nb::len(item) < std::tuple_size_v<Spec>) {
      converted.push_back(to_packed_array(nb::cast<nb::tuple>(item)));
      continue;
    }
    auto [dtype, shape, shards, staged_bytes, identity, is_sliceable, is_hashed_on_device] =
        nb::cast<Spec>(item);
    LocalArray array{.dtype = &dtype_named(dtype.empty() ? "uint8" : dtype),
                     .shape = std::move(shape),
                     .staged_bytes = staged_bytes,
                     .device_identity = std::move(identity),
                     .is_sliceable = is_sliceable,
                     .is_hashed_on_device = is_hashed_on_device,
                     .has_dtype = !dtype.empty()};
    for (auto& [offsets, sizes, address, strides, opaque_bytes] : shards) {
      View shard{.box = {.offsets = std::move(offsets), .sizes = std::move(sizes)},
                 .dtype = array.dtype,
                 .strides = {},
                 .opaque_bytes = opaque_bytes};
      if (staged_bytes == 0) place(shard, address, std::move(strides));
      array.shards.push_back(std::move(shard));
    }
    converted.push_back(std::move(array));
  }
  return converted;
}

State to_state(nb::handle nodes, nb::handle arrays) {
  using Spec = std::tuple<int, nb::handle, NodeKind, std::string, int, Fit>;
  State state{.arrays = to_arrays(arrays)};
  state.nodes.reserve(nb::len(nodes));
  for (const nb::handle item : nodes) {
    auto [parent, key, kind, type, array, fit] = nb::cast<Spec>(item);
    state.nodes.push_back({.parent = parent,
                           .key = to_key(key),
                           .kind = kind,
                           .type = std::move(type),
                           .array = array,
                           .dcp_name = {}});
    state.fits.push_back(fit);
  }
  return state;
}

nb::object from_key(const Key& key) {
  if (key.kind == Key::Kind::Text) return to_text(key.text);
  return nb::make_tuple(key.kind, to_text(key.text), key.pickle);
}

nb::list from_result(const std::vector<ResultNode>& result) {
  nb::list nodes;
  for (const auto& [node, target, in_place, saved] : result) {
    nodes.append(nb::make_tuple(node.parent, from_key(node.key), node.kind, to_text(node.type),
                                node.array, target, in_place, saved));
  }
  return nodes;
}

void PythonStager::stage(const std::vector<StagedSlice*>& batch, const RingPlace& room) {
  // Python returns, for each slice, the address and the strides of each of its views.
  using Places = std::vector<std::pair<std::uintptr_t, Dims>>;
  const nb::gil_scoped_acquire gil;
  nb::list slices;
  for (const StagedSlice* slice : batch) {
    const Box box = slice->shard == kNone ? Box{} : slice->views.front().box;
    slices.append(nb::make_tuple(slice->array, slice->shard, box.offsets, box.sizes));
  }
  auto staged =
      nb::cast<std::vector<Places>>(stager_.attr("stage")(slices, room.offset, room.ring_bytes));
  for (std::size_t i = 0; i < batch.size(); ++i) {
    for (std::size_t view = 0; view < batch[i]->views.size(); ++view) {
      auto& [address, strides] = staged.at(i).at(view);
      place(batch[i]->views[view], address, std::move(strides));
    }
  }
}

void PythonStager::release(const std::vector<StagedSlice*>& /*batch*/) {
  const nb::gil_scoped_acquire gil;
  stager_.attr("release")();
}

std::vector<BlockSums> PythonStager::sum_blocks(const std::vector<int>& arrays) {
  const nb::gil_scoped_acquire gil;
  const auto bytes = nb::cast<nb::bytes>(stager_.attr("sum_blocks")(arrays));
  std::vector<BlockSums> sums(bytes.size() / sizeof(BlockSums));
  std::copy_n(bytes.c_str(), sums.size() * sizeof(BlockSums), reinterpret_cast<char*>(sums.data()));
  return sums;
}

std::byte* PythonStager::reserve(std::int64_t bytes) {
  const nb::gil_scoped_acquire gil;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<std::byte*>(nb::cast<std::uintptr_t>(stager_.attr("reserve")(bytes)));
}

void PythonStager::extract(const std::vector<Extract>& extracts, std::int64_t spare_bytes) {
  if (extracts.empty()) return;
  const nb::gil_scoped_acquire gil;
  nb::list all;
  for (const auto& [array, shard, box, offset, may_be_deferred] : extracts) {
    all.append(
        nb::make_tuple(array, shard, std::pair(box.offsets, box.sizes), offset, may_be_deferred));
  }
  stager_.attr("extract")(all, spare_bytes);
}

void check_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace shardkeep::bindings
