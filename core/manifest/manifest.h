// What a checkpoint holds, and where. docs/format.md describes how it is stored.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "base/limits.h"
#include "geometry/box.h"
#include "geometry/dtype.h"
#include "geometry/pieces.h"
#include "manifest/placement.h"
#include "manifest/tree.h"

namespace shardkeep {

/// Who wrote a checkpoint. All but the first are foreign.
enum class Format : std::uint8_t { Native, StockDcp, TorchSave, Safetensors };

/// Ranks in ascending order.
using Ranks = std::vector<int>;

/// How a tensor is cut. Tensors that are cut and held alike share one.
struct Layout {
  Dims shape;
  Pieces pieces;             // unless foreign, they tile the shape
  std::vector<int> holders;  // for each piece, the group of ranks that held it

  /// In one piece.
  static Layout whole(const Dims& shape, int holders) {
    return {shape, Pieces::of(shape, {Box::whole(shape)}), {holders}};
  }
  auto operator<=>(const Layout&) const = default;
};

/// Stored data. Tied tensors are several nodes with one array.
struct Array {
  const DType* dtype = nullptr;
  /// A value is the bytes of a whole zip, in one uint8 piece that needs no further framing.
  bool is_value = false;
  int layout = kNone;
  std::vector<int> rotation{0};  // chooses each piece's writer among its holders
  int lane = 0;                  // chooses each piece's file among its writer's
  /// For each piece, the size of its pickle if it is a tensor subclass, and otherwise 0. Empty if
  /// no piece is.
  std::vector<std::int64_t> opaque_bytes = {};
  /// In a foreign checkpoint, one for each piece.
  std::vector<Placement> placements = {};
  /// In a foreign checkpoint, the name of a dtype that this version lacks. The array then has no
  /// pieces, `dtype` stands for nothing, and only a read of this very array fails.
  std::string unknown_dtype = {};

  [[nodiscard]] std::string_view dtype_name() const {
    return unknown_dtype.empty() ? dtype->name : unknown_dtype;
  }
};

struct PieceId {
  int array = 0;
  int piece = 0;

  auto operator<=>(const PieceId&) const = default;
  static auto fields(auto& self) { return std::tie(self.array, self.piece); }
};

/// A rank writes up to Manifest::lanes files side by side.
struct Stream {
  int rank = 0;
  int lane = 0;

  auto operator<=>(const Stream&) const = default;
};

struct DataFile {
  Stream stream;
  std::int64_t size = 0;          // a foreign file may be longer
  std::int64_t index_offset = 0;  // the index runs from here to the end
  std::uint32_t index_crc = 0;
  std::string name = {};  // only if foreign
};

/// Which end of a run's metric is the best.
enum class Ranking : std::uint8_t {
  Unrecorded,  // the first release saved the step, and nothing tells
  Default,     // nobody has chosen, which means the lowest
  Lowest,
  Highest,
};

/// What a manager saved a checkpoint as.
struct StepLabel {
  std::int64_t step = 0;
  std::optional<double> metric = {};  // finite
  Ranking ranking = Ranking::Default;
  /// Whether the run had gone back, so that all higher steps which were there are abandoned.
  bool abandons_higher_steps = false;
  /// In a copy that has an id of its own, the id that the manager saved the step under.
  std::string original_id = {};

  static auto fields(auto& self) {
    return std::tie(self.step, self.metric, self.ranking, self.abandons_higher_steps,
                    self.original_id);
  }
};

/// What a save through DCP's interface says of itself in .metadata, as stock DCP does.
struct StorageMeta {
  std::string checkpoint_id;
  /// Whether Python has that as a Path, and not as a str.
  bool is_path = false;
  std::string save_id;
  std::vector<std::string> modules;
};

struct Manifest {
  Format format = Format::Native;
  std::string id;
  int world_size = 1;
  int lanes = 1;
  /// Above one, hosts that have the same file may each have a copy of their own.
  int copies = 1;
  std::optional<StepLabel> label;
  /// Whether `convert` wrote it, and so may replace it.
  bool is_converted = false;
  std::optional<StorageMeta> storage_meta;
  std::int64_t block_bytes = limits::kBlockBytes;
  std::vector<Node> nodes;
  /// Set if keys collide once flattened, so that DCP cannot be told the nesting.
  bool flat_names = false;
  std::vector<Array> arrays;
  std::vector<Layout> layouts;
  std::vector<Ranks> holder_sets;
  std::vector<DataFile> files;  // in the order of their streams
  /// Fingerprints of the stock DCP indexes that lay in the directory when it was saved.
  std::vector<std::string> replaces;
  /// The .metadata that a stock checkpoint was read from, for planners that ask for it.
  std::string stock_index;
  /// Names that a safetensors file has left out, each with the stored one that it is tied to.
  std::vector<std::pair<std::string, std::string>> aliases;

  [[nodiscard]] const Layout& layout_of(int array) const { return layouts[arrays[array].layout]; }
  [[nodiscard]] Box box_of(PieceId id) const { return layout_of(id.array).pieces[id.piece]; }
  [[nodiscard]] int holder_set_of(PieceId id) const {
    return layout_of(id.array).holders[id.piece];
  }
  [[nodiscard]] const Ranks& holders_of(PieceId id) const { return holder_sets[holder_set_of(id)]; }
  [[nodiscard]] std::int64_t opaque_bytes(PieceId id) const {
    return arrays[id.array].opaque_bytes.empty() ? 0 : arrays[id.array].opaque_bytes[id.piece];
  }
  /// Whether a piece in shardkeep's own format is a whole zip, and not elements.
  [[nodiscard]] bool is_pickled(PieceId id) const {
    return arrays[id.array].is_value || opaque_bytes(id) > 0;
  }
  [[nodiscard]] std::int64_t piece_bytes(PieceId id) const {
    if (opaque_bytes(id) > 0) return opaque_bytes(id);
    return layout_of(id.array).pieces.elements(id.piece) * arrays[id.array].dtype->size;
  }
  [[nodiscard]] Stream stream_of(PieceId id) const {
    const Array& array = arrays[id.array];
    const Ranks& holders = holders_of(id);
    const auto count = static_cast<int>(holders.size());
    if (count == 1) return {holders.front(), (array.lane + id.piece) % lanes};
    const int turn = array.rotation[id.piece % static_cast<int>(array.rotation.size())] + id.piece;
    return {holders[turn % count], (array.lane + (id.piece / count)) % lanes};
  }
  /// Throws if the manifest lacks that file.
  [[nodiscard]] int file_of(PieceId id) const;
  [[nodiscard]] std::string file_name(int file) const;

  [[nodiscard]] bool is_held_by(int node, int rank) const;
  /// Among the children of a node that has versions, the one that `rank` saved, or kNone.
  [[nodiscard]] int version_of(const std::vector<int>& versions, int rank) const;
  /// Throws if the array has an unknown dtype.
  void require_known_dtype(int array) const;
  /// For messages: each array's first key, in quotes.
  [[nodiscard]] std::vector<std::string> array_names() const;
  /// Those of the arrays that have a piece in one of these files.
  [[nodiscard]] std::vector<std::string> names_in_files(const std::set<int>& numbers) const;

  void for_each_piece(auto visit) const {
    for (int array = 0; array < std::ssize(arrays); ++array) {
      for (int piece = 0; piece < layout_of(array).pieces.size(); ++piece) {
        visit(PieceId{array, piece});
      }
    }
  }
};

}  // namespace shardkeep
