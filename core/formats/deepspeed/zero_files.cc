// Reads ZeRO's optimizer files. Each has one rank's part of every partition group: of its master
// weights, and alike of each of its moments.
//
//   Stages 1 and 2  The parameters lie end to end, perhaps with padding after each. That one long
//                   tensor is cut between the ranks.
//   Stage 3         Each parameter is cut between the ranks. A rank's shares lie end to end.
#include <algorithm>

#include "base/budget.h"
#include "formats/deepspeed/flat_tensor.h"
#include "formats/deepspeed/trained_state.h"

namespace shardkeep {
namespace {

/// Which kind of optimizer files a checkpoint has.
const RankedName& optimizer_files_in(const FileSet& files) {
  const TorchFile* plain = files.find_any(kOptimizerFiles);
  const TorchFile* bf16 = files.find_any(kBf16OptimizerFiles);
  if (plain != nullptr && bf16 != nullptr) {
    plain->fail_with(ErrorCode::Damaged,
                     concat("and ", bf16->name(), " are of two saves; move the stale files away"));
  }
  return bf16 == nullptr ? kOptimizerFiles : kBf16OptimizerFiles;
}

const PickleObject& zero_state_in(const TorchFile& file) {
  return *file.naming_errors([&] { return &file.root().field("optimizer_state_dict"); });
}

/// How many ranks the partition groups are cut between.
std::int64_t count_partitions(const TorchFile& file) {
  const PickleObject& zero = zero_state_in(file);
  return file.naming_errors([&] {
    const PickleObject& count = zero.field("partition_count");
    if (count.items.empty()) return count.integer();
    const auto is_like_first = [&](const auto* one) { return one->number == count.item(0).number; };
    if (!std::ranges::all_of(count.items, is_like_first))
      fail(ErrorCode::Unsupported, refuse_deepspeed_with("expert parallelism (MoE)"));
    return count.item(0).integer();
  });
}

class ZeroFiles final : public TrainedState {
 public:
  ZeroFiles(ManifestBuilder& builder, const FileSet& files, const Partitions& partitions,
            bool is_stage_3)
      : builder_(&builder), is_stage_3_(is_stage_3) {
    const RankedName& kind = optimizer_files_in(files);
    const TorchFile* any = files.find_any(kind);
    if (any == nullptr) {
      any = &files.get(kind.of(0), is_stage_3 ? ""
                                              : concat(". Without the optimizer files, pass ",
                                                       kModelFileName, ", whose 'module' has ",
                                                       "the weights as the model had them"));
    }
    const TorchFile* first = files.find(kind.of(0));
    files_ = files.of_all_ranks(kind, count_partitions(first == nullptr ? *any : *first));
    for (const TorchFile* file : files_) require_like_first(*file, partitions.size());
    for (const std::vector<TrainedParameter>& parameters : partitions) add_partition(parameters);
  }

  int add_weight(const TrainedParameter& parameter) override {
    return add_cut_tensor(parameter, partitions_[parameter.partition].weights);
  }

  [[nodiscard]] bool has_state(const TrainedParameter& parameter) const override {
    return !partitions_[parameter.partition].state.empty();
  }

  void add_state(const TrainedParameter& parameter, int node) override {
    for (const StateEntry& entry : partitions_[parameter.partition].state) {
      const Key key = Key::of(entry.key);
      if (entry.shared != nullptr) {
        // Each parameter gets an array of its own, or an optimizer would count up one tensor for
        // all.
        files_.front()->add(*entry.shared, node, key);
      } else if (!entry.by_rank.empty()) {
        builder_->add_node(node, key, builder_->leaf(add_cut_tensor(parameter, entry.by_rank)));
      } else {
        const int array = builder_->add_refused(
            ErrorCode::Unsupported,
            "is state of an optimizer, such as an 8-bit one, that DeepSpeed does not store element "
            "by element; leave the optimizer out");
        builder_->add_node(node, key, builder_->leaf(array));
      }
    }
  }

  [[nodiscard]] const TorchFile& groups_file() const override { return *files_.front(); }
  [[nodiscard]] const PickleObject* groups() const override {
    const PickleObject* optimizer = optimizer_in(*files_.front());
    return optimizer == nullptr ? nullptr : optimizer->find_item("param_groups");
  }
  [[nodiscard]] std::optional<double> steps() const override { return steps_; }

