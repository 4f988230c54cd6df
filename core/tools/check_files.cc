#include "tools/check_files.h"

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "base/crc32.h"
#include "directory/store_scope.h"
#include "formats/format_table.h"
#include "formats/native/data_file.h"
#include "formats/torch/zip.h"
#include "formats/zstd.h"
#include "load/chunk_streams.h"
#include "load/piece_source.h"
#include "transfer/fetch.h"

namespace shardkeep {
namespace {

/// A run of bytes in a data file that is checked as one.
struct Range {
  PieceId id;
  Placement stored;
  /// Whether these are the zip records around a native piece, and not its data.
  bool is_framing = false;
  /// plan_reads() plans for tensors, so these two present the range as a tensor of bytes.
  View view = {};
  Placement as_bytes = {};
  /// The checksum that each block turns out to have.
  std::vector<std::uint32_t> crcs = {};
};

/// The checksum of `bytes` bytes, from those of their blocks.
std::uint32_t combine_crcs(std::span<const std::uint32_t> crcs, std::int64_t bytes,
                           std::int64_t block_bytes) {
  std::uint32_t whole = 0;
  for (const std::uint32_t crc : crcs) {
    whole = crc32_combine(whole, crc, std::min(bytes, block_bytes));
    bytes -= block_bytes;
  }
  return whole;
}

/// The least box around elements [begin, end) of `box` in row-major order.
Box box_around(const Box& box, std::int64_t begin, std::int64_t end) {
  std::optional<Box> around;
  for_each_box_in_range(box, begin, end, [&](const Box& part, std::int64_t /*first*/) {
    Box& so_far = around ? *around : around.emplace(part);
    for (std::size_t axis = 0; axis < box.axes(); ++axis) {
      const std::int64_t last = std::max(so_far.end(axis), part.end(axis));
      so_far.offsets[axis] = std::min(so_far.offsets[axis], part.offsets[axis]);
      so_far.sizes[axis] = last - so_far.offsets[axis];
    }
  });
  return around.value_or(box);
}

/// Whether a failed read counts as a flaw of its file, as an I/O error of a dying disk does. Any
/// other failure, such as a timeout or a lost connection, says nothing about the file.
bool is_flaw_of_file(const Error& error) {
  const ErrorCode code = error.code();
  return code == ErrorCode::Damaged || code == ErrorCode::StorageFailed ||
         code == ErrorCode::Unsupported || code == ErrorCode::Other;
}

/// Checks one batch of files: it locates the pieces, reads all their bytes, and compares checksums.
class FileChecker {
 public:
  FileChecker(const ToolContext& context, Store& store, const Manifest& manifest, FileCheck& out)
      : context_(&context),
        store_(&store),
        manifest_(&manifest),
        out_(&out),
        reader_(*context.session, store, manifest, locations_, context.memory, checksums_),
        source_(make_piece_source(store, manifest, locations_)) {}

  void run(const std::vector<std::vector<PieceId>>& pieces, std::span<const int> files) {
    std::set<PieceId> all;
    for (const int file : files) all.insert(pieces[file].begin(), pieces[file].end());
    // Locating all pieces at once is fastest. Only if that fails is each tried by itself.
    const bool is_located = damage_in([&] { source_->locate(reader_, all); }).empty();
    for (const int file : files) {
      for (const PieceId id : is_located ? pieces[file] : locate_what_can_be(file, pieces[file]))
        add(id);
    }
    read_all();
    check_streams();
    for (const Range& range : ranges_) compare_checksums(range);
  }

 private:
  /// Runs `work`, and returns the message of the damage that it meets, or "". Other failures are
  /// thrown.
  static std::string damage_in(const std::function<void()>& work) {
    try {
      work();
      return "";
    } catch (const Error& error) {
      if (error.code() != ErrorCode::Damaged) throw;
      return error.what();
    }
  }

