// All that Orbax's metadata says of a checkpoint's entries. This is the format's Header.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "formats/orbax/folders.h"
#include "formats/orbax/ocdbt.h"
#include "formats/orbax/zarr.h"
#include "manifest/tree.h"

namespace shardkeep {

/// A leaf of an item's tree, or a whole item that is no tree.
struct OrbaxEntry {
  /// The keys that lead to it. An integer key is a position in a list or a tuple.
  std::vector<Key> path = {};
  /// A tensor, a value, or an empty container.
  NodeKind kind = NodeKind::Value;
  /// For a tensor, its Node::type.
  std::string type = {};
  /// For a value: its pickle, or else why it cannot be read.
  std::string pickle = {};
  std::string refusal = {};
  bool is_none_or_empty = false;
  /// For a tensor: how it is stored, and its chunks in row-major order. One that an OCDBT lacks is
  /// nothing.
  ZarrArray array = {};
  std::vector<std::optional<StoredValue>> chunks = {};

  static auto fields(auto& self) {
    return std::tie(self.path, self.kind, self.type, self.pickle, self.refusal,
                    self.is_none_or_empty, self.array, self.chunks);
  }
};

/// Reads the entries of one item. Of the arrays' data, it reads only what stands for a number.
std::vector<OrbaxEntry> read_orbax_entries(Store& store, const OrbaxItem& item);

}  // namespace shardkeep
