#include "sample.h"

#include <deque>
#include <future>

#include "communication/thread_group.h"
#include "formats/torch/item_writer.h"
#include "load/checkpoint.h"
#include "save/save.h"

namespace shardkeep::test {
namespace {

// So little that one thread reads, as to start threads takes longer than all the rest.
constexpr std::int64_t kMemory = limits::kMiB;

class FixedIds final : public Clock {
 public:
  explicit FixedIds(int number) : number_(number) {}

  Duration unix_time() override { return Duration(number_); }
  std::uint64_t random() override { return number_; }

 private:
  int number_;
};

class SampleState {
 public:
  SampleState(int rank, int ranks) {
    state_.nodes.emplace_back();
    const int model = add(0, Key::of("model"), NodeKind::Mapping);
    state_.nodes[model].type = "collections.OrderedDict";
    const Box rows{{2 * rank, 0}, {2, 6}};
    add_tensor(model, Key::of("weight"), "float32", {2 * ranks, 6}, {rows});
    const LocalArray weight = state_.arrays.back();
    add_array(model, Key::of("tied"), NodeKind::Tensor, weight);
    add_tensor(model, Key::of("empty"), "int64", {0, 3}, {Box::whole({0, 3})});
    const std::vector<Box> uneven{{{0, 0}, {1, 3}}, {{1, 0}, {1, 1}}, {{1, 1}, {1, 2}}};
    add_tensor(model, Key::of(7), "bfloat16", {2, 3}, uneven);
    add_tensor(model, Key::of("subclass"), "int8", {ranks}, {{{rank}, {1}}});
    if (rank == 0) make_opaque(state_.arrays.back().shards.front());

    const int list = add(0, {Key::Kind::Pickled, "None", "80024e2e"}, NodeKind::List);
    add_value(list, Key::of(0), 1000);
    add_value(0, Key::of("model.weight"), rank);
    add_value(add(0, Key::of("loader"), NodeKind::PerRank), {}, 100 + rank);
  }

  [[nodiscard]] const State& state() const { return state_; }

 private:
  int add(int parent, const Key& key, NodeKind kind) {
    state_.nodes.push_back({parent, key, kind, "", kNone, kNone, {}});
    return static_cast<int>(state_.nodes.size()) - 1;
  }
  void add_array(int parent, const Key& key, NodeKind kind, const LocalArray& array) {
    state_.nodes[add(parent, key, kind)].array = static_cast<int>(state_.arrays.size());
    state_.arrays.push_back(array);
  }
  std::byte* keep(std::string bytes) {
    return mutable_bytes_of(memory_.emplace_back(std::move(bytes))).data();
  }

  void add_tensor(int parent, const Key& key, const char* dtype, const Dims& shape,
                  const std::vector<Box>& boxes) {
    LocalArray array{&dtype_named(dtype), shape, {}, 0, ""};
    for (const Box& box : boxes) {
      std::string bytes;
      const std::int64_t first = (50 * box.offsets.front()) + (9 * box.offsets.back());
      while (std::ssize(bytes) < box.elements() * array.dtype->size) {
        bytes += static_cast<char>(first + std::ssize(bytes));
      }
      array.shards.push_back(View::packed(box, *array.dtype, keep(bytes)));
    }
    add_array(parent, key, NodeKind::Tensor, array);
  }

  static std::string item_of(std::int64_t number) {
    PickleWriter pickle;
    pickle.integer(number);
    return frame_value(pickle.finish());
  }
  void make_opaque(View& shard) {
    shard.data = keep(item_of(-1));
    shard.opaque_bytes = std::ssize(memory_.back());
  }
  void add_value(int parent, const Key& key, std::int64_t number) {
    const std::string item = item_of(number);
    const View view = View::of_bytes(keep(item), std::ssize(item));
    add_array(parent, key, NodeKind::Value, {view.dtype, view.box.sizes, {view}, 0, ""});
  }

