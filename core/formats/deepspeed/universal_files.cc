// Reads a universal checkpoint, which ds_to_universal makes: a directory for each parameter, with a
// file for its master weight and one for each moment.
#include <set>

#include "formats/deepspeed/flat_tensor.h"
#include "formats/deepspeed/trained_state.h"

namespace shardkeep {
namespace {

constexpr const char* kWeightFile = "fp32.pt";
constexpr const char* kStepFile = "step.pt";

std::string directory_of(const TrainedParameter& parameter) {
  return concat(kUniversalDirectory, "/", parameter.name);
}

class UniversalFiles final : public TrainedState {
 public:
  UniversalFiles(ManifestBuilder& builder, const FileSet& files, const Partitions& partitions)
      : builder_(&builder), files_(&files), groups_file_(&files.get(kUniversalGroupsName)) {
    for (const std::vector<TrainedParameter>& parameters : partitions) {
      // The parameters of a partition group had one state, so each must have all its files.
      std::set<std::string>& names = state_files_.emplace_back();
      for (const TrainedParameter& parameter : parameters) {
        for (std::string& name : files.list(directory_of(parameter))) names.insert(std::move(name));
      }
      names.erase(kWeightFile);
      if (!names.empty()) names.insert({"exp_avg.pt", "exp_avg_sq.pt"});  // it converts only Adam's
      if (names.contains(kStepFile)) check_steps(parameters);
    }
  }

  int add_weight(const TrainedParameter& parameter) override {
    return add_whole_tensor(parameter, kWeightFile);
  }

  [[nodiscard]] bool has_state(const TrainedParameter& parameter) const override {
    return !state_files_[parameter.partition].empty();
  }

  void add_state(const TrainedParameter& parameter, int node) override {
    const std::set<std::string>& names = state_files_[parameter.partition];
    if (names.contains(kStepFile)) {
      const TorchFile& file = file_of(parameter, kStepFile);
      file.add(file.root(), node, Key::of("step"));
    } else if (const PickleObject* step = step_in_groups_file(parameter.partition)) {
      groups_file_->add(*step, node, Key::of("step"));
    }
    for (const std::string& name : names) {
      if (name == kStepFile) continue;
      builder_->add_node(node, Key::of(name.substr(0, name.rfind('.'))),
                         builder_->leaf(add_whole_tensor(parameter, name)));
    }
  }

  [[nodiscard]] const TorchFile& groups_file() const override { return *groups_file_; }
  [[nodiscard]] const PickleObject* groups() const override {
    return groups_file_->root().find_item("param_groups");
  }

 private:
  [[nodiscard]] const TorchFile& file_of(const TrainedParameter& parameter,
                                         const std::string& name) const {
    return files_->get(concat(directory_of(parameter), "/", name));
  }

  void check_steps(const std::vector<TrainedParameter>& parameters) const {
    RankFiles files;
    std::vector<std::optional<double>> counts;
    for (const TrainedParameter& parameter : parameters) {
      const TorchFile* file = files.emplace_back(&file_of(parameter, kStepFile));
      counts.push_back(file->number_in(file->root()));
    }
    require_one_step(files, counts);
  }

  /// A conversion of stage 3 writes no step.pt, but keeps the whole state dict of rank 0.
  [[nodiscard]] const PickleObject* step_in_groups_file(std::size_t partition) const {
    const PickleObject* optimizer = groups_file_->root().find_item("optimizer_state_dict");
    if (optimizer == nullptr) return nullptr;
    const PickleObject* state = numbered_item(optimizer->find_item("state"), partition);
    return state == nullptr ? nullptr : state->find_item("step");
  }

  /// Adds the tensor in one of a parameter's files. From stages 1 and 2 that is a dict, whose
  /// "param" has the parameter's shape. From stage 3 it is a bare tensor, and flat.
  int add_whole_tensor(const TrainedParameter& parameter, const std::string& name) {
    const TorchFile& file = file_of(parameter, name);
    const PickleObject* wrapped = file.root().find_item("param");
    const PickleObject& object = wrapped == nullptr ? file.root() : *wrapped;
    const Box whole = Box::whole(parameter.shape);
    if (const auto flat = FlatTensor::of(file, &object); flat && flat->length == whole.elements()) {
      return builder_->add_tensor(parameter.name, flat->dtype(), parameter.shape,
                                  zero3_pieces(parameter.shape, {*flat}, /*first=*/0));
    }
    const auto tensor = file.naming_errors([&] { return TorchTensor::of(object); });
    if (!tensor || !tensor->storage || tensor->shape != parameter.shape) {
      file.fail_with(ErrorCode::Damaged,
                     concat("has no tensor of the shape ", shape_text(parameter.shape),
                            ", which the model file gives; convert the checkpoint again"));
    }
    return builder_->add_tensor(parameter.name, *tensor->elements.dtype, parameter.shape,
                                {{whole, file.place(*tensor)}});
  }

  ManifestBuilder* builder_;
  const FileSet* files_;
  const TorchFile* groups_file_;
  /// For each partition group, the files that its parameters have besides their weights.
  std::vector<std::set<std::string>> state_files_;
};

}  // namespace

std::unique_ptr<TrainedState> read_universal_files(ManifestBuilder& builder, const FileSet& files,
                                                   const Partitions& partitions) {
  return std::make_unique<UniversalFiles>(builder, files, partitions);
}

}  // namespace shardkeep
