// Decides which files an export has, and which rank writes each. It does no I/O.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "tools/convert/export_folder.h"

namespace shardkeep {

/// The safetensors files of one export.
struct FilePlans {
  struct File {
    std::string name;
    int writer = 0;
    std::vector<NamedArray> tensors = {};

    static auto fields(auto& self) { return std::tie(self.name, self.writer, self.tensors); }
  };

  std::vector<File> files = {};
  /// Whether any writer needs elements that another rank holds.
  bool needs_transfers = false;

  [[nodiscard]] std::vector<std::vector<NamedArray>> shards() const;
  static auto fields(auto& self) { return std::tie(self.files, self.needs_transfers); }
};

/// Deals the tensors to some of the `candidates`, so that each has about as much to write. Where
/// that allows, a tensor goes to the rank that holds most of it. A small model gets one writer.
FilePlans plan_files(const Export& job, const std::vector<NamedArray>& tensors,
                     const std::vector<int>& candidates);

}  // namespace shardkeep
