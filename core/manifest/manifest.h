// The manifest: what a checkpoint holds, and where. docs/format.md describes how it is stored.
//
//   nodes        the saved tree; each leaf refers to an array
//   arrays       the stored tensors and values; each has a dtype and refers to a layout
//   layouts      a shape, cut into pieces; each piece refers to a holder set
//   holder_sets  sets of ranks
//   files        the data files
//
// A job has tensors times ranks pieces, so the native format does not list the file of each. A
// formula gives it: see Manifest::stream_of().
#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "base/error.h"
#include "base/fingerprint.h"
#include "base/limits.h"
#include "base/run_list.h"
#include "geometry/box.h"
#include "geometry/dtype.h"
#include "geometry/pieces.h"
#include "manifest/mapped_tensor.h"
#include "manifest/placement.h"
#include "manifest/tree.h"

namespace shardkeep {

/// The format of a checkpoint. All but the first are "foreign": another program wrote them. Each
/// has a row in formats/format_table.h.
enum class Format : std::uint8_t {
  Native,
  StockDcp,
  TorchSave,
  Safetensors,
  DeepSpeed,
  PerRankFiles,
  Orbax,
  Megatron,
};

/// Ranks in ascending order.
using Ranks = std::vector<int>;

/// How a tensor is cut into pieces, and which ranks held each. Tensors that are cut and held alike
/// share one layout.
struct Layout {
  Dims shape;
  /// In a native checkpoint the pieces tile the shape. A foreign one may have gaps and overlaps.
  Pieces pieces;
  /// For each piece, its holder set, as an index into Manifest::holder_sets. A piece's holder set
  /// is the ranks that had a replica of it. Just one of them writes it.
  RunList holders;

  /// The layout of a tensor in one piece.
  static Layout whole(const Dims& shape, int holders) {
    return {.shape = shape, .pieces = Pieces::of(shape, {Box::whole(shape)}), .holders = {holders}};
  }
  auto operator<=>(const Layout&) const = default;
};

/// One stored tensor or value. Tied tensors are several nodes with one array.
struct Array {
  const DType* dtype = nullptr;
  /// True for a value, which is any other Python object. Its data is a whole zip as torch.save
  /// writes one, in one piece of uint8.
  bool is_value = false;
  int layout = kNone;

  // Only in a native checkpoint:

  /// Chooses each piece's writer among its holders: see Manifest::stream_of(). It has one number
  /// for all pieces, or one for each.
  std::vector<int> rotation{0};
  /// The lane of the array's first piece.
  int lane = 0;
  /// For each piece, the size of its pickle if it is a tensor subclass, and otherwise 0. Empty if
  /// no piece is.
  std::vector<std::int64_t> opaque_bytes = {};

  // Only in a foreign checkpoint:

  /// For each piece, where it lies.
  std::vector<Placement> placements = {};
  /// The name of the dtype, if this version does not know it. The array then has no pieces, `dtype`
  /// stands for nothing, and only a read of this very array fails.
  std::string unknown_dtype = {};

  /// If a foreign array cannot be read, or a layout map could not make it: why, as the end of a
  /// sentence about its key. The array then has no pieces, and only a read of it fails.
  std::string refusal = {};
  ErrorCode refusal_code = ErrorCode::Unsupported;

  // Only in the copy that a load or a tool has opened (load/map/):

  /// For a quantized tensor, the array with its scales.
  int scales = kNone;
  /// Set if a layout map has made the array of others. It then has no pieces.
  std::shared_ptr<const MappedTensor> mapped = {};
  /// For messages: the key that it was saved under, in case a layout map takes that away.
  std::string former_key = {};

  [[nodiscard]] bool is_readable() const { return unknown_dtype.empty() && refusal.empty(); }
  [[nodiscard]] bool has_kept_part() const { return mapped && mapped->has_kept_part(); }
  [[nodiscard]] std::string_view dtype_name() const {
    return unknown_dtype.empty() ? dtype->name : unknown_dtype;
  }
};

/// One piece: an index into Manifest::arrays, and one into the pieces of that array's layout.
struct PieceId {
  int array = 0;
  int piece = 0;

  auto operator<=>(const PieceId&) const = default;
  static auto fields(auto& self) { return std::tie(self.array, self.piece); }
};

/// Which data file of a save is meant. A rank writes up to Manifest::lanes files at once, a thread
/// for each, and a lane is one of them.
struct Stream {
  int rank = 0;
  int lane = 0;

