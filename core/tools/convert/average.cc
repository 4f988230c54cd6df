#include "tools/convert/average.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "base/advice.h"
#include "base/contains.h"
#include "formats/json_bounds.h"
#include "load/match/wrappers.h"
#include "tools/convert/exporters.h"

namespace shardkeep {
namespace {

/// One of the checkpoints, and what the options make of it.
struct Summand {
  Summand(const ToolContext& context, const Stores& host_dirs, double share)
      : opened(context, host_dirs), weight(share) {}

  OpenedCheckpoint opened;
  double weight;
  ExportPlan plan = {};
  /// The arrays of the plan's tensors, by their names without wrappers.
  std::map<std::string, int> arrays = {};
};

/// Adds `weight` times each element to its sum. The first source sets the sums.
template <typename Element>
void accumulate(const std::byte* elements, double weight, bool is_first, std::span<double> sums) {
  for (std::size_t i = 0; i < sums.size(); ++i) {
    const double term = weight * load_as<Element>(elements + (i * sizeof(Element)));
    sums[i] = is_first ? term : sums[i] + term;
  }
}

/// Fills the slabs of the last source's arrays with the mean of all sources.
class Mean final : public SlabSource {
 public:
  /// `summands` must outlive this object.
  explicit Mean(std::deque<Summand>& summands) : summands_(&summands) {}

  /// Makes `array` of the last source stand for the mean of these arrays, one of each source.
  void define(int array, std::vector<int> terms) { terms_.emplace(array, std::move(terms)); }

  void fill(const OpenedCheckpoint::Batch& batch) override {
    // A sum and a term take 16 bytes together, so a batch is done in parts.
    const std::int64_t most = summands_->back().opened.batch_bytes() / 16;
    OpenedCheckpoint::Batch copied;
    OpenedCheckpoint::Batch part;
    std::int64_t elements = 0;
    for (const Slab& slab : batch) {
      if (!terms_.contains(slab.array)) {
        copied.push_back(slab);
        continue;
      }
      for (const Box& box : split(slab.view.box, most)) {
        if (elements + box.elements() > most)
          fill_means(std::exchange(part, {}), std::exchange(elements, 0));
        part.push_back(
            {.array = slab.array,
             .view = View::packed(box, *slab.view.dtype, slab.view.address_of(box.offsets))});
        elements += box.elements();
      }
    }
    fill_means(part, elements);
    summands_->back().opened.fill_from_storage(copied);
  }

  void finish_checks() override {
    for (Summand& summand : *summands_) summand.opened.finish_checks_of_storage();
  }

 private:
  void fill_means(const OpenedCheckpoint::Batch& slabs, std::int64_t elements) {
    if (elements == 0) return;
    std::vector<double> sums(elements);
    const Buffer buffer(elements * static_cast<std::int64_t>(sizeof(double)));
    double total = 0;
    bool is_first = true;
    for (std::size_t source = 0; source < summands_->size(); ++source) {
      const double weight = (*summands_)[source].weight;
      if (weight == 0) continue;  // which may be meant to leave out a source with Inf in it
      add_source(source, slabs, buffer, std::exchange(is_first, false), sums);
      total += weight;
    }
    for (double& sum : sums) sum /= total;
    std::byte* means = std::as_writable_bytes(std::span(sums)).data();
    for (const Slab& slab : slabs) {
      const View from = View::packed(slab.view.box, dtype_named("float64"), means);
      copy_box(from, slab.view, from.box);
      means += from.bytes();
    }
  }

  void add_source(std::size_t source, OpenedCheckpoint::Batch slabs, const Buffer& buffer,
                  bool is_first, std::span<double> sums) {
    Summand& summand = (*summands_)[source];
    std::byte* place = buffer.data();
    for (Slab& slab : slabs) {
      slab.array = terms_.at(slab.array)[source];
      // float32 holds every narrower float exactly, and is quicker to cast to.
      const bool is_wide = summand.opened.manifest().arrays[slab.array].dtype->size > 4;
      slab.view = View::packed(slab.view.box, dtype_named(is_wide ? "float64" : "float32"), place);
      place += slab.view.bytes();
    }
    summand.opened.fill_from_storage(slabs);
    for (const Slab& slab : slabs) {
      const auto count = static_cast<std::size_t>(slab.view.box.elements());
      (slab.view.dtype->size > 4 ? accumulate<double> : accumulate<float>)(slab.view.data,
                                                                           summand.weight, is_first,
                                                                           sums.first(count));
      sums = sums.subspan(count);
    }
  }

