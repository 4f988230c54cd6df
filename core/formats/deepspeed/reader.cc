// Reads the model files, and builds the tree. trained_state.h supplies what the optimizer has.
#include "formats/deepspeed/reader.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>

#include "base/budget.h"
#include "base/contains.h"
#include "formats/deepspeed/flat_tensor.h"
#include "formats/deepspeed/trained_state.h"
#include "formats/torch/pickle_writer.h"

namespace shardkeep {
namespace {

/// The keys of a model file that only describe how it is laid out.
constexpr std::array<std::string_view, 6> kLayoutKeys{
    "module",        "buffer_names",        "param_shapes",
    "shared_params", "frozen_param_shapes", "frozen_param_fragments"};

/// A parameter's key in the state dict. torch's activation checkpointing drops its wrapper's name
/// there, but not from named_parameters().
std::string state_dict_key(std::string name) {
  constexpr std::string_view kWrapper = "_checkpoint_wrapped_module.";
  for (std::size_t at = 0; (at = name.find(kWrapper, at)) != std::string::npos;)
    name.erase(at, kWrapper.size());
  return name;
}

/// The items of a dict in a model file. Empty if it lacks the key, or has None there.
std::span<const PickleObject::Pair> items_under(const TorchFile& file, std::string_view key) {
  const PickleObject* dict = file.root().find_item(key);
  if (dict == nullptr) return {};
  return dict->pairs;
}

/// An integer in a dict, which may be null.
std::optional<std::int64_t> integer_under(const PickleObject* dict, std::string_view key) {
  const PickleObject* value = dict == nullptr ? nullptr : dict->find_item(key);
  if (value == nullptr || value->kind != PickleObject::Kind::Integer) return std::nullopt;
  return value->number;
}

Dims read_shape(const TorchFile& file, const PickleObject& object) {
  return file.naming_errors([&] {
    Dims shape = object.integers();
    require_sound(is_valid_shape(shape), "a parameter has an impossible shape");
    return shape;
  });
}

/// Builds one manifest. run() may be called once.
class DeepSpeedReader {
 public:
  explicit DeepSpeedReader(const std::vector<Header>& headers) : files_(builder_, headers) {}

  Manifest run() {
    find_model_files();
    require_data_parallelism_alone();
    read_partitions();
    builder_.tree().add({});
    if (partitions_.empty()) {  // without ZeRO, the model file has everything as torch gives it
      model_file().add(*model_file().root().find_item("module"), 0, Key::of("model"));
    } else {
      trained_ = files_.list(kUniversalDirectory).empty()
                     ? read_zero_files(builder_, files_, partitions_, is_stage_3_)
                     : read_universal_files(builder_, files_, partitions_);
      compare_counts_of_steps();
      add_model();
      add_optimizer();
    }
    add_other_state();
    return builder_.finish();
  }

 private:
  /// Rank 0's model file, which alone lists the ties.
  [[nodiscard]] const TorchFile& model_file() const { return *model_files_.front(); }

  void find_model_files() {
    const TorchFile* sharded = files_.find_any(kZero3ModelFiles);
    is_stage_3_ = sharded != nullptr;
    if (!is_stage_3_) {
      model_files_ = {&files_.get(kModelFileName)};
      return;
    }
    if (const TorchFile* whole = files_.find(kModelFileName)) {
      whole->fail_with(ErrorCode::Damaged, concat("and ", sharded->name(),
                                                  " are of two saves; move the stale files away"));
    }
    const TorchFile& first = files_.get(kZero3ModelFiles.of(0));
    model_files_ = files_.of_all_ranks(kZero3ModelFiles,
                                       integer_under(&first.root(), "dp_world_size").value_or(1));
    std::vector<std::optional<double>> counts;
    for (const TorchFile* file : model_files_)
      counts.emplace_back(integer_under(&file->root(), "global_steps"));
    require_one_step(model_files_, counts);
  }