  auto operator<=>(const Stream&) const = default;
};

/// One file that holds pieces.
struct DataFile {
  /// Only in a native checkpoint, as are the two fields of the index.
  Stream stream = {};
  /// In bytes. See FormatTraits::may_have_longer_files.
  std::int64_t size = 0;
  /// Where the file's index begins. It runs to the end of the file.
  std::int64_t index_offset = 0;
  std::uint32_t index_crc = 0;
  /// The CRC-32 of the whole file. It is stored only with Manifest::has_file_crcs.
  std::uint32_t crc = 0;
  /// Of a stable file, a hash of its pieces. Two files with the same one hold the same.
  std::optional<Fingerprint> content = {};
  /// Only in a foreign checkpoint. A native file's name follows from its number.
  std::string name = {};
};

/// Which end of a run's metric is the best.
enum class Ranking : std::uint8_t {
  Unrecorded,  // the first release saved the step, and nothing tells
  Default,     // nobody has chosen, which means the lowest
  Lowest,
  Highest,
};

/// What a manager records in the checkpoint of a step.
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
  /// Whether Python has `checkpoint_id` as a Path, and not as a str.
  bool is_path = false;
  std::string save_id;
  std::vector<std::string> modules;
};

/// The description of one checkpoint. A Manifest comes about in three ways:
///
/// - A load decodes it from the stored record, manifest.<id>.json (formats/native/manifest_json.h).
///   All fields are set but those "only in a foreign checkpoint".
/// - A save builds it as its plan (save/plan/). Planning sets the contents, `world_size`, `lanes`
///   and each file's stream. The fields "of one save" are set once the directory has been listed,
///   and each file's size and index once it is written. The commit then stores it.
/// - A load builds it from a foreign checkpoint's headers (formats/manifest_builder.h). The fields
///   "only in a native checkpoint" keep their defaults, and all pieces have holder set 0.
///
/// A load that selects, renames or maps keys then changes its own copy, which is never stored.
struct Manifest {
  Format format = Format::Native;
  /// How many ranks saved. 0 in a foreign checkpoint that does not tell.
  int world_size = 1;

  // The contents:

  std::vector<Node> nodes;
  /// True if keys collide once flattened, so that DCP cannot be told the nesting.
  bool flat_names = false;
  std::vector<Array> arrays;
  std::vector<Layout> layouts;
  /// The sets of ranks that Layout::holders and Node::holders refer to. The JSON calls them
  /// "groups".
  std::vector<Ranks> holder_sets;
  /// In a native checkpoint, in the order of their streams. A file's position is its number.
  std::vector<DataFile> files;

  // Only in a native checkpoint:

  /// The most data files that one rank writes, not counting stable ones.
  int lanes = 1;
  /// So many arrays, from the first, are stable (save/plan/stable_arrays.h). They lie in stable
  /// files, which are in so many further lanes.
  int stable_arrays = 0;
  int stable_lanes = 0;
  /// The bytes of a piece that one checksum covers.
  std::int64_t block_bytes = limits::kBlockBytes;

  // Only in a native checkpoint, and of one save: set anew even where a cached plan is reused.

  std::string id;
  /// How many hosts may have a copy of each data file.
  int copies = 1;
  /// Whether DataFile::crc is stored, so that whole files can be checked as they are copied.
  bool has_file_crcs = false;
  /// Set if a manager saved it.
  std::optional<StepLabel> label;
  /// Whether `convert` wrote it, and so may replace it.
  bool is_converted = false;
  std::optional<StorageMeta> storage_meta;
  /// Fingerprints of the stock DCP indexes that lay in the directory when it was saved.
  std::vector<std::string> replaces;

  // Only in a foreign checkpoint:

  /// The .metadata that a checkpoint of stock DCP was read from, for planners that ask for it.
  std::string stock_index;
  /// Names that a safetensors file has left out, each with the stored one that it is tied to.
  std::vector<std::pair<std::string, std::string>> aliases;
  /// Above zero for one rank's file of DTensors: how many other ranks have the rest of them.
  int other_ranks = 0;

