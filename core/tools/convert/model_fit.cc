#include "tools/convert/model_fit.h"

#include <algorithm>
#include <tuple>

#include "formats/model_folder.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

/// Runs trials, and edits the config between them, until the tensors fit or plainly cannot.
class ModelFitter {
 public:
  ModelFitter(const Export& job, const std::vector<NamedArray>& tensors, const Shapes& reference,
              std::string& config, Names& changed)
      : job_(&job),
        tensors_(&tensors),
        shapes_(shapes_of(job, tensors)),
        reference_(&reference),
        config_(&config),
        changed_(&changed) {}

  std::optional<ModelFit> run() {
    TrialResult trial = try_with(*config_);
    if (trial.fits.empty()) return leave_unchecked(trial.skip_reason);
    if (names_own_model_code(*config_) && !is_exact(trial.fits.front()))
      return leave_unchecked("the model has code of its own, which is not run");
    if (!choose(trial).is_filled() && mend_vocabulary(trial)) trial = try_with(*config_);
    if (trial.fits.empty())
      fail(ErrorCode::Mismatch, "transformers rejects the config's new size: ", trial.skip_reason);

    ModelFit fit = choose(trial);
    require_filled(fit);
    if (trial.is_first_named && fit.architecture != trial.fits.front().architecture) {
      set_architecture(*config_, fit.architecture);
      changed_->emplace_back("architectures");
    }
    require_layers_used(*job_, unexplained(fit));
    return resolve_ties(std::move(fit));
  }

 private:
  /// Runs a trial with this config, unless it is one that transformers cannot try.
  [[nodiscard]] TrialResult try_with(const std::string& config) const {
    if (config_string(config, "model_type").empty())
      return {.skip_reason = "the config has no model_type"};
    if (!config_string(config, "quant_method").empty())
      return {.skip_reason = "the model is quantized"};
    if (!job_->options->trial) return {.skip_reason = "only Python can call transformers"};
    TrialResult trial = job_->options->trial(config, shapes_);
    job_->context->session->poll()();
    return trial;
  }

  /// Records in the result why transformers has not checked the export.
  [[nodiscard]] std::optional<ModelFit> leave_unchecked(const std::string& skip_reason) const {
    job_->result->unchecked_because = skip_reason;
    return std::nullopt;
  }

  /// The unused tensors, without those that the model was published with.
  [[nodiscard]] Names unexplained(const ModelFit& fit) const {
    // A trial reports the model's names, which a published file need not have.
    const auto is_published = [&](const auto& one) { return reference_->contains(one.first); };
    if (std::ranges::all_of(shapes_, is_published)) return {};
    Names names = fit.unused;
    std::erase_if(names, [&](const std::string& name) {
      return reference_->contains(name) || is_obsolete_buffer(name);
    });
    return names;
  }

  [[nodiscard]] bool is_exact(const ModelFit& fit) const {
    return fit.is_filled() && unexplained(fit).empty();
  }

  /// The fit of the class that the export is for. That is the one which the config names, unless
  /// the export has a new head, which just one other class takes.
  [[nodiscard]] const ModelFit& choose(const TrialResult& trial) const {
    const ModelFit& first = trial.fits.front();
    if (trial.is_first_named && unexplained(first).empty()) return first;
    // Names count before shapes, so that a head of a new size is found, and then refused.
    const auto distance = [&](const ModelFit& fit) {
      return std::tuple(!fit.error.empty(), fit.missing.size() + unexplained(fit).size(),
                        fit.unused.size(), fit.mismatched.size());
    };
    const ModelFit& nearest = *std::ranges::min_element(trial.fits, {}, distance);
    if (!trial.is_first_named) return nearest;
    if (!nearest.error.empty() || !nearest.missing.empty() || !unexplained(nearest).empty())
      return first;
    Names equals;
    for (const ModelFit& fit : trial.fits) {
      if (fit.is_filled() && distance(fit) == distance(nearest)) equals.push_back(fit.architecture);
    }
    if (equals.size() > 1) {
      fail(ErrorCode::Mismatch, "the config is that of a ", first.architecture,
           ", but the tensors are those of one of ", short_list(equals),
           "; name the right one in the config's architectures");
    }
    return nearest;
  }

  /// Gives the config the vocabulary of the tensors. Returns whether that has changed it.
  bool mend_vocabulary(const TrialResult& trial) {
    if (!set_vocabulary(*job_, *tensors_, choose(trial).mismatched, *config_)) return false;
    changed_->emplace_back("vocab_size");
    return true;
  }

  /// Throws unless every weight of the model gets a tensor of its shape.
  void require_filled(const ModelFit& fit) const {
    if (!fit.error.empty()) {
      fail(ErrorCode::Mismatch, "from_pretrained would fail to load the tensors into a ",
           fit.architecture, " (", fit.error, "); ", kPassOwnConfig);
    }
    if (!fit.missing.empty())
      fail_for_missing(*job_, shapes_, fit.missing, fit.architecture, /*more=*/"");
    if (fit.mismatched.empty()) return;
    const auto& [name, shape] = *fit.mismatched.begin();
    fail_for_shape(shapes_, name, shape);
  }

  /// Unties the config if tensors that the model ties were trained apart, because loaders other
  /// than transformers 5 would put one in the place of the other. Returns the fit of the final
  /// config.
  ModelFit resolve_ties(ModelFit fit) {
    const auto array_of = [&](const std::string& name) {
      const auto found = std::ranges::find(*tensors_, name, &NamedArray::name);
      return found == tensors_->end() ? kNone : found->array;
    };
    const auto apart = std::ranges::find_if(fit.ties, [&](const auto& tie) {
      const int one = array_of(tie.first);
      const int other = array_of(tie.second);
      return one != kNone && other != kNone && !have_same_elements(*job_, one, other);
    });
    if (apart == fit.ties.end()) return fit;
    if (!fit.computes_with_tie_flag) {
      std::string untied = *config_;
      set_untied(untied);
      const TrialResult trial = try_with(untied);
      const auto same = std::ranges::find(trial.fits, fit.architecture, &ModelFit::architecture);
      if (same != trial.fits.end() && same->is_filled() && same->ties.size() < fit.ties.size()) {
        *config_ = untied;
        changed_->emplace_back("tie_word_embeddings");
        return *same;
      }
    }
    warn_of_kept_tie(*job_, apart->first);
    fit.ties.clear();  // so that every tensor is stored
    return fit;
  }

  const Export* job_;
  const std::vector<NamedArray>* tensors_;
  Shapes shapes_;
  const Shapes* reference_;
  std::string* config_;
  Names* changed_;
};

}  // namespace

std::optional<ModelFit> fit_model(const Export& job, const std::vector<NamedArray>& tensors,
                                  const Shapes& reference, std::string& config, Names& changed) {
  return ModelFitter(job, tensors, reference, config, changed).run();
}

}  // namespace shardkeep