  void require_data_parallelism_alone() const {
    const PickleObject& root = model_file().root();
    const PickleObject* module = root.find_item("module");
    if (module == nullptr)
      model_file().fail_with(ErrorCode::Damaged, "is no model file of DeepSpeed's");
    const PickleObject* degrees = root.find_item("checkpoint_parallel_dimensions");
    if (!module->is_mapping() || integer_under(degrees, "pp_degree") > 1)
      fail(ErrorCode::Unsupported, refuse_deepspeed_with("pipeline parallelism"));
    if (integer_under(&root, "mp_world_size") > 1 || integer_under(degrees, "tp_degree") > 1)
      fail(ErrorCode::Unsupported, refuse_deepspeed_with("tensor parallelism"));
  }

  void read_partitions() {
    const PickleObject* groups = model_file().root().find_item("param_shapes");
    Budget entries(limits::kEntries, "entries");
    Budget names(limits::kNameBytes, "bytes in the names of all entries");
    for (std::size_t i = 0; groups != nullptr && i < groups->items.size(); ++i) {
      std::vector<TrainedParameter>& parameters = partitions_.emplace_back();
      entries.spend(1 + std::ssize(groups->item(i).pairs));
      for (const auto& [name, shape] : groups->item(i).pairs) {
        names.spend(std::ssize(name->text));
        parameters.push_back({.name = std::string(name->text),
                              .shape = read_shape(model_file(), *shape),
                              .partition = i,
                              .position = parameters.size()});
      }
    }
    const TorchFile* other = files_.find_any(kOptimizerFiles);
    if (other == nullptr) other = files_.find_any(kBf16OptimizerFiles);
    if (partitions_.empty() && (other != nullptr || is_stage_3_)) {
      fail(ErrorCode::Unsupported,
           refuse_deepspeed_with("partitions, but no list of the parameters in them"));
    }
  }

  /// Sets `doubt_` if the model file may be of another save than the optimizer files. That need not
  /// be so, as an optimizer that was started afresh in mid-run also has another count.
  void compare_counts_of_steps() {
    const auto taken = trained_->steps();
    const auto tried = integer_under(&model_file().root(), "global_steps");
    if (!taken || !tried) return;
    const auto skipped = integer_under(&model_file().root(), "skipped_steps").value_or(0);
    const double expected = static_cast<double>(*tried) - static_cast<double>(skipped);
    // torch counts steps in a float32, which stops at this.
    constexpr double kHighestExact = 1 << 24;
    if (*taken == expected || std::min(*taken, expected) >= kHighestExact) return;
    doubt_ = concat("is in ", model_file().name(), ", which is of step ", *tried,
                    ", but the optimizer in ", trained_->groups_file().name(), " has taken ",
                    std::llround(*taken),
                    " steps. Either the directory has files of two saves, or the optimizer was "
                    "restarted. Leave this key out, or load it from that file by itself");
  }

  /// Adds an object of the model file that may change from step to step.
  void add_changing(const PickleObject& object, int parent, const Key& key) {
    if (doubt_.empty()) {
      model_file().add(object, parent, key);
    } else {
      add_refused(ErrorCode::Damaged, doubt_, parent, key);
    }
  }

  void add_refused(ErrorCode code, const std::string& why, int parent, const Key& key) {
    builder_.add_node(parent, key, builder_.leaf(builder_.add_refused(code, why)));
  }

  /// The arrays of the parameters that do not come from the model file's "module", by key.
  std::map<std::string, int> add_partitioned_parameters() {
    std::map<std::string, int> arrays;
    for (const std::vector<TrainedParameter>& parameters : partitions_) {
      for (const TrainedParameter& parameter : parameters)
        arrays[state_dict_key(parameter.name)] = trained_->add_weight(parameter);
    }
    if (!is_stage_3_) return arrays;
    const auto frozen = items_under(model_file(), "frozen_param_shapes");
    for (std::size_t i = 0; i < frozen.size(); ++i) {
      const std::string name(frozen[i].first->text);
      arrays[state_dict_key(name)] =
          add_frozen_parameter(i, name, read_shape(model_file(), *frozen[i].second));
    }
    return arrays;
  }