  [[nodiscard]] const Layout& layout_of(int array) const { return layouts[arrays[array].layout]; }
  [[nodiscard]] Box box_of(PieceId id) const { return layout_of(id.array).pieces[id.piece]; }
  [[nodiscard]] int holder_set_of(PieceId id) const {
    return static_cast<int>(layout_of(id.array).holders[id.piece]);
  }
  [[nodiscard]] const Ranks& holders_of(PieceId id) const { return holder_sets[holder_set_of(id)]; }
  [[nodiscard]] std::int64_t opaque_bytes(PieceId id) const {
    return arrays[id.array].opaque_bytes.empty() ? 0 : arrays[id.array].opaque_bytes[id.piece];
  }
  /// Whether a piece of a native checkpoint is a whole zip, and not elements.
  [[nodiscard]] bool is_pickled(PieceId id) const {
    return arrays[id.array].is_value || opaque_bytes(id) > 0;
  }
  /// The size of a piece, without the framing that its file has around it.
  [[nodiscard]] std::int64_t piece_bytes(PieceId id) const {
    if (opaque_bytes(id) > 0) return opaque_bytes(id);
    return layout_of(id.array).pieces.elements(id.piece) * arrays[id.array].dtype->size;
  }

  /// Which rank writes a piece of a native checkpoint, and to which of its lanes. For piece p,
  /// whose holder set has the n ranks `holders`:
  ///
  ///     rank = holders[(rotation[p % rotation.size()] + p) % n]
  ///     lane = (array.lane + p / n) % lanes
  ///
  /// So an array's pieces are dealt round-robin to their holders, and each holder deals its share
  /// round-robin to its lanes. `rotation` and `lane` say where the two rounds begin, and the
  /// planner chooses them to balance the load. A stable array goes round the stable lanes instead.
  ///
  /// For example, take 4 pieces that ranks {2, 5} both hold, with 2 lanes, rotation {1} and lane 0.
  /// Pieces 0 to 3 go to the streams (5, 0), (2, 0), (5, 1) and (2, 1). If those are all the files,
  /// piece 0 is in the third of them: data.<id>/2.distcp.
  [[nodiscard]] Stream stream_of(PieceId id) const { return stream_of(id, holders_of(id)); }
  /// The same, for a caller that has holders_of(id) at hand.
  [[nodiscard]] Stream stream_of(PieceId id, std::span<const int> holders) const {
    const Array& array = arrays[id.array];
    const auto count = static_cast<int>(holders.size());
    const auto lane_at = [&](int turn) {
      return id.array < stable_arrays ? lanes + (turn % stable_lanes) : turn % lanes;
    };
    if (count == 1) return {.rank = holders.front(), .lane = lane_at(array.lane + id.piece)};
    const int turn = array.rotation[id.piece % static_cast<int>(array.rotation.size())] + id.piece;
    return {.rank = holders[turn % count], .lane = lane_at(array.lane + (id.piece / count))};
  }
  [[nodiscard]] int all_lanes() const { return lanes + stable_lanes; }
  [[nodiscard]] bool is_stable_file(int file) const { return files[file].stream.lane >= lanes; }
  /// The number of the file that holds a piece. Throws ErrorCode::Damaged if `files` lacks it.
  [[nodiscard]] int file_of(PieceId id) const;
  /// The name of a file, relative to the checkpoint.
  [[nodiscard]] std::string file_name(int file) const;

  /// Whether `rank` saved this node.
  [[nodiscard]] bool is_held_by(int node, int rank) const;
  /// Among the children of a node that has versions, the one that `rank` saved, or kNone.
  [[nodiscard]] int version_of(const std::vector<int>& versions, int rank) const;
  /// The array, which must be a tensor, as a part for a layout map. `key` is for messages.
  [[nodiscard]] MappedTensor as_mapped(int array, const std::string& key) const;
  /// Appends an array of this shape that has no pieces, and returns its number.
  int add_unstored(const Dims& shape, Array array);
  /// The same for a mapped tensor.
  int add_mapped(MappedTensor tensor);
  /// If the array has quantized elements that are not dequantized: a stored array that has them.
  /// Otherwise kNone.
  [[nodiscard]] int quantized_source(int array) const;
  /// Throws if the array has an unknown dtype, or a refusal.
  void require_readable(int array) const;
  /// For messages: each array's first key, in quotes.
  [[nodiscard]] std::vector<std::string> array_names() const;
  /// For messages: the keys, in quotes, of the arrays that have a piece in one of these files.
  [[nodiscard]] std::vector<std::string> names_in_files(const std::set<int>& numbers) const;

  /// Calls `visit(PieceId)` in the order of array and piece, which is their order in each file.
  void for_each_piece(auto visit) const {
    for (int array = 0; array < std::ssize(arrays); ++array) {
      for (int piece = 0; piece < layout_of(array).pieces.size(); ++piece) {
        visit(PieceId{array, piece});
      }
    }
  }
};

/// Says who saved these versions of a node, for messages: "2 versions (ranks 0, 1 | rank 2)".
std::string describe_holders(const Manifest& manifest, const std::vector<int>& versions);

}  // namespace shardkeep