  State state_;
  std::deque<std::string> memory_;
};

/// The arrays that a load returns, each as its dtype, its shape and its bytes.
class ArrayReader {
 public:
  ArrayReader(Checkpoint& checkpoint, std::int64_t most_bytes)
      : checkpoint_(&checkpoint), room_(most_bytes) {}

  void want(int number) {
    const Manifest& manifest = checkpoint_->manifest();
    const Array& array = manifest.arrays[number];
    const Box whole = Box::whole(manifest.layout_of(number).shape);
    View view = View::packed(whole, *array.dtype, nullptr);
    if (view.bytes() > room_ || contents_.contains(number)) return;
    room_ -= view.bytes();
    std::string& bytes = contents_[number];
    if (array.is_value) {
      items_.push_back({number, 0});
      return;
    }
    bytes = concat(array.dtype->name, shape_text(whole.sizes));
    bytes.resize(bytes.size() + view.bytes());
    view.data = mutable_bytes_of(bytes).last(view.bytes()).data();
    tensors_.arrays.push_back({array.dtype, whole.sizes, {view}, 0, ""});
    tensors_.sources.push_back(number);
  }

  std::map<int, std::string> read(Session& session) {
    const auto overlaps = checkpoint_->find_opaque(session, tensors_, kMemory);
    for (std::size_t i = 0; i < overlaps.size(); ++i) {
      if (overlaps[i].empty()) continue;
      const View whole = std::exchange(tensors_.arrays[i].shards, {}).front();
      for (const Overlap& one : overlaps[i]) {
        if (one.is_opaque) {
          items_.push_back(one.id);
        } else {
          tensors_.arrays[i].shards.push_back(
              {one.part, whole.dtype, whole.address_of(one.part.offsets), whole.strides});
        }
      }
    }
    checkpoint_->read(session, tensors_, {.memory = kMemory});
    checkpoint_->read_items(session, items_, kMemory, [&](std::size_t i, const std::string& item) {
      contents_[items_[i].array] += item;
    });
    return std::move(contents_);
  }

 private:
  Checkpoint* checkpoint_;
  std::int64_t room_;
  Destinations tensors_;
  std::vector<PieceId> items_;
  std::map<int, std::string> contents_;
};

}  // namespace

void save_sample(Store& store, int ranks, int number) {
  const auto groups = make_thread_groups(ranks);
  const auto save = [&](int rank) {
    FixedIds clock(number);
    Session session(*groups[rank], {"save", "ckpt", "ckpt"}, {.clock = &clock});
    const SampleState sample(rank, ranks);
    const SaveOptions options{.piece_bytes = 256,
                              .block_bytes = 32,
                              .bytes_per_lane = 128,
                              .threads = 2 * ranks,
                              .machine = "one"};
    session.run([&] { Save(session, store, sample.state(), nullptr, options).write_and_commit(); });
  };
  std::vector<std::future<void>> saves;
  saves.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    saves.push_back(std::async(std::launch::async, save, rank));
  for (std::future<void>& one : saves) one.get();
}

std::string read_everything(Session& session, Store& store, std::int64_t most_bytes) {
  Checkpoint checkpoint(store, resolve_checkpoint(session, store));
  MatchReport match_report;
  const std::vector<ResultNode> tree =
      checkpoint.match(session, {}, {.per_rank = PerRankPolicy::All}, match_report);
  ArrayReader reader(checkpoint, most_bytes);
  for (const ResultNode& result : tree) {
    if (result.node.array != kNone) reader.want(result.node.array);
  }
  std::map<int, std::string> contents = reader.read(session);
  wire::Encoder text;
  for (const ResultNode& result : tree) text.put(result.node);
  text.put(std::vector<std::pair<int, std::string>>(contents.begin(), contents.end()));
  return text.take();
}

std::string read_everything(Store& store, std::int64_t most_bytes) {
  const auto groups = make_thread_groups(1);
  Session session(*groups.front(), {"load", "ckpt", "ckpt"}, {});
  session.start();
  return read_everything(session, store, most_bytes);
}

}  // namespace shardkeep::test