  /// In stage 3, each model file has one rank's share of every frozen parameter, all in one order.
  int add_frozen_parameter(std::size_t position, const std::string& name, const Dims& shape) {
    std::vector<FlatTensor> by_rank;
    for (const TorchFile* file : model_files_) {
      const auto fragments = items_under(*file, "frozen_param_fragments");
      const bool has_it = position < fragments.size() && fragments[position].first->text == name;
      const auto flat = FlatTensor::of(*file, has_it ? fragments[position].second : nullptr);
      if (!flat || flat->length != zero3_share(shape, std::ssize(model_files_)) ||
          (!by_rank.empty() && &flat->dtype() != &by_rank.front().dtype())) {
        file->fail_with(ErrorCode::Damaged, concat("lacks its share of ", in_quotes(name),
                                                   ", so it is damaged or of another save"));
      }
      by_rank.push_back(*flat);
    }
    return builder_.add_tensor(name, by_rank.front().dtype(), shape,
                               zero3_pieces(shape, by_rank, /*first=*/0));
  }

  /// Adds the keys of "module" in their order, each from where its true value is.
  void add_model() {
    const int model = builder_.add_node(0, Key::of("model"), {.type = "collections.OrderedDict"});
    std::map<std::string, int> arrays = add_partitioned_parameters();
    std::map<std::string, std::string> tied_to;
    for (const auto& [alias, source] : items_under(model_file(), "shared_params"))
      tied_to[state_dict_key(std::string(alias->text))] = state_dict_key(std::string(source->text));
    std::set<std::string> buffers;
    const PickleObject* buffer_names = model_file().root().find_item("buffer_names");
    for (std::size_t i = 0; buffer_names != nullptr && i < buffer_names->items.size(); ++i)
      buffers.insert(state_dict_key(std::string(buffer_names->item(i).text)));

    std::set<std::string> added;
    for (const auto& [name, value] : items_under(model_file(), "module")) {
      const Key key =
          Key::of(model_file().naming_errors([&, name = name] { return name->string(); }));
      added.insert(key.text);
      const auto tensor =
          model_file().naming_errors([&, value = value] { return TorchTensor::of(*value); });
      const bool is_empty = tensor && Box::whole(tensor->shape).empty();
      const bool is_placeholder = is_stage_3_ && is_empty && !buffers.contains(key.text);
      // Before stage 3, DeepSpeed finds ties by their addresses, which all empty tensors share.
      const bool is_alias = tied_to.contains(key.text) && (is_stage_3_ || !is_empty);
      auto found = arrays.find(key.text);
      if (found == arrays.end() && is_alias) found = arrays.find(tied_to[key.text]);
      if (found != arrays.end()) {
        builder_.add_node(model, key, builder_.leaf(found->second));
      } else if (!tensor || buffers.contains(key.text)) {
        add_changing(*value, model, key);
      } else if (!is_placeholder) {
        add_stored_parameter(*value, model, key, is_alias ? tied_to[key.text] : key.text);
      } else if (!is_alias) {  // an alias has gone with its source, by exclude_frozen_parameters
        add_refused(ErrorCode::Unsupported,
                    "was neither frozen nor in the optimizer, so DeepSpeed has not saved it", model,
                    key);
      }
    }
    for (const auto& [key, array] : arrays) {
      if (!added.contains(key)) builder_.add_node(model, Key::of(key), builder_.leaf(array));
    }
  }

  /// Adds a frozen parameter of stage 1 or 2. All that have the same `source` are tied.
  void add_stored_parameter(const PickleObject& tensor, int model, const Key& key,
                            const std::string& source) {
    if (const auto known = frozen_arrays_.find(source); known != frozen_arrays_.end()) {
      builder_.add_node(model, key, builder_.leaf(known->second));
      return;
    }
    model_file().add(tensor, model, key);
    frozen_arrays_[source] = builder_.tree().nodes().back().array;
  }