 private:
  /// One key of the optimizer's state of a partition group: a number, a moment, or unreadable.
  struct StateEntry {
    std::string key;
    /// A number, which holds for all parameters.
    const PickleObject* shared = nullptr;
    /// A moment, which lies as the weights do.
    std::vector<FlatTensor> by_rank = {};
  };

  struct Partition {
    std::vector<FlatTensor> weights = {};  // by rank
    /// Where each parameter begins: in the long tensor, or in stage 3 in each rank's.
    Dims offsets = {};
    /// In stages 1 and 2, where each rank's part begins in the long tensor, and where that ends.
    Dims rank_offsets = {0};
    std::vector<StateEntry> state = {};
  };

  [[noreturn]] static void fail_for_misfit(const TorchFile& file) {
    file.fail_with(ErrorCode::Damaged,
                   "does not fit the parameters that the model file lists, so the directory has "
                   "files of two saves; restore it, or load another step");
  }

  [[nodiscard]] const PickleObject* weights_in(const TorchFile& file) const {
    return zero_state_in(file).find_item(is_stage_3_ ? "fp32_flat_groups"
                                                     : "single_partition_of_fp32_groups");
  }

  /// The state dict of the optimizer that ZeRO wraps. With elastic_checkpoint, a list of states.
  [[nodiscard]] const PickleObject* optimizer_in(const TorchFile& file) const {
    return zero_state_in(file).find_item(is_stage_3_ ? "optimizer_state_dict"
                                                     : "base_optimizer_state");
  }

  [[nodiscard]] const PickleObject* state_in(const TorchFile& file, std::size_t partition) const {
    const PickleObject* optimizer = optimizer_in(file);
    const bool is_state_dict = optimizer != nullptr && optimizer->is_mapping();
    return numbered_item(is_state_dict ? optimizer->find_item("state") : optimizer, partition);
  }

  void require_like_first(const TorchFile& file, std::size_t partitions) const {
    const PickleObject* weights = weights_in(file);
    if (count_partitions(file) != std::ssize(files_) || weights == nullptr ||
        weights->items.size() != partitions) {
      fail_for_misfit(file);
    }
    const PickleObject* groups = zero_state_in(file).find_item("ds_zero_partition_groups");
    for (std::size_t i = 0; numbered_item(groups, i) != nullptr; ++i) {
      const PickleObject* count = numbered_item(groups, i)->find_item("partition_count");
      if (count != nullptr && count->number != std::ssize(files_))
        fail(ErrorCode::Unsupported, refuse_deepspeed_with("expert parallelism (MoE)"));
    }
  }

  void add_partition(const std::vector<TrainedParameter>& parameters) {
    const std::size_t number = partitions_.size();
    Partition& partition = partitions_.emplace_back();
    std::int64_t end = 0;
    for (const TrainedParameter& parameter : parameters) {
      partition.offsets.push_back(end);
      end += is_stage_3_ ? zero3_share(parameter.shape, std::ssize(files_))
                         : Box::whole(parameter.shape).elements() + padding_after(parameter);
      if (end > limits::kTensorBytes) fail_for_misfit(*files_.front());
    }
    for (const TorchFile* file : files_) {
      const auto flat = FlatTensor::of(*file, &weights_in(*file)->item(number));
      if (!flat || (is_stage_3_ && flat->length != end)) fail_for_misfit(*file);
      partition.weights.push_back(*flat);
      partition.rank_offsets.push_back(
          std::min(partition.rank_offsets.back() + flat->length, limits::kTensorBytes));
      if (&flat->dtype() != &partition.weights.front().dtype()) fail_for_misfit(*file);
    }
    // The long tensor is padded to a multiple of twice the ranks, and may be saved with that.
    const std::int64_t total = partition.rank_offsets.back();
    if (!is_stage_3_ && (total < end || total > round_up(end, 2 * std::ssize(files_))))
      fail_for_misfit(*files_.back());
    check_steps(number);
    if (const PickleObject* state = state_in(*files_.front(), number)) {
      require_within(std::ssize(state->pairs), limits::kPickleFields, "fields in a pickled record");
      for (const auto& [key, value] : state->pairs)
        partition.state.push_back(read_state_entry(number, std::string(key->text), *value));
    }
  }

