// Divides the memory, forms the team, and starts the copies of each batch.
#include "load/tensor_reader.h"

#include <algorithm>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <utility>

#include "formats/format_table.h"
#include "load/batch_plan.h"
#include "store/mount.h"
#include "transfer/read_errors.h"

namespace shardkeep {
namespace {

/// The shares of a load's memory.
struct ReadBudget {
  /// What reading from the storage gets, of which it takes fetch_buffer_bytes().
  std::int64_t reading = 0;
  /// The buffer for those parts of a layout map that are no plain boxes.
  std::int64_t mapping = 0;
  StagingBudget staging = {};

  static ReadBudget of(const TensorSource& source, const Destinations& destinations,
                       std::int64_t memory) {
    // Requests fill the staged batches, which so have to hold several times as much as they do.
    const bool stages = std::ranges::any_of(
        destinations.arrays, [](const LocalArray& array) { return array.staged_bytes > 0; });
    ReadBudget budget{
        .reading = stages ? memory / 2 : memory,
        .mapping = source.is_mapped ? std::min(memory / 8, limits::kMappedBufferBytes) : 0};
    budget.staging = StagingBudget::within(
        memory - fetch_buffer_bytes(*source.store, budget.reading) - budget.mapping);
    return budget;
  }
};

/// All that the destinations want of the stored pieces that a team can share, which are those that
/// are not streamed. For a mapped tensor it may be more.
std::vector<Want> list_wants(const TensorSource& from, const Destinations& destinations) {
  const Manifest& manifest = *from.manifest;
  std::vector<Want> wants;
  const auto add = [&](int array, const Box& box) {
    for (const PieceId id : pieces_within(manifest, array, box)) {
      if (from.pieces->at(id).is_streamed()) continue;
      if (auto part = intersect(manifest.box_of(id), box)) wants.push_back({id, std::move(*part)});
    }
  };
  for (std::size_t i = 0; i < destinations.arrays.size(); ++i) {
    const int source = destinations.sources[i];
    const auto& mapped = manifest.arrays[source].mapped;
    for (const View& shard : destinations.arrays[i].shards) {
      add(source, shard.box);
      if (!mapped) continue;
      for (const auto& [array, view] : sources_of(manifest, *mapped, shard.box))
        add(array, view.box);
    }
  }
  normalize(wants);
  return wants;
}

/// One call of read_tensors().
class TensorReader {
 public:
  /// Collective.
  TensorReader(Session& session, const TensorSource& source, const Destinations& destinations,
               const TensorReadOptions& options)
      : session_(&session),
        source_(source),
        destinations_(&destinations),
        budget_(ReadBudget::of(source, destinations, options.memory)),
        slices_(make_slices()),
        team_(session, {.store = source.store,
                        .manifest = source.manifest,
                        .locations = source.locations,
                        .list_wants = [&] { return list_wants(source, destinations); },
                        .locate = [&](PieceId id) { return source.pieces->piece(id); },
                        .sharing = options.sharing,
                        .machine = options.machine.empty() ? machine_identity() : options.machine,
                        .memory = budget_.reading}),
        pipeline_(session, *source.store, *source.manifest, team_, budget_.reading,
                  {.deliver = std::bind_front(&PieceReader::deliver_elements, source.reader),
                   .scatter = std::bind_front(&PieceReader::scatter, source.reader)}) {}

  /// Collective.
  void run(Stager* stager) {
    for (const StagedSlice& slice : slices_) {
      for (const View& view : slice.views) session_->progress().expect(view.bytes());
    }
    Batches(slices_, stager, budget_.staging, agree_on_batch_ends())
        .run(pipeline_.queue(), session_->poll(), [&](const Batches::Batch& batch) {
          start(std::span(slices_).subspan(batch.begin, batch.end - batch.begin));
        });
    pipeline_.finish();
    session_->progress().complete();
  }

 private:
  [[nodiscard]] std::vector<StagedSlice> make_slices() const {
    std::vector<std::string> warnings;
    auto slices =
        cut_into_slices(*source_.manifest, *destinations_, budget_.staging.batch, warnings);
    session_->warn(warnings);
    return slices;
  }

  /// Collective. How many turns all ranks that read together take, if this one needs so many.
  std::size_t agree_on_turns(std::size_t needed) {
    return team_.is_alone() ? source_.reader->agree_on_batches(needed) : team_.maximum(needed);
  }

  /// Collective. A rank that needs fewer batches than those it reads with has empty ones.
  std::vector<std::size_t> agree_on_batch_ends() {
    SliceList own = SliceList::of(slices_, *destinations_, budget_.staging.batch);
    if (team_.is_alone()) {
      std::vector<std::size_t> ends = std::move(align_batches({std::move(own)}).front());
      ends.resize(agree_on_turns(ends.size()), slices_.size());
      return ends;
    }
    std::vector<SliceList> lists;
    std::size_t own_list = 0;
    for (const auto& [members, text] : team_.all_gather(wire::encode(own))) {
      if (has_member(members, team_.position())) own_list = lists.size();
      lists.push_back(wire::decode<SliceList>(text));
    }
    return std::move(align_batches(lists)[own_list]);
  }

