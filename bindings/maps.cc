// Binds MappedTensor, which core/manifest/mapped_tensor.h describes.
#include "maps.h"

#include "conversions.h"
#include "formats/format_table.h"
#include "load/compare.h"
#include "load/map/result_checks.h"

namespace shardkeep::bindings {

void bind_maps(const nb::module_& module) {
  using namespace nb::literals;
  using Kind = MappedPart::Kind;
  nb::class_<MappedTensor>(module, "MappedTensor", "A tensor that is made of parts of stored ones.")
      .def_static(
          "stored",
          [](int array, const Dims& shape, const std::string& dtype, const std::string& key) {
            return MappedTensor::stored(array, shape, dtype_named(dtype), key);
          },
          "array"_a, "shape"_a, "dtype"_a, "key"_a)
      .def_static(
          "zeros", [](const Dims& shape) { return MappedTensor::filler(Kind::Zeros, shape); },
          "shape"_a)
      .def_static(
          "kept", [](const Dims& shape) { return MappedTensor::filler(Kind::Kept, shape); },
          "shape"_a)
      .def_static("concatenate", concatenate, "tensors"_a, "axis"_a)
      .def_static("stack", stack, "tensors"_a, "axis"_a)
      .def_static("interleave", interleave, "tensors"_a, "axis"_a)
      .def_static("assemble", assemble, "shape"_a, "pieces"_a)
      .def_ro("shape", &MappedTensor::shape)
      .def_ro("label", &MappedTensor::label)
      .def_prop_ro("dtype",
                   [](const MappedTensor& self) {
                     return std::string(self.dtype == nullptr ? "" : self.dtype->name);
                   })
      .def("slice", &MappedTensor::slice, "axis"_a, "start"_a, "count"_a, "step"_a)
      .def("permute", &MappedTensor::permute, "order"_a)
      .def("reshape", &MappedTensor::reshape, "shape"_a)
      .def(
          "read_as",
          [](MappedTensor self, const std::string& dtype) {
            self.dtype = &dtype_named(dtype);
            return self;
          },
          "dtype"_a, "The same tensor under another dtype, to which a read casts its elements.");
}

void bind_checkpoint_maps(nb::class_<Checkpoint>& checkpoint) {
  using namespace nb::literals;
  checkpoint
      .def_prop_ro(
          "is_model_weights",
          [](const Checkpoint& self) { return traits_of(self.manifest().format).is_model_weights; },
          "Whether the format is one that a model's folder has its weights in.")
      .def(
          "read_model_config",
          [](Checkpoint& self, Session& session, const std::string& name) {
            return to_bytes(without_gil([&] { return self.read_model_config(session, name); }));
          },
          "session"_a, "name"_a)
      .def("mappable_tensors",
           [](const Checkpoint& self) { return mappable_tensors(self.manifest()); })
      .def("replace_tensors", &Checkpoint::replace_tensors, "tensors"_a)
      .def(
          "are_equal",
          [](Checkpoint& self, Session& session,
             const std::vector<std::pair<MappedTensor, MappedTensor>>& tensors,
             std::int64_t memory) {
            Manifest& manifest = self.manifest_to_map();
            std::vector<std::pair<int, int>> pairs;
            for (const auto& [one, other] : tensors) {
              const int first = manifest.add_mapped(one);
              pairs.emplace_back(first, one.is_same_as(other) ? first : manifest.add_mapped(other));
            }
            return compare_arrays(session, self, pairs, memory);
          },
          "session"_a, "pairs"_a, "memory"_a, NoGil(),
          "Collective. For each pair of tensors, whether they have the same elements.")
      .def(
          "require_no_quantized",
          [](const Checkpoint& self, const MappedTensor& tensor) {
            for (const MappedPart& part : tensor.parts) {
              if (part.array != kNone && !part.scaling &&
                  self.manifest().arrays.at(part.array).scales != kNone)
                fail_for_lost_scales(self.manifest(), part.array);
            }
          },
          "tensor"_a, "Raises if the tensor has quantized elements that are not dequantized.")
      .def(
          "has_kept_part",
          [](const Checkpoint& self, int array) {
            return self.manifest().arrays.at(array).has_kept_part();
          },
          "array"_a);
}

}  // namespace shardkeep::bindings
