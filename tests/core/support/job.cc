// The stand-in for a training job that job.h describes.
#include "job.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>

#include "communication/thread_group.h"
#include "load/tensor_target.h"

namespace shardkeep::test {
namespace {

constexpr int kVersionsTried = 4;

/// A cheap hash, from which the elements get their bytes.
std::uint64_t mix(std::uint64_t value) {
  value = (value ^ (value >> 31U)) * 0x9E3779B97F4A7C15U;
  return value ^ (value >> 29U);
}

}  // namespace

Tensor Tensor::replicated(std::string name, const Dims& shape, int ranks) {
  return {.name = std::move(name),
          .dtype = "int32",
          .shape = shape,
          .boxes = {static_cast<std::size_t>(ranks), {Box::whole(shape)}}};
}

Tensor Tensor::sharded(std::string name, const Dims& shape, int ranks, std::size_t axis) {
  Tensor tensor = replicated(std::move(name), shape, ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    Box& box = tensor.boxes[rank].front();
    box.offsets[axis] = shape[axis] * rank / ranks;
    box.sizes[axis] = (shape[axis] * (rank + 1) / ranks) - box.offsets[axis];
  }
  return tensor;
}

RankState::RankState(const Model& model, int rank) {
  state_.nodes.emplace_back();
  for (const Tensor& tensor : model) {
    LocalArray array;
    array.dtype = &dtype_named(tensor.dtype);
    array.shape = tensor.shape;
    array.is_sliceable = array.is_hashed_on_device = tensor.is_sliceable;
    for (const Box& box : tensor.boxes.at(rank)) {
      View view = View::packed(box, *array.dtype, nullptr);
      std::int64_t bytes = view.bytes();
      if (tensor.is_strided) {
        bytes = 2 * array.dtype->size;
        for (std::size_t axis = 0; axis < box.axes(); bytes *= box.sizes[axis++]) {
          view.strides[axis] = bytes;
        }
      }
      view.data = memory_.emplace_back(bytes, std::byte{0xEE}).data();
      array.shards.push_back(view);
      if (tensor.is_on_device) array.staged_bytes += view.bytes();
    }
    views_.push_back(array.shards);
    if (array.staged_bytes > 0) {
      for (View& shard : array.shards) shard.data = nullptr;
    }
    Node& node = state_.nodes.emplace_back();
    node.parent = 0;
    node.key = Key::of(tensor.name);
    node.kind = NodeKind::Tensor;
    node.array = static_cast<int>(state_.arrays.size());
    state_.arrays.push_back(std::move(array));
  }
  state_.fits.assign(state_.nodes.size(), Fit::Exact);
}

// Walks the elements by plain arithmetic, so as not to rely on the code under test.
void RankState::for_each_element(int version, const Visit& visit) const {
  for (std::size_t number = 0; number < views_.size(); ++number) {
    const Dims& shape = state_.arrays[number].shape;
    const std::uint64_t seed =
        std::hash<std::string>{}(state_.nodes[number + 1].key.text) + version;
    for (const View& view : views_[number]) {
      const std::int64_t count = view.box.elements();
      for (std::int64_t element = 0; element < count; ++element) {
        std::byte* address = view.data;
        std::uint64_t hash = mix(seed);
        std::int64_t rest = element;
        for (std::size_t axis = shape.size(); axis-- > 0; rest /= view.box.sizes[axis]) {
          const std::int64_t index = rest % view.box.sizes[axis];
          address += index * view.strides[axis];
          hash = mix(hash + view.box.offsets[axis] + index + 1);
        }
        // The first byte is never the sentinel.
        const std::array<std::uint64_t, 2> words{(hash << 8U) + (hash & 0x70U) + version,
                                                 mix(hash)};
        visit(address, std::as_bytes(std::span(words)).first(view.dtype->size));
      }
    }
  }
}

void RankState::fill(int version) {
  for_each_element(version, [](std::byte* element, Bytes expected) {
    std::memcpy(element, expected.data(), expected.size());
  });
}

bool RankState::holds(int version) const {
  bool all_equal = true;
  for_each_element(version, [&](std::byte* element, Bytes expected) {
    all_equal = all_equal && std::memcmp(element, expected.data(), expected.size()) == 0;
  });
  return all_equal;
}

const View& RankState::on_device(const StagedSlice& slice, std::size_t view) const {
  return views_[slice.array][slice.shard == kNone ? view : slice.shard];
}

void RankState::stage(const std::vector<StagedSlice*>& batch, const RingPlace& room) {
  for (StagedSlice* slice : batch) {
    if (staged_.contains(slice)) fail(ErrorCode::Other, "a slice was staged twice");
    for (std::size_t view = 0; view < slice->views.size(); ++view) {
      View& host = slice->views[view];
      host = View::packed(host.box, *host.dtype, staged_[slice].emplace_back(host.bytes()).data());
      copy_box(on_device(*slice, view), host, host.box);
    }
    staged_bytes_ += slice->staged_bytes;
  }
  if (staged_bytes_ > room.ring_bytes) fail(ErrorCode::Other, "more is staged than was announced");
  peak_staged_ = std::max(peak_staged_, staged_bytes_);
}

void RankState::release(const std::vector<StagedSlice*>& batch) {
  for (const StagedSlice* slice : batch) {
    for (std::size_t view = 0; view < slice->views.size(); ++view) {
      copy_box(slice->views[view], on_device(*slice, view), slice->views[view].box);
    }
    staged_bytes_ -= slice->staged_bytes;
    staged_.erase(slice);
  }
}

std::vector<BlockSums> RankState::sum_blocks(const std::vector<int>& arrays) {
  std::vector<BlockSums> sums;
  for (const int array : arrays) {
    for (const View& view : views_[array]) {
      if (view.box.empty()) continue;
      std::vector<std::byte> packed(view.bytes());
      pack(view, {&view.box, view.dtype, 0, view.bytes()}, packed.data());
      sums.resize(sums.size() + count_blocks(view.bytes()));
      shardkeep::sum_blocks(packed, std::span(sums).last(count_blocks(view.bytes())));
    }
  }
  return sums;
}

void RankState::extract(const std::vector<Extract>& extracts, std::int64_t /*spare_bytes*/) {
  if (!snapshot_) fail(ErrorCode::Other, "no memory was reserved");
  for (const Extract& one : extracts) {
    const View& source = views_[one.array][one.shard];
    copy_box(source, View::packed(one.box, *source.dtype, snapshot_->data() + one.offset), one.box);
  }
}

Outcome run_ranks(int ranks, const std::function<void(int)>& work) {
  Outcome outcome(ranks);
  outcome.details.resize(ranks);
  std::vector<std::thread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      const Outcome of_rank = error_of([&] { work(rank); });
      outcome[rank] = of_rank.front();
      outcome.details[rank] = of_rank.details.front();
    });
  }
  for (std::thread& thread : threads) thread.join();
  return outcome;
}

