// The index of a long run: one file in the root with what is known of each finished step.
//
// It spares a restart from opening every step's directory. It is only a cache: a step that it lacks
// is inspected, and so is any step before it is restored, relied on or deleted.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "manager/step.h"

namespace shardkeep {

std::string step_index_name(const std::string& id);
/// The id in such a name.
std::optional<std::string> step_index_id(std::string_view name);

/// Whether the step stays as it is until somebody saves or deletes it, and so may be indexed.
/// One without a .metadata is not final: a power cut may still undo its commit.
bool is_final(const Step& step);

/// The text of an index of those steps that are final.
std::string encode_step_index(const std::vector<Step>& steps);
bool has_indexed_step(std::string_view text, std::int64_t step);
/// The steps in an index. Nothing if it is damaged, or of a later version.
std::optional<std::vector<Step>> decode_step_index(std::string_view text);

}  // namespace shardkeep