  std::deque<Summand>* summands_;
  std::map<int, std::vector<int>> terms_;
};

std::vector<double> checked_weights(std::vector<double> weights, std::size_t sources) {
  if (sources == 0) fail(ErrorCode::Usage, "there is nothing to average");
  if (weights.empty()) weights.assign(sources, 1);
  if (weights.size() != sources) {
    fail(ErrorCode::Usage, "there are ", weights.size(), " weights for ", sources,
         " checkpoints; give one for each");
  }
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  if (!std::isfinite(total) || total <= 0)
    fail(ErrorCode::Usage, "the weights must be finite, and add up to more than zero");
  return weights;
}

/// The names of the tensors of a plan without their wrappers, each with its node.
std::vector<std::pair<std::string, int>> bare_tensors(const ExportPlan& plan) {
  std::vector<std::pair<std::string, int>> found;
  for (int i = 0; i < std::ssize(plan.nodes); ++i) {
    if (plan.nodes[i].kind == NodeKind::Tensor)
      found.emplace_back(without_wrappers(dotted_name(plan.nodes, i)), i);
  }
  return found;
}

/// Plans all sources alike. Beside a model's folder, the others take a folder's keys too.
void plan_summands(const ToolContext& context, std::deque<Summand>& summands,
                   ConvertOptions options) {
  std::vector<bool> is_folder;
  is_folder.reserve(summands.size());
  for (Summand& summand : summands)
    is_folder.push_back(!summand.opened.checkpoint().read_model_config(*context.session).empty());
  const bool has_folder = std::ranges::count(is_folder, true) > 0;
  const bool has_other = std::ranges::count(is_folder, false) > 0;
  options.choice.drops_optimizers = true;
  options.choice.is_for_folder = has_folder;
  const std::string prefix = options.choice.prefix;
  for (std::size_t i = 0; i < summands.size(); ++i) {
    // The prefix says where the others have the model that a folder has at its root.
    options.choice.prefix = is_folder[i] && has_other ? "" : prefix;
    Summand& summand = summands[i];
    summand.plan = plan_conversion(context, summand.opened, options);
    for (const auto& [name, node] : bare_tensors(summand.plan)) {
      if (summand.arrays.emplace(name, summand.plan.nodes[node].array).second) continue;
      fail({.code = ErrorCode::Unsupported, .key = name}, "two tensors of ",
           summand.opened.store().path_of(""), " are named ", in_quotes(name), "; leave them out");
    }
  }
}

/// Throws unless the two sources have tensors of the same names and shapes, that are written alike.
void require_alike(Summand& one, Summand& other) {
  const std::string here = one.opened.store().path_of("");
  const std::string there = other.opened.store().path_of("");
  for (const auto& [name, array] : one.arrays) {
    const ErrorDetails details{.code = ErrorCode::Mismatch, .key = name};
    const auto found = other.arrays.find(name);
    if (found == other.arrays.end()) {
      fail(details, in_quotes(name), " is in ", here, " but not in ", there,
           "; average checkpoints of one model, or leave that key out");
    }
    const Dims& shape = one.opened.manifest().layout_of(array).shape;
    const Dims& other_shape = other.opened.manifest().layout_of(found->second).shape;
    if (shape != other_shape) {
      fail(details, in_quotes(name), " has the shape ", shape_text(shape), " in ", here, " but ",
           shape_text(other_shape), " in ", there, "; average checkpoints of one model");
    }
    const DType* dtype = one.plan.dtypes[array];
    const DType* other_dtype = other.plan.dtypes[found->second];
    if (dtype != other_dtype) {
      fail(details, in_quotes(name), " is ", dtype->name, " in ", here, " but ", other_dtype->name,
           " in ", there, "; choose a dtype for the result");
    }
    if (one.opened.manifest().quantized_source(array) != kNone) {
      fail(details, in_quotes(name), " is quantized in ", here, advice(Advice::Dequantize));
    }
  }
}

/// A source's config, or its adapter's, from its folder or its record. Empty if it has none.
nlohmann::json config_of(const ToolContext& context, Summand& summand) {
  for (const char* name : {"adapter_config.json", "config.json"}) {
    const auto& record = summand.plan.record;
    const std::string text =
        record && record->files.contains(name)
            ? record->files.at(name)
            : summand.opened.checkpoint().read_model_config(*context.session, name);
    if (text.empty()) continue;
    auto config = nlohmann::json::parse(bounded_json(text), nullptr, /*allow_exceptions=*/false);
    if (config.is_object()) return config;
  }
  return nlohmann::json::object();
}

/// Throws if the configs show that equal weights would mean something else in the two sources.
/// Adds to `differing` any other fields in which they differ.
void compare_configs(const ToolContext& context, Summand& one, Summand& last,
                     std::set<std::string>& differing) {
  constexpr std::array<std::string_view, 5> kDecisive{"model_type", "peft_type", "lora_alpha",
                                                      "alpha_pattern", "use_rslora"};
  constexpr std::array<std::string_view, 6> kIncidental{
      "dtype",         "torch_dtype", "transformers_version",
      "_name_or_path", "use_cache",   "target_modules"};
  const nlohmann::json config = config_of(context, one);
  const nlohmann::json last_config = config_of(context, last);
  for (const auto& [field, value] : config.items()) {
    if (last_config.value(field, value) == value || contains(kIncidental, field)) continue;
    if (contains(kDecisive, field)) {
      fail({.code = ErrorCode::Mismatch, .key = field}, in_quotes(field), " is ", value.dump(),
           " in ", one.opened.store().path_of(""), " but ", last_config.at(field).dump(), " in ",
           last.opened.store().path_of(""), "; average checkpoints of one model");
    }
    differing.insert(in_quotes(field));
  }
}

/// Defines the mean of each floating-point tensor. Returns the names of all other leaves.
std::vector<std::string> define_means(std::deque<Summand>& summands, Mean& mean) {
  Summand& last = summands.back();
  std::map<std::vector<int>, int> means;
  std::set<int> taken;
  std::vector<std::string> others;
  for (int i = 0; i < std::ssize(last.plan.nodes); ++i) {
    Node& node = last.plan.nodes[i];
    if (!is_leaf(node.kind)) continue;
    const std::string name = dotted_name(last.plan.nodes, i);
    const DType* dtype = last.plan.dtypes[node.array];
    if (dtype->name.starts_with("complex")) {
      fail({.code = ErrorCode::Unsupported, .key = name}, in_quotes(name),
           " is complex, which cannot be averaged; leave it out");
    }
    if (node.kind == NodeKind::Value || dtype->kind != DType::Kind::Float) {
      others.push_back(in_quotes(name));
      continue;
    }
    std::vector<int> terms;
    terms.reserve(summands.size());
    for (const Summand& summand : summands)
      terms.push_back(summand.arrays.at(without_wrappers(name)));
    const auto [entry, is_new] = means.emplace(terms, node.array);
    // Tensors that only the last source has tied get different means.
    if (is_new && !taken.insert(node.array).second) {
      Manifest& manifest = last.opened.checkpoint().manifest_to_map();
      entry->second = manifest.add_mapped(manifest.as_mapped(node.array, name));
      last.plan.dtypes.resize(manifest.arrays.size(), dtype);
      last.plan.is_as_recorded = false;
    }
    if (is_new) mean.define(entry->second, std::move(terms));
    node.array = entry->second;
  }
  return others;
}

}  // namespace

Conversion average(const ToolContext& context, const std::vector<Stores>& sources,
                   std::vector<double> weights, const Destination& destination,
                   const ConvertOptions& options) {
  require_fitting_options(options);
  weights = checked_weights(std::move(weights), sources.size());
  std::deque<Summand> summands;
  for (std::size_t i = 0; i < sources.size(); ++i)
    summands.emplace_back(context, sources[i], weights[i]);
  plan_summands(context, summands, options);

  Summand& last = summands.back();
  Conversion result{.warnings = last.plan.warnings};
  Export job{.context = &context,
             .manifest = &last.opened.manifest(),
             .plan = &last.plan,
             .options = &options,
             .result = &result};
  std::set<std::string> differing;
  for (Summand& summand : summands) {
    require_alike(summand, last);
    require_alike(last, summand);
    compare_configs(context, summand, last, differing);
    require_plain_tensors(summand.opened, summand.plan, options.names);
    job.sources.push_back(&summand.opened);
  }
  if (!differing.empty()) {
    result.warnings.push_back("the sources' configs differ in " +
                              short_list({differing.begin(), differing.end()}));
  }
  Mean mean(summands);
  if (const auto others = define_means(summands, mean); !others.empty()) {
    result.warnings.push_back(
        concat("only floating-point tensors are averaged, so the result has "
               "the last source's ",
               short_list(others)));
  }
  last.opened.read_through(mean);
  write_conversion(job, destination, /*is_copy=*/false);
  return result;
}

}  // namespace shardkeep