  /// Returns the pieces of `file` that can be located, and reports the others.
  std::vector<PieceId> locate_what_can_be(int file, const std::vector<PieceId>& pieces) {
    std::vector<PieceId> located;
    std::string file_damage = damage_in(
        [&] { require_size(*store_->open(manifest_->file_name(file)), *manifest_, file); });
    if (file_damage.empty() && traits_of(manifest_->format).has_file_indexes &&
        !damage_in([&] { source_->locate(reader_, {pieces.begin(), pieces.end()}); }).empty()) {
      file_damage = "its index fails its checksum, so it is damaged or is another file";
    }
    for (const PieceId id : pieces) {
      const bool is_sound =
          file_damage.empty() && damage_in([&] { source_->locate(reader_, {id}); }).empty();
      if (is_sound) {
        located.push_back(id);
      } else {
        report(id,
               file_damage.empty() ? "its zip is damaged, or does not fit the index" : file_damage);
      }
    }
    return located;
  }

  void report(PieceId id, std::string what) {
    out_->flaws.push_back({.file = manifest_->file_of(id),
                           .what = std::move(what),
                           .array = id.array,
                           .where = manifest_->box_of(id)});
  }

  /// Queues the bytes of a located piece for read_all(), or checks them now if they have to be read
  /// whole.
  void add(PieceId id) {
    const Placement& placement = source_->at(id);
    if (traits_of(manifest_->format).has_file_indexes) {
      add_native(id, placement);
    } else if (placement.is_streamed()) {
      streamed_.push_back(id);
    } else if (!placement.pickle.empty()) {
      for (const auto& [key, extent] : placement.storages)
        add_range(id, {.form = Placement::Form::Pickled, .extent = extent});
    } else if (placement.form == Placement::Form::Elements && !placement.is_compressed) {
      add_range(id, placement);
    } else {
      check_item(id, placement);
    }
  }

  /// Queues a native piece, and the zip records around it that make it an item for stock DCP.
  /// Requires that the pieces of a file come in order.
  void add_native(PieceId id, const Placement& placement) {
    const auto [file, offset, bytes, crc] = placement.extent;
    add_range(id, placement);
    const std::int64_t start = std::exchange(ends_[file], offset + bytes);
    if (manifest_->is_pickled(id)) return;
    // The framing has no stored checksum, so it is built anew and compared with the file.
    const TensorFrame& frame =
        frames_.of(*manifest_->arrays[id.array].dtype, manifest_->box_of(id).sizes);
    const std::span crcs(placement.block_crcs, ceil_div(bytes, manifest_->block_bytes));
    std::string head;
    std::string tail;
    frame.append_head(head, start);
    frame.append_tail(tail, start, combine_crcs(crcs, bytes, manifest_->block_bytes));
    for (const auto& [at, text] : {std::pair(start, &head), std::pair(offset + bytes, &tail)}) {
      const Extent framing{
          .file = file, .offset = at, .bytes = std::ssize(*text), .crc = crc32(bytes_of(*text))};
      add_range(id, {.form = Placement::Form::Pickled, .extent = framing}, /*is_framing=*/true);
    }
    ends_[file] += std::ssize(tail);
  }

  /// Reads a pickled or compressed item of stock DCP's whole, and checks it as a zip.
  void check_item(PieceId id, const Placement& placement) {
    bool has_checksums = true;
    const std::string failure = damage_in([&] {
      reader_.read_raw(
          {{id, {placement.extent}}}, [&](std::size_t /*position*/, const auto& parts) {
            const std::string item = placement.is_compressed
                                         ? decompress_zstd(parts[0], manifest_->piece_bytes(id))
                                         : parts[0];
            // A planner may store any bytes, but what ends as a zip must be one.
            constexpr std::size_t kEndRecordBytes = 22;
            has_checksums = Zip::begins(item) ||
                            (item.size() > kEndRecordBytes &&
                             item.substr(item.size() - kEndRecordBytes).starts_with("PK\5\6"));
            if (has_checksums && !Zip::begins(item)) fail_damaged("no zip begins there");
            if (has_checksums) verify_zip(item);
          });
    });
    if (!failure.empty()) report(id, "its zip is damaged");
    (has_checksums ? out_->checked_bytes : out_->unchecked_bytes) += placement.extent.bytes;
    context_->progress->done += placement.extent.bytes;
  }