  void add_optimizer() {
    const int optimizer =
        builder_.add_node(0, Key::of("optimizer"), {.note = concat(kOptimizerNote, "model")});
    const int state = builder_.add_node(optimizer, Key::of("state"), {});
    for (const std::vector<TrainedParameter>& parameters : partitions_) {
      for (const TrainedParameter& parameter : parameters) {
        if (!trained_->has_state(parameter)) continue;
        trained_->add_state(parameter,
                            builder_.add_node(state, Key::of(state_dict_key(parameter.name)), {}));
      }
    }
    const int list = builder_.add_node(optimizer, Key::of("param_groups"),
                                       {.kind = NodeKind::List, .note = std::string(kGroupsNote)});
    const PickleObject* groups = trained_->groups();
    if (groups == nullptr) {  // as with elastic_checkpoint; a live optimizer then keeps its options
      for (std::size_t i = 0; i < partitions_.size(); ++i) {
        add_group(builder_.add_node(list, Key::of(static_cast<std::int64_t>(i)), {}), {}, {i});
      }
      return;
    }
    std::vector<bool> is_listed(partitions_.size());
    for (std::int64_t i = 0; i < std::ssize(groups->items); ++i) {
      const PickleObject& group = groups->item(i);
      add_group(builder_.add_node(list, Key::of(i), {}), group.pairs,
                partitions_in(group, is_listed));
    }
  }

  /// The partition groups of one of the optimizer's groups. None may be listed twice.
  std::vector<std::size_t> partitions_in(const PickleObject& group,
                                         std::vector<bool>& is_listed) const {
    return trained_->groups_file().naming_errors([&] {
      std::vector<std::size_t> numbers;
      for (const PickleObject* item : group.field("params").items) {
        const auto number = static_cast<std::size_t>(item->integer());
        require_sound(number < is_listed.size() && !is_listed[number],
                      "the optimizer's groups do not fit the parameters");
        is_listed[numbers.emplace_back(number)] = true;
      }
      return numbers;
    });
  }

  /// Fills in a group with its options, and with the names of the parameters of these partitions.
  void add_group(int node, std::span<const PickleObject::Pair> options,
                 const std::vector<std::size_t>& partitions) {
    const TorchFile& file = trained_->groups_file();
    for (const auto& [key, value] : options) {
      if (key->text != "params" && key->text != "param_names")
        file.add(*value, node, Key::of(std::string(key->text)));
    }
    PickleWriter names;
    names.list([&] {
      for (const std::size_t partition : partitions) {
        for (const TrainedParameter& one : partitions_[partition])
          names.string(state_dict_key(one.name));
      }
    });
    builder_.add_node(node, Key::of("params"),
                      builder_.leaf(builder_.add_value(names.finish(), file.number())));
  }

  /// Adds DeepSpeed's counters and config, and what the user passed as client_state.
  void add_other_state() {
    for (const auto& [name, value] : model_file().root().pairs) {
      const bool is_taken = name->text == "model" || (name->text == "optimizer" && trained_);
      const bool is_absent = value->kind == PickleObject::Kind::None && name->text == "optimizer";
      if (contains(kLayoutKeys, name->text) || is_absent) continue;
      const Key key = name->kind == PickleObject::Kind::Integer
                          ? Key::of(name->number)
                          : Key::of(concat(is_taken ? "client_" : "", name->text));
      add_changing(*value, 0, key);
    }
  }

  ManifestBuilder builder_{Format::DeepSpeed};
  FileSet files_;
  bool is_stage_3_ = false;
  RankFiles model_files_;
  Partitions partitions_;
  std::unique_ptr<TrainedState> trained_;
  /// If the model file may be of another save: the refusal for what it has. Otherwise empty.
  std::string doubt_;
  std::map<std::string, int> frozen_arrays_;
};

}  // namespace

Manifest read_deepspeed(const std::vector<Header>& headers) {
  return DeepSpeedReader(headers).run();
}

}  // namespace shardkeep