Outcome run_call(int ranks, const std::function<void(Session&)>& work) {
  const auto groups = make_thread_groups(ranks);
  return run_ranks(ranks, [&](int rank) {
    Session session(*groups[rank], {.verb = "use", .typed_path = "ckpt", .resolved_path = "ckpt"},
                    {.timeout = std::chrono::seconds(60)});
    session.run([&] { work(session); });
  });
}

SaveOptions tiny_cuts() {
  return {.piece_bytes = 256, .block_bytes = 32, .bytes_per_lane = 128, .threads = 8};
}

Outcome save_model(const Stores& stores, const Model& model, int version,
                   const SaveOptions& options, Timing timing) {
  return run_call(static_cast<int>(stores.size()), [&](Session& session) {
    RankState mine(model, session.rank());
    mine.fill(version);
    SaveOptions on_machine = options;
    on_machine.machine = concat(stores[session.rank()]);
    Save save(session, *stores[session.rank()], mine.state(), &mine, on_machine);
    if (timing != Timing::Blocking) {
      save.take_snapshot(timing == Timing::Overlapped);
      save.finish_snapshot();
      mine.fill(version + 1);
    }
    save.write_and_commit();
  });
}

void load_into(Session& session, Store& store, RankState& target, std::int64_t memory) {
  TensorTarget tensors(target.state(), &target);
  load(session, store, CheckpointChoice{},
       {.match = {.ignores_missing = true, .ignores_unexpected = true}, .memory = memory}, tensors);
}

Outcome try_load_model(const Stores& stores, const Model& model) {
  return run_call(static_cast<int>(stores.size()), [&](Session& session) {
    RankState mine(model, session.rank());
    load_into(session, *stores[session.rank()], mine);
  });
}

std::string load_model(const Stores& stores, const Model& model, std::int64_t memory) {
  std::vector<std::atomic<std::size_t>> holders(kVersionsTried);
  const Outcome outcome = run_call(static_cast<int>(stores.size()), [&](Session& session) {
    RankState mine(model, session.rank());
    load_into(session, *stores[session.rank()], mine, memory);
    for (int version = 1; version < kVersionsTried; ++version) {
      if (mine.holds(version)) ++holders[version];
    }
  });
  if (!succeeded(outcome)) return all_say(outcome, {}) ? outcome.front() : "only some ranks failed";
  for (int version = 1; version < kVersionsTried; ++version) {
    if (holders[version] == stores.size()) return concat("version ", version);
  }
  return "mixed";
}

testing::AssertionResult succeeded(const Outcome& outcome) {
  for (const std::string& error : outcome) {
    if (!error.empty()) return testing::AssertionFailure() << error;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult all_say(const std::vector<std::string>& messages,
                                 const std::vector<std::string>& phrases) {
  if (messages.empty()) return testing::AssertionFailure() << "there is no message";
  for (const std::string& error : messages) {
    if (error.empty()) return testing::AssertionFailure() << "a rank did not fail";
    for (const std::string& phrase : phrases) {
      if (error.find(phrase) == std::string::npos) {
        return testing::AssertionFailure() << in_quotes(phrase) << " is not in: " << error;
      }
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult all_fail_with(const Outcome& outcome, const ErrorDetails& expected,
                                       const std::vector<std::string>& phrases) {
  if (!all_say(outcome, phrases)) return all_say(outcome, phrases);
  for (std::size_t i = 0; i < outcome.size(); ++i) {
    const auto& [code, key, rank, path] = outcome.details.at(i);
    if (code == expected.code && (expected.key.empty() || key == expected.key) &&
        (!expected.rank || rank == expected.rank) &&
        (expected.path.empty() || path == expected.path)) {
      continue;
    }
    return testing::AssertionFailure()
           << "code " << static_cast<int>(code) << ", key " << in_quotes(key) << ", rank "
           << rank.value_or(kNone) << ", path " << in_quotes(path) << ": " << outcome[i];
  }
  return testing::AssertionSuccess();
}

Outcome error_of(const std::function<void()>& work) {
  Outcome outcome(1);
  outcome.details.resize(1);
  try {
    work();
  } catch (const Error& error) {
    outcome.front() = error.what();
    outcome.details.front() = error.details();
  }
  return outcome;
}

}  // namespace shardkeep::test
