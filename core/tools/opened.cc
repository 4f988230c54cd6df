#include "tools/opened.h"

#include <algorithm>
#include <array>

#include "formats/discover.h"
#include "formats/format_table.h"
#include "tools/check_files.h"
#include "tools/numbers.h"

namespace shardkeep {

OpenedCheckpoint::OpenedCheckpoint(const ToolContext& context, Stores host_dirs,
                                   bool may_be_partial)
    : context_(context),
      store_(std::move(host_dirs)),
      checkpoint_(store_, resolve_checkpoint(*context.session, store_, context.prefer)) {
  if (files_beside() > 0 && !may_be_partial)
    fail(ErrorCode::Usage,
         "this file is one of a set, and has only a part of the checkpoint; pass its folder");
  if (!traits_of(manifest().format).has_unique_file_names && store_.host_dirs().size() > 1)
    require_all_directories_used();
}

int OpenedCheckpoint::files_beside() const {
  if (manifest().other_ranks > 0) return manifest().other_ranks;
  if (manifest().files.size() != 1 || !manifest().file_name(0).empty()) return 0;
  const std::string path = store_.path_of("");
  return static_cast<int>(size_of_set(path.substr(path.rfind('/') + 1))) - 1;
}

void OpenedCheckpoint::require_all_directories_used() {
  for (Store* host_dir : store_.host_dirs()) {
    const Listing listing = list_checkpoint(*host_dir);
    if (listing.others.empty() || !listing.stock_data.empty() || manifest().files.empty() ||
        !files_present(*host_dir, manifest()).empty())
      continue;
    fail({.code = ErrorCode::Usage, .path = host_dir->path_of("")}, host_dir->path_of(""),
         " has no file of this checkpoint; pass one checkpoint at a time");
  }
}

std::int64_t OpenedCheckpoint::bytes_of(int array) const {
  return Box::whole(manifest().layout_of(array).shape).elements() *
         manifest().arrays[array].dtype->size;
}

std::vector<bool> OpenedCheckpoint::find_opaque(const std::vector<int>& arrays) {
  std::vector<bool> is_opaque(arrays.size());
  if (!checkpoint_.may_have_opaque_pieces()) return is_opaque;
  Destinations wholes{.arrays = {}, .sources = arrays};
  for (const int array : arrays) {
    const DType* dtype = manifest().arrays[array].dtype;
    const Dims& shape = manifest().layout_of(array).shape;
    const View whole = View::packed(Box::whole(shape), *dtype, nullptr);
    wholes.arrays.push_back(
        {.dtype = dtype, .shape = shape, .shards = {whole}, .device_identity = ""});
  }
  const auto found = checkpoint_.find_opaque(*context_.session, wholes, context_.memory / 2);
  for (std::size_t i = 0; i < found.size(); ++i) is_opaque[i] = !found[i].empty();
  return is_opaque;
}

void OpenedCheckpoint::read_items(const std::vector<PieceId>& pieces,
                                  const std::function<void(std::size_t, std::string)>& take) {
  checkpoint_.read_items(*context_.session, pieces, context_.memory / 2, take);
}

std::int64_t OpenedCheckpoint::batch_bytes() const {
  return std::clamp(context_.memory / 8, limits::kReadBytes, limits::kPieceBytes);
}

std::vector<OpenedCheckpoint::Batch> OpenedCheckpoint::plan_batches(
    const std::vector<Request>& requests, std::int64_t least_element_bytes) const {
  std::vector<Batch> batches;
  std::int64_t room = 0;
  for (std::size_t i = 0; i < requests.size(); ++i) {
    const auto [array, wanted] = requests[i];
    manifest().require_readable(array);
    const DType& dtype = wanted == nullptr ? *manifest().arrays[array].dtype : *wanted;
    const std::int64_t size = std::max(dtype.size, least_element_bytes);
    // Slabs of half a batch leave less of each batch unused than whole ones would.
    for (const Box& box :
         split(Box::whole(manifest().layout_of(array).shape), batch_bytes() / 2 / size)) {
      const std::int64_t bytes = round_up(box.elements() * size, limits::kStagingAlignment);
      if (batches.empty() || bytes > room) {
        batches.emplace_back();
        room = batch_bytes();
      }
      room -= bytes;
      batches.back().push_back(
          {.request = i, .array = array, .view = View::packed(box, dtype, nullptr)});
    }
  }
  return batches;
}

void OpenedCheckpoint::fill_from_storage(const Batch& slabs) {
  Destinations destinations;
  for (const Slab& slab : slabs) {
    destinations.sources.push_back(slab.array);
    destinations.arrays.push_back({.dtype = slab.view.dtype,
                                   .shape = manifest().layout_of(slab.array).shape,
                                   .shards = {slab.view},
                                   .device_identity = ""});
  }
  checkpoint_.read(*context_.session, destinations, {.memory = context_.memory / 2});
}

void OpenedCheckpoint::finish_checks_of_storage() {
  checkpoint_.finish_checks(*context_.session, context_.memory / 2, ChunkChecksums::Effort::All);
}

void OpenedCheckpoint::finish_checks() {
  if (source_ == nullptr) {
    finish_checks_of_storage();
  } else {
    source_->finish_checks();
  }
}

void OpenedCheckpoint::read(Batch& batch, const Buffer& buffer) {
  std::int64_t used = 0;
  for (Slab& slab : batch) {
    slab.view.data = buffer.data() + used;
    used += round_up(slab.view.bytes(), limits::kStagingAlignment);
  }
  if (source_ == nullptr) {
    fill_from_storage(batch);
  } else {
    source_->fill(batch);
  }
  // A cast to a narrower range may have overflowed.
  for (const Slab& slab : batch) {
    if (slab.view.dtype->format.exponent_bits >=
        manifest().arrays[slab.array].dtype->format.exponent_bits)
      continue;
    Statistics found;
    found.add(slab.view);
    if (found.nans + found.infinities > 0) overflowed_.insert(slab.array);
  }
}

void OpenedCheckpoint::stream(const std::vector<Request>& requests,
                              const std::function<void(const Slab&)>& take) {
  std::vector<Batch> batches = plan_batches(requests);
  const std::array buffers{Buffer(batch_bytes()), Buffer(batch_bytes())};
  std::optional<Workers> consumer;
  for (std::size_t i = 0; i < batches.size(); ++i) {
    read(batches[i], buffers.at(i % 2));
    if (consumer) consumer->wait(context_.session->poll());
    consumer.emplace(1, 1, [&, i](const Workers::Context& /*worker*/) {
      for (const Slab& slab : batches[i]) {
        take(slab);
        context_.progress->done += slab.view.bytes();
      }
    });
  }
  if (consumer) consumer->wait(context_.session->poll());
  finish_checks();
}

}  // namespace shardkeep