  /// The elements between a parameter and the next, with the option parameter_alignment.
  [[nodiscard]] std::int64_t padding_after(const TrainedParameter& parameter) const {
    const TorchFile& file = *files_.front();
    const PickleObject* group = numbered_item(
        zero_state_in(file).find_item("param_alignment_paddings"), parameter.partition);
    if (group == nullptr) return 0;
    const PickleObject* padding = numbered_item(group, parameter.position);
    if (padding == nullptr || padding->number < 0 || padding->number > limits::kTensorBytes)
      fail_for_misfit(file);
    return padding->number;
  }

  /// Throws unless all ranks have taken the same number of steps for a partition group.
  void check_steps(std::size_t partition) {
    std::vector<std::optional<double>> counts;
    for (const TorchFile* file : files_) {
      const PickleObject* state = state_in(*file, partition);
      const PickleObject* step = state == nullptr ? nullptr : state->find_item("step");
      counts.push_back(step == nullptr ? std::nullopt : file->number_in(*step));
    }
    require_one_step(files_, counts);
    steps_ = std::max(steps_, counts.front());
  }

  /// Finds out what an entry of the first rank's state is, and for a moment finds all ranks' parts.
  [[nodiscard]] StateEntry read_state_entry(std::size_t partition, const std::string& key,
                                            const PickleObject& value) const {
    const auto tensor = TorchTensor::of(value);
    const bool is_number =
        tensor ? tensor->shape.empty() || key == "step" : value.kind <= PickleObject::Kind::Literal;
    if (is_number) return {.key = key, .shared = &value};
    StateEntry entry{.key = key};
    const std::vector<FlatTensor>& weights = partitions_[partition].weights;
    for (std::size_t rank = 0; rank < files_.size(); ++rank) {
      const PickleObject* state = state_in(*files_[rank], partition);
      const auto flat =
          FlatTensor::of(*files_[rank], state == nullptr ? nullptr : state->find_item(key));
      // A moment may keep the padding that the last ranks' weights are saved without.
      const bool fits = flat && flat->dtype().kind == DType::Kind::Float &&
                        (flat->length == weights[rank].length ||
                         (!is_stage_3_ && flat->length > weights[rank].length &&
                          flat->length == round_up(partitions_[partition].rank_offsets.back(),
                                                   2 * std::ssize(files_)) /
                                              std::ssize(files_)));
      if (!fits && rank == 0) return entry;
      if (!fits || (rank > 0 && &flat->dtype() != &entry.by_rank.front().dtype()))
        fail_for_misfit(*files_[rank]);
      entry.by_rank.push_back(*flat);
    }
    return entry;
  }

  /// Adds a parameter's part of the weights or of a moment, and returns its array.
  int add_cut_tensor(const TrainedParameter& parameter, const std::vector<FlatTensor>& by_rank) {
    const Partition& partition = partitions_[parameter.partition];
    const std::int64_t start = partition.offsets[parameter.position];
    ManifestBuilder::Placements pieces;
    if (is_stage_3_) {
      pieces = zero3_pieces(parameter.shape, by_rank, start);
    } else {
      const std::int64_t stop = start + Box::whole(parameter.shape).elements();
      for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
        const std::int64_t begin = std::max(start, partition.rank_offsets[rank]);
        const std::int64_t end = std::min(stop, partition.rank_offsets[rank + 1]);
        by_rank[rank].add_range(parameter.shape, begin - start, end - start,
                                begin - partition.rank_offsets[rank], pieces);
      }
    }
    return builder_->add_tensor(parameter.name, by_rank.front().dtype(), parameter.shape,
                                std::move(pieces));
  }

  ManifestBuilder* builder_;
  bool is_stage_3_;
  RankFiles files_;
  std::vector<Partition> partitions_;
  std::optional<double> steps_;
};

}  // namespace

std::unique_ptr<TrainedState> read_zero_files(ManifestBuilder& builder, const FileSet& files,
                                              const Partitions& partitions, bool is_stage_3) {
  return std::make_unique<ZeroFiles>(builder, files, partitions, is_stage_3);
}

const PickleObject* numbered_item(const PickleObject* container, std::size_t number) {
  if (container == nullptr) return nullptr;
  if (number < container->items.size()) return container->items[number];
  const auto is_it = [&](const PickleObject::Pair& pair) {
    return pair.first->kind == PickleObject::Kind::Integer &&
           std::cmp_equal(pair.first->number, number);
  };
  const auto found = std::ranges::find_if(container->pairs, is_it);
  return found == container->pairs.end() ? nullptr : found->second;
}

}  // namespace shardkeep