  /// Decompresses the streamed pieces, which is all the check that they allow: all at once, and if
  /// that fails each by itself.
  void check_streams() {
    const auto damage_among = [&](std::span<const PieceId> pieces) {
      std::deque<View> views;
      std::vector<CopyRequest> copies;
      for (const PieceId id : pieces) {
        const LocatedPiece piece = source_->piece(id);
        views.push_back(View::packed(*piece.box, *piece.placement->elements.dtype, nullptr));
        copies.push_back({.source = piece, .view = &views.back()});
      }
      return damage_in(
          [&] { ChunkStreams().fill(reader_, copies, context_->memory, [](std::int64_t) {}); });
    };
    const bool are_sound = damage_among(streamed_).empty();
    for (const PieceId& id : streamed_) {
      if (!are_sound && !damage_among({&id, 1}).empty())
        report(id, "its chunk cannot be decompressed, so it is truncated or damaged");
      out_->unchecked_bytes += source_->at(id).extent.bytes;
      context_->progress->done += source_->at(id).extent.bytes;
    }
  }

  void add_range(PieceId id, const Placement& stored, bool is_framing = false) {
    const Extent& extent = stored.extent;
    if (extent.bytes == 0) return;
    // Tensors that are views of one storage share a range, which is read once.
    const auto [known, is_new] =
        range_at_.try_emplace({extent.file, extent.offset, extent.bytes}, ranges_.size());
    if (!is_new) {
      sharers_.emplace(&ranges_[known->second], id);
      return;
    }
    Range& range =
        ranges_.emplace_back(id, stored, is_framing, View::of_bytes(nullptr, extent.bytes));
    range.as_bytes = {.form = Placement::Form::Elements,
                      .extent = extent,
                      .elements = {.dtype = range.view.dtype, .strides = range.view.strides}};
    range.crcs.resize(ceil_div(extent.bytes, manifest_->block_bytes));
  }

  /// Reads all queued ranges, and takes the checksum of each block.
  void read_all() {
    std::vector<CopyRequest> requests;
    requests.reserve(ranges_.size());
    // plan_reads() only passes a piece's number on, so that carries the range's position.
    for (const Range& one : ranges_) {
      const PieceId position{.array = 0, .piece = static_cast<int>(requests.size())};
      requests.push_back(
          {.source = {.id = position, .box = &one.view.box, .placement = &one.as_bytes},
           .view = &one.view});
    }
    ReadSizes sizes = read_sizes(*store_, context_->memory);
    sizes.in_place = limits::kTensorBytes;  // never, as the views have no memory
    const std::int64_t block = manifest_->block_bytes;
    const auto deliver = [&](const Read& read, Bytes bytes) {
      for (const Read::Span& span : read.spans) {
        Range& range = ranges_[span.source.id.piece];
        const std::int64_t start = range.stored.extent.offset - read.range.offset;
        for (std::int64_t at = span.begin; at < span.end; at += block) {
          range.crcs[at / block] = crc32(bytes.subspan(start + at, std::min(block, span.end - at)));
        }
      }
      context_->progress->done += read.range.bytes;
    };
    std::mutex mutex;
    const auto tolerate = [&](const Read& read, const Error& error) {
      if (!is_flaw_of_file(error)) throw Error(error);
      const std::scoped_lock lock(mutex);
      for (const Read::Span& span : read.spans)
        unreadable_.emplace(&ranges_[span.source.id.piece], error.what());
    };
    fetch(*context_->session, *store_, *manifest_, locations_,
          {.reads = plan_reads(requests, block, sizes), .deliver = deliver, .tolerate = tolerate},
          context_->memory);
  }

