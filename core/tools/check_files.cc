#include "tools/check_files.h"

#include <algorithm>
#include <deque>
#include <map>

#include "base/crc32.h"
#include "directory/store_scope.h"
#include "formats/dcp/zstd.h"
#include "formats/torch/zip.h"
#include "transfer/fetch.h"

namespace shardkeep {
namespace {

/// Bytes of a file, and the checksums that their blocks turn out to have.
struct Stretch {
  PieceId id;
  Placement stored;
  bool is_framing = false;
  // The same as plain bytes, for the plan of reads:
  View view = {};
  Placement as_bytes = {};
  std::vector<std::uint32_t> crcs = {};
};

std::uint32_t combine(std::span<const std::uint32_t> crcs, std::int64_t bytes,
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

/// Checks a batch of files.
class Checker {
 public:
  Checker(const ToolContext& context, Store& store, const Manifest& manifest, FileCheck& out)
      : context_(&context),
        store_(&store),
        manifest_(&manifest),
        out_(&out),
        reader_(*context.session, store, manifest, locations_, context.memory, checksums_),
        locator_(store, manifest, locations_) {}

  void run(const std::vector<std::vector<PieceId>>& pieces, std::span<const int> files) {
    std::set<PieceId> all;
    for (const int file : files) all.insert(pieces[file].begin(), pieces[file].end());
    // All at once is fastest, and a failure is then narrowed down.
    const bool is_located = attempt([&] { locator_.locate(reader_, all); }).empty();
    for (const int file : files) {
      for (const PieceId id : is_located ? pieces[file] : locate_what_can_be(file, pieces[file]))
        add(id);
    }
    read_all();
    for (const Stretch& stretch : stretches_) check_match(stretch);
  }

 private:
  /// Returns the failure, if it is the checkpoint's.
  static std::string attempt(const std::function<void()>& work) {
    try {
      work();
      return "";
    } catch (const Error& error) {
      if (error.code() != ErrorCode::Damaged) throw;
      return error.what();
    }
  }

  std::vector<PieceId> locate_what_can_be(int file, const std::vector<PieceId>& pieces) {
    std::vector<PieceId> located;
    std::string of_file =
        attempt([&] { require_size(*store_->open(manifest_->file_name(file)), *manifest_, file); });
    if (of_file.empty() && manifest_->format == Format::Native &&
        !attempt([&] { locator_.locate(reader_, {pieces.begin(), pieces.end()}); }).empty()) {
      of_file = "its index fails its checksum, so it is damaged or is another file";
    }
    for (const PieceId id : pieces) {
      const bool is_sound =
          of_file.empty() && attempt([&] { locator_.locate(reader_, {id}); }).empty();
      if (is_sound) {
        located.push_back(id);
      } else {
        report(id, of_file.empty() ? "its zip is damaged, or does not fit the index" : of_file);
      }
    }
    return located;
  }

  void report(PieceId id, std::string what) {
    out_->flaws.push_back(
        {manifest_->file_of(id), std::move(what), id.array, manifest_->box_of(id)});
  }

  void add(PieceId id) {
    const Placement& placement = locator_.at(id);
    if (manifest_->format == Format::Native) {
      add_own(id, placement);
    } else if (!placement.pickle.empty()) {
      for (const auto& [key, extent] : placement.storages)
        add_stretch(id, {Placement::Form::Pickled, extent});
    } else if (placement.form == Placement::Form::Elements && !placement.is_compressed) {
      add_stretch(id, placement);
    } else {
      check_item(id, placement);
    }
  }

  void add_own(PieceId id, const Placement& placement) {
    const auto [file, offset, bytes, crc] = placement.extent;
    add_stretch(id, placement);
    const std::int64_t start = std::exchange(ends_[file], offset + bytes);
    if (manifest_->is_pickled(id)) return;
    // Only stock readers need the framing, which follows from the rest.
    const TensorFrame& frame =
        frames_.of(*manifest_->arrays[id.array].dtype, manifest_->box_of(id).sizes);
    const std::span crcs(placement.block_crcs, ceil_div(bytes, manifest_->block_bytes));
    std::string head;
    std::string tail;
    frame.append_head(head, start);
    frame.append_tail(tail, start, combine(crcs, bytes, manifest_->block_bytes));
    for (const auto& [at, text] : {std::pair(start, &head), std::pair(offset + bytes, &tail)}) {
      add_stretch(id,
                  {Placement::Form::Pickled, {file, at, std::ssize(*text), crc32(bytes_of(*text))}},
                  true);
    }
    ends_[file] += std::ssize(tail);
  }

  void check_item(PieceId id, const Placement& placement) {
    bool has_checksums = true;
    const std::string failure = attempt([&] {
      reader_.read_bundles(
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

  void add_stretch(PieceId id, const Placement& stored, bool is_framing = false) {
    const Extent& extent = stored.extent;
    if (extent.bytes == 0) return;
    // Views of one storage are all affected, but it is read once.
    const auto [known, is_new] = first_stretch_at_.try_emplace(
        {extent.file, extent.offset, extent.bytes}, stretches_.size());
    if (!is_new) {
      sharers_.emplace(&stretches_[known->second], id);
      return;
    }
    Stretch& stretch =
        stretches_.emplace_back(id, stored, is_framing, View::of_bytes(nullptr, extent.bytes));
    stretch.as_bytes = {
        Placement::Form::Elements, extent, {stretch.view.dtype, 0, stretch.view.strides}};
    stretch.crcs.resize(ceil_div(extent.bytes, manifest_->block_bytes));
  }

  void read_all() {
    std::vector<Want> wants;
    wants.reserve(stretches_.size());
    // The plan has no use for the piece, so that carries the stretch's position.
    for (const Stretch& one : stretches_) {
      wants.push_back(
          {{{0, static_cast<int>(wants.size())}, &one.view.box, &one.as_bytes}, &one.view});
    }
    ReadSizes sizes = read_sizes(*store_, context_->memory);
    sizes.in_place = limits::kTensorBytes;
    const std::int64_t block = manifest_->block_bytes;
    const auto deliver = [&](const Read& read, Bytes bytes) {
      for (const Read::Span& span : read.spans) {
        Stretch& stretch = stretches_[span.source.id.piece];
        const std::int64_t start = stretch.stored.extent.offset - read.range.offset;
        for (std::int64_t at = span.begin; at < span.end; at += block) {
          stretch.crcs[at / block] =
              crc32(bytes.subspan(start + at, std::min(block, span.end - at)));
        }
      }
      context_->progress->done += read.range.bytes;
    };
    std::mutex mutex;
    const auto tolerate = [&](const Read& read, const Error& error) {
      if (error.code() != ErrorCode::Damaged && error.code() != ErrorCode::Other)
        throw Error(error);
      const std::scoped_lock lock(mutex);
      for (const Read::Span& span : read.spans)
        unreadable_.emplace(&stretches_[span.source.id.piece], error.what());
    };
    fetch(*context_->session, *store_, *manifest_, locations_,
          {plan_reads(wants, block, sizes), deliver, tolerate}, context_->memory);
  }

  void check_match(const Stretch& stretch) {
    const Extent& extent = stretch.stored.extent;
    const bool has_checksum = stretch.stored.block_crcs != nullptr || extent.crc;
    (has_checksum ? out_->checked_bytes : out_->unchecked_bytes) += extent.bytes;
    std::string what;
    if (const auto failure = unreadable_.find(&stretch); failure != unreadable_.end()) {
      what = failure->second;
    } else if (stretch.stored.block_crcs != nullptr) {
      judge_blocks(stretch);
    } else if (extent.crc &&
               extent.crc != combine(stretch.crcs, extent.bytes, manifest_->block_bytes)) {
      what = concat("the ",
                    stretch.is_framing ? "zip framing, which only stock DCP reads, is damaged"
                                       : "zip entry fails its checksum",
                    " at byte ", extent.offset);
    }
    if (what.empty()) return;
    report(stretch.id, what);
    if (stretch.is_framing) out_->flaws.back().array = kNone;
    const auto [first, end] = sharers_.equal_range(&stretch);
    std::for_each(first, end, [&](const auto& sharer) { report(sharer.second, what); });
  }

  void judge_blocks(const Stretch& stretch) {
    const std::int64_t block = manifest_->block_bytes;
    const Extent& extent = stretch.stored.extent;
    const auto is_bad = [&](std::int64_t i) {
      return i < std::ssize(stretch.crcs) && stretch.crcs[i] != stretch.stored.block_crcs[i];
    };
    for (std::int64_t i = 0; i < std::ssize(stretch.crcs); ++i) {
      if (!is_bad(i)) continue;
      const std::int64_t begin = i * block;
      while (is_bad(i + 1)) ++i;
      const std::int64_t end = std::min((i + 1) * block, extent.bytes);
      report(stretch.id, concat("bytes ", extent.offset + begin, " to ", extent.offset + end,
                                " fail their checksum"));
      if (manifest_->is_pickled(stretch.id)) continue;
      const std::int64_t size = stretch.stored.elements.dtype->size;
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
  PieceLocator locator_;
  TensorFrames frames_;
  std::map<int, std::int64_t> ends_;  // of the items so far, by file
  std::deque<Stretch> stretches_;
  std::map<std::tuple<int, std::int64_t, std::int64_t>, std::size_t> first_stretch_at_;
  std::multimap<const Stretch*, PieceId> sharers_;
  std::map<const Stretch*, std::string> unreadable_;
};

}  // namespace

std::vector<std::vector<PieceId>> pieces_by_file(const Manifest& manifest) {
  std::vector<std::vector<PieceId>> pieces(manifest.files.size());
  manifest.for_each_piece([&](PieceId id) { pieces[manifest.file_of(id)].push_back(id); });
  return pieces;
}

FileCheck check_files(const ToolContext& context, Store& store, const Manifest& manifest,
                      const std::vector<std::vector<PieceId>>& pieces,
                      const std::vector<int>& files) {
  const StoreScope scope(*context.session, store);
  FileCheck check;
  for (std::size_t begin = 0, end = 0; begin < files.size(); begin = end) {
    // What is known of a batch takes memory for each piece and each block.
    for (std::int64_t weight = 0; end < files.size() && weight < limits::kCheckedAtOnce; ++end) {
      weight += std::ssize(pieces[files[end]]) + (manifest.files[files[end]].size / limits::kMiB);
    }
    Checker(context, store, manifest, check)
        .run(pieces, std::span(files).subspan(begin, end - begin));
  }
  return check;
}

}  // namespace shardkeep