  /// Collective. Starts to fill staged slices.
  void start(std::span<const StagedSlice> slices) {
    std::vector<CopyRequest> copies;
    // Ranks that read together take the same turns, and a bucket does better with few requests.
    // Only a native file has its tensors in the order of the slices.
    const bool is_independent = team_.is_alone() && !source_.locations->needs_peers() &&
                                !source_.store->traits().is_remote &&
                                source_.manifest->format == Format::Native;
    MappedReads& mapped = mapped_.emplace_back(*source_.manifest);
    for (const StagedSlice& slice : slices) {
      const int array = destinations_->sources[slice.array];
      const auto& tensor = source_.manifest->arrays[array].mapped;
      for (const View& view : slice.views) {
        if (tensor) mapped.add(*tensor, view);
        add_copies(array, view, copies);
      }
      // The disk gets its first requests while the rest are still being planned.
      if (is_independent && copies.size() >= limits::kCopiesPlannedAtOnce) {
        pipeline_.start(std::exchange(copies, {}));
      }
    }
    for (const ArrayRead& read : mapped.direct()) add_copies(read.array, read.view, copies);
    start_copies(std::move(copies));
    if (source_.is_mapped) fill_through_buffer(mapped);
  }

  /// Collective. Fills the parts of mapped tensors that are no plain boxes of stored ones.
  void fill_through_buffer(MappedReads& mapped) {
    mapped.write_zeros();
    std::vector<std::span<const MappedReads::Slab>> rounds =
        mapped.rounds(slab_buffer_.emplace(mapped.buffer_bytes(budget_.mapping)));
    rounds.resize(agree_on_turns(rounds.size()));
    for (const std::span<const MappedReads::Slab> slabs : rounds) {
      std::vector<CopyRequest> copies;
      for (const MappedReads::Slab& slab : slabs) {
        for (const ArrayRead& read : slab.reads) add_copies(read.array, read.view, copies);
      }
      start_copies(std::move(copies));
      pipeline_.queue().wait(pipeline_.queue().mark(), session_->poll());
      Workers(usable_threads(), slabs.size(), [&](const Workers::Context& context) {
        slabs[context.task].deliver();
      }).wait(session_->poll());
    }
  }

  /// Collective. Copies from streamed pieces are done when it returns.
  void start_copies(std::vector<CopyRequest> copies) {
    if (traits_of(source_.manifest->format).may_stream_pieces) {
      const auto plain = std::ranges::partition(
          copies, [](const CopyRequest& copy) { return copy.source.placement->is_streamed(); });
      source_.streams->fill(*source_.reader, {copies.begin(), plain.begin()}, budget_.reading,
                            [&](std::int64_t bytes) { session_->progress().advance(bytes); });
      copies.erase(copies.begin(), plain.begin());
    }
    if (!source_.locations->needs_peers()) {
      pipeline_.start(copies);
      return;
    }
    // Files come from other hosts, and all ranks have to finish each batch together.
    source_.reader->fill(copies, team_.shares_page_cache());
    session_->progress().advance(bytes_filled_by(copies));
  }

  /// Appends the copies that fill a view from the located pieces of an array.
  void add_copies(int array, const View& view, std::vector<CopyRequest>& copies) const {
    for (const PieceId id : pieces_within(*source_.manifest, array, view.box)) {
      const LocatedPiece piece = source_.pieces->piece(id);
      require_elements(*source_.manifest, piece);
      copies.push_back({.source = piece, .view = &view});
    }
  }

  Session* session_;
  TensorSource source_;
  const Destinations* destinations_;
  ReadBudget budget_;
  std::vector<StagedSlice> slices_;
  std::deque<MappedReads> mapped_;  // one for each batch, whose copies use its views
  std::optional<Buffer> slab_buffer_;
  ReadTeam team_;
  ReadPipeline pipeline_;  // last, so that its threads end before the memory that they fill goes
};

}  // namespace

void read_tensors(Session& session, const TensorSource& source, const Destinations& destinations,
                  const TensorReadOptions& options) {
  TensorReader(session, source, destinations, options).run(options.stager);
}

void require_elements(const Manifest& manifest, const LocatedPiece& piece) {
  if (piece.placement->form == Placement::Form::Elements) return;
  const std::string name = manifest.array_names()[piece.id.array];
  fail({.code = ErrorCode::Unsupported, .key = unquoted_key(name)}, name,
       " is a tensor subclass, and not plain elements");
}

}  // namespace shardkeep
