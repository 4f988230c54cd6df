#include "save/plan/assign_writers.h"

#include <algorithm>
#include <functional>
#include <map>
#include <span>
#include <utility>

namespace shardkeep {
namespace {

/// Pieces [first, end) of an array, whose writers one rotation decides. That rotation is chosen for
/// the `largest` of them, which has `bytes`.
struct Choice {
  bool has_several_holders;
  std::int64_t bytes;
  PieceId largest;
  int first;
  int end;
};

/// Balances the stable arrays, or else the others. It keeps the bytes of those that each rank and
/// host has been given so far.
class Balancer {
 public:
  Balancer(Manifest& manifest, const std::vector<int>& host_of, bool is_for_stable)
      : manifest_(&manifest),
        first_array_(is_for_stable ? 0 : manifest.stable_arrays),
        end_array_(is_for_stable ? manifest.stable_arrays
                                 : static_cast<int>(manifest.arrays.size())),
        host_of_(&host_of),
        rank_load_(manifest.world_size),
        host_load_(manifest.world_size) {
    for (const Layout& layout : manifest.layouts) {
      elements_.push_back(layout.pieces.element_counts());
    }
    for (const Ranks& ranks : manifest.holder_sets) {
      lone_holders_.push_back(ranks.size() == 1 ? ranks.front() : kNone);
    }
  }

  /// Chooses the writers. Returns the most bytes that any rank writes.
  std::int64_t choose_rotations() {
    for (const Choice& choice : list_choices()) {
      const auto count = static_cast<int>(manifest_->holders_of(choice.largest).size());
      // Piece i is written by holder (rotation + i) % count, which is solved for the rotation here.
      manifest_->arrays[choice.largest.array].rotation[choice.first] =
          (choose_holder(choice) + count - (choice.largest.piece % count)) % count;
      for_each_write(choice.largest.array, choice.first, choice.end,
                     [&](Stream stream, std::int64_t bytes) {
                       rank_load_[stream.rank] += bytes;
                       host_load_[(*host_of_)[stream.rank]] += bytes;
                     });
    }
    return std::ranges::max(rank_load_);
  }

  /// Spreads each writer's pieces over so many lanes from `first_lane`, which the manifest must
  /// have for these arrays, and lists the files that get any.
  void choose_lanes(int first_lane, int lanes) {
    Dims load = lanes == 1 ? rank_load_ : fill_lanes(first_lane, lanes);
    for (int stream = 0; stream < std::ssize(load); ++stream) {
      if (load[stream] == 0) continue;
      manifest_->files.push_back(
          {.stream = {.rank = stream / lanes, .lane = first_lane + (stream % lanes)}});
    }
  }

 private:
  /// The small pieces that one holder of a large holder set has taken in a row.
  struct Bundle {
    int holder = 0;
    std::int64_t bytes = 0;
  };

  [[nodiscard]] std::int64_t bytes_of(PieceId id) const {
    const Array& array = manifest_->arrays[id.array];
    const std::int64_t opaque = manifest_->opaque_bytes(id);
    return opaque > 0 ? opaque : elements_[array.layout][id.piece] * array.dtype->size;
  }

  /// Calls `visit` with the stream and the size of each of an array's pieces [first, end).
  void for_each_write(int number, int first, int end, auto visit) const {
    const Array& array = manifest_->arrays[number];
    RunList::Cursor holders(manifest_->layouts[array.layout].holders, first);
    RunList::Cursor elements(elements_[array.layout], first);
    for (PieceId id{number, first}; id.piece < end; ++id.piece) {
      const std::int64_t bytes = elements.next() * array.dtype->size;
      const std::int64_t opaque = manifest_->opaque_bytes(id);
      const std::int64_t holder_set = holders.next();
      const int lone = lone_holders_[holder_set];
      visit(lone == kNone ? manifest_->stream_of(id, manifest_->holder_sets[holder_set])
                          : manifest_->stream_of(id, std::span(&lone, 1)),
            opaque > 0 ? opaque : bytes);
    }
  }

  /// Returns the first of an array's largest pieces.
  [[nodiscard]] PieceId largest_piece(int array) const {
    PieceId largest{array, 0};
    const auto consider = [&](int piece) {
      if (bytes_of({array, piece}) > bytes_of(largest)) largest.piece = piece;
    };
    for (int piece = 0; piece < std::ssize(manifest_->arrays[array].opaque_bytes); ++piece) {
      consider(piece);
    }
    for (const RunList::Run& run : elements_[manifest_->arrays[array].layout].runs()) {
      consider(run.step > 0 ? run.position + run.count - 1 : run.position);
    }
    return largest;
  }

  [[nodiscard]] Choice choice_of(PieceId largest, int first, int end) const {
    return {.has_several_holders = manifest_->holders_of(largest).size() > 1,
            .bytes = bytes_of(largest),
            .largest = largest,
            .first = first,
            .end = end};
  }

