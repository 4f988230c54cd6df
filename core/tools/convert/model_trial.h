// A trial load: transformers is asked what from_pretrained would make of an export, before a byte
// of that is written. The front end supplies the trial, and the core decides what follows from it.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "geometry/box.h"

namespace shardkeep {

/// The shape of each tensor, by its name.
using Shapes = std::map<std::string, Dims>;

/// How the tensors fit one model class. The names are the model's own.
struct ModelFit {
  std::string architecture;
  /// The model's weights that no tensor fills.
  std::vector<std::string> missing = {};
  /// The tensors that the model has no place for.
  std::vector<std::string> unused = {};
  /// The model's shape of each weight whose tensor has another.
  Shapes mismatched = {};
  /// What from_pretrained raised, if it did.
  std::string error = {};
  /// Each weight that the model ties to another, with that other.
  std::vector<std::pair<std::string, std::string>> ties = {};
  /// Whether tie_word_embeddings also changes what the model computes, as it scales T5's logits.
  bool computes_with_tie_flag = false;

  /// Whether every weight of the model gets a tensor. Some tensors may still be unused.
  [[nodiscard]] bool is_filled() const {
    return missing.empty() && mismatched.empty() && error.empty();
  }
};

/// What transformers has answered.
struct TrialResult {
  /// Why no trial could be made, such as "transformers is not installed". Then there are no fits.
  std::string skip_reason = {};
  /// Whether the first fit is that of a class which the config names in `architectures`.
  bool is_first_named = false;
  /// Unless the named class fits exactly, all the other classes of its kind of model follow.
  std::vector<ModelFit> fits = {};
};

/// Runs a trial with the text of config.json and the tensors' shapes. It is called on the
/// converting thread.
using ModelTrial = std::function<TrialResult(const std::string&, const Shapes&)>;

}  // namespace shardkeep