  /// Reports a range that could not be read or fails its checksum, for every piece that lies in it.
  void compare_checksums(const Range& range) {
    const Extent& extent = range.stored.extent;
    const bool has_checksum = range.stored.block_crcs != nullptr || extent.crc;
    (has_checksum ? out_->checked_bytes : out_->unchecked_bytes) += extent.bytes;
    std::string what;
    if (const auto failure = unreadable_.find(&range); failure != unreadable_.end()) {
      what = failure->second;
    } else if (range.stored.block_crcs != nullptr) {
      compare_blocks(range);
    } else if (extent.crc &&
               extent.crc != combine_crcs(range.crcs, extent.bytes, manifest_->block_bytes)) {
      what = concat("the ",
                    range.is_framing ? "zip framing, which only stock DCP reads, is damaged"
                                     : "zip entry fails its checksum",
                    " at byte ", extent.offset);
    }
    if (what.empty()) return;
    report(range.id, what);
    if (range.is_framing) out_->flaws.back().array = kNone;
    const auto [first, end] = sharers_.equal_range(&range);
    std::for_each(first, end, [&](const auto& sharer) { report(sharer.second, what); });
  }

  /// Reports each run of bad blocks, with a box around the elements in it.
  void compare_blocks(const Range& range) {
    const std::int64_t block = manifest_->block_bytes;
    const Extent& extent = range.stored.extent;
    const auto is_bad = [&](std::int64_t i) {
      return i < std::ssize(range.crcs) && range.crcs[i] != range.stored.block_crcs[i];
    };
    for (std::int64_t i = 0; i < std::ssize(range.crcs); ++i) {
      if (!is_bad(i)) continue;
      const std::int64_t begin = i * block;
      while (is_bad(i + 1)) ++i;
      const std::int64_t end = std::min((i + 1) * block, extent.bytes);
      report(range.id, concat("bytes ", extent.offset + begin, " to ", extent.offset + end,
                              " fail their checksum"));
      if (manifest_->is_pickled(range.id)) continue;
      const std::int64_t size = range.stored.elements.dtype->size;
      Box& where = out_->flaws.back().where;
      where = box_around(where, begin / size, end / size);
    }
  }

  const ToolContext* context_;
  Store* store_;
  const Manifest* manifest_;
  FileCheck* out_;
  FileLocations locations_;
  ChunkChecksums checksums_;
  PieceReader reader_;
  std::unique_ptr<PieceSource> source_;
  TensorFrames frames_;
  /// For each native file, where the last piece that was queued ends.
  std::map<int, std::int64_t> ends_;
  std::deque<Range> ranges_;
  std::vector<PieceId> streamed_;
  /// The position in `ranges_` of each file, offset and length.
  std::map<std::tuple<int, std::int64_t, std::int64_t>, std::size_t> range_at_;
  /// The pieces that lie in a range besides its first.
  std::multimap<const Range*, PieceId> sharers_;
  /// The ranges whose read has failed, with the message.
  std::map<const Range*, std::string> unreadable_;
};

}  // namespace

std::vector<std::vector<PieceId>> pieces_by_file(const Manifest& manifest) {
  std::vector<std::vector<PieceId>> pieces(manifest.files.size());
  manifest.for_each_piece([&](PieceId id) { pieces[manifest.file_of(id)].push_back(id); });
  return pieces;
}

std::vector<int> files_present(Store& store, const Manifest& manifest) {
  std::vector<int> files;
  const FileRanges absent = find_absent_files(store, manifest, {});
  auto range = absent.begin();
  for (int file = 0; file < std::ssize(manifest.files); ++file) {
    if (range != absent.end() && file == range->second) ++range;
    if (range == absent.end() || file < range->first) files.push_back(file);
  }
  return files;
}

FileCheck check_files(const ToolContext& context, Store& store, const Manifest& manifest,
                      const std::vector<std::vector<PieceId>>& pieces,
                      const std::vector<int>& files) {
  const StoreScope scope(*context.session, store);
  FileCheck check;
  for (std::size_t begin = 0, end = 0; begin < files.size(); begin = end) {
    // A checker takes memory for each piece and each block, so it gets a bounded batch of files.
    for (std::int64_t weight = 0; end < files.size() && weight < limits::kCheckedAtOnce; ++end) {
      weight += std::ssize(pieces[files[end]]) + (manifest.files[files[end]].size / limits::kMiB);
    }
    FileChecker(context, store, manifest, check)
        .run(pieces, std::span(files).subspan(begin, end - begin));
  }
  return check;
}

}  // namespace shardkeep