  /// Returns the choices in the order in which to make them: the forced ones, and then by size.
  std::vector<Choice> list_choices() {
    std::vector<Choice> choices;
    for (int array = first_array_; array < end_array_; ++array) {
      const RunList& holders = manifest_->layout_of(array).holders;
      const int pieces = holders.size();
      if (pieces == 0) continue;
      // A sharded tensor has pieces in proportion to the ranks, and one rotation keeps the manifest
      // small. A replicated one has few, and can afford a rotation for each.
      if (manifest_->holder_sets[holders[0]].size() == 1 || !holders.is_constant()) {
        choices.push_back(choice_of(largest_piece(array), 0, pieces));
        continue;
      }
      manifest_->arrays[array].rotation.assign(pieces, 0);
      for (int i = 0; i < pieces; ++i) choices.push_back(choice_of({array, i}, i, i + 1));
    }
    const auto unforced =
        std::ranges::partition(choices, std::logical_not{}, &Choice::has_several_holders);
    std::ranges::sort(unforced, {}, [](const Choice& choice) {
      return std::pair(-choice.bytes, choice.largest);
    });
    return choices;
  }

  /// Returns the writer of a choice's largest piece, as a position among that piece's holders.
  int choose_holder(const Choice& choice) {
    const Ranks& holders = manifest_->holders_of(choice.largest);
    const auto idlest = [&] {
      const auto found = std::ranges::min_element(holders, {}, [&](int rank) {
        return std::pair(host_load_[(*host_of_)[rank]], rank_load_[rank]);
      });
      return static_cast<int>(found - holders.begin());
    };
    if (holders.size() <= limits::kFewHolders || choice.bytes > limits::kSmallBytes) {
      return idlest();
    }
    // Every holder will read these small pieces back, so they are kept together in few files.
    Bundle& bundle = bundles_[&holders];
    if (bundle.bytes == 0 || bundle.bytes >= limits::kBytesPerExtraFile) {
      bundle = {.holder = idlest()};
    }
    bundle.bytes += choice.bytes;
    return bundle.holder;
  }

  /// Starts each array, largest first, in the least loaded lane of its first piece's writer.
  /// Returns the bytes of each lane of each rank in turn.
  Dims fill_lanes(int first_lane, std::int64_t lanes) {
    std::vector<std::pair<std::int64_t, int>> largest_first;
    for (int array = first_array_; array < end_array_; ++array) {
      if (manifest_->layout_of(array).pieces.empty()) continue;
      largest_first.emplace_back(-bytes_of({array, 0}), array);
    }
    std::ranges::sort(largest_first);
    Dims load(manifest_->world_size * lanes);
    for (const auto& [negated_bytes, array] : largest_first) {
      const auto first = load.begin() + (manifest_->stream_of({array, 0}).rank * lanes);
      manifest_->arrays[array].lane =
          static_cast<int>(std::min_element(first, first + lanes) - first);
      const int pieces = manifest_->layout_of(array).pieces.size();
      for_each_write(array, 0, pieces, [&](Stream stream, std::int64_t bytes) {
        load[(stream.rank * lanes) + stream.lane - first_lane] += bytes;
      });
    }
    return load;
  }

  Manifest* manifest_;
  int first_array_;
  int end_array_;
  const std::vector<int>* host_of_;
  std::vector<RunList> elements_;  // by layout and piece
  /// By holder set: its one rank, or kNone. Millions of look-ups then stay within the CPU's cache.
  std::vector<int> lone_holders_;
  Dims rank_load_;
  Dims host_load_;
  std::map<const Ranks*, Bundle> bundles_;
};

}  // namespace

void assign_writers(Manifest& manifest, const std::vector<int>& host_of,
                    const BalanceOptions& options) {
  const auto lanes_for = [&](std::int64_t most_bytes) {
    return std::clamp<std::int64_t>(most_bytes / options.bytes_per_lane, 1, options.max_lanes);
  };
  Balancer others(manifest, host_of, /*is_for_stable=*/false);
  manifest.lanes = static_cast<int>(lanes_for(others.choose_rotations()));
  others.choose_lanes(/*first_lane=*/0, manifest.lanes);
  if (manifest.stable_arrays == 0) return;

  Balancer stable(manifest, host_of, /*is_for_stable=*/true);
  manifest.stable_lanes = 1;  // until the writers are chosen
  const std::int64_t most_bytes = stable.choose_rotations();
  manifest.stable_lanes = static_cast<int>(
      std::max(lanes_for(most_bytes), ceil_div(most_bytes, limits::kStableFileBytes)));
  stable.choose_lanes(/*first_lane=*/manifest.lanes, manifest.stable_lanes);
  std::ranges::sort(manifest.files, {}, &DataFile::stream);
}

}  // namespace shardkeep
