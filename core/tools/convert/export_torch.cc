#include <algorithm>
#include <charconv>
#include <map>
#include <set>

#include "formats/torch/item_writer.h"
#include "formats/torch/pickle_excerpt.h"
#include "formats/torch/pickle_writer.h"
#include "formats/torch/torch_file.h"
#include "tools/convert/exporters.h"
#include "tools/convert/zip_writer.h"

namespace shardkeep {
namespace {

std::string from_hex(std::string_view text) {
  std::string bytes(text.size() / 2, '\0');
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    std::uint8_t byte = 0;
    std::from_chars(&text[2 * i], &text[2 * i] + 2, byte, 16);
    bytes[i] = static_cast<char>(byte);
  }
  return bytes;
}

/// One pickle for the whole tree. Values keep their own, which are copied as data.
class TreePickler {
 public:
  explicit TreePickler(const Export& job) : job_(&job), children_(list_children(job.plan->nodes)) {
    std::vector<PieceId> pieces;
    for (const int array : job.plan->arrays_of(NodeKind::Value)) pieces.push_back({array, 0});
    job.source->read_items(
        pieces, [&](std::size_t i, const std::string& item) { add_value(pieces[i].array, item); });
  }

  std::string run() {
    write(0);
    if (!unusual_.empty()) {
      job_->result->warnings.push_back(concat("torch.load needs weights_only=False for ",
                                              short_list(unusual_),
                                              ", unless their classes are allowed"));
    }
    return out_.finish();
  }

  /// Of the tensors within values, by key.
  std::vector<std::pair<std::string, std::string>> storages;

 private:
  void add_value(int array, const std::string& item) {
    if (!Zip::begins(item)) {
      fail(job_->plan->name_of(array),
           " is not in the format of torch.save; leave it out with --exclude");
    }
    const Zip zip(item);
    const std::string bytes = read_torch_pickle(zip);
    const Pickle pickle(bytes);
    // All values now share one zip, so their storages need keys of their own.
    std::map<std::string, std::pair<std::string, PickleObject>> keys;
    for (PickleObject* id :
         std::set(pickle.persistent_ids().begin(), pickle.persistent_ids().end())) {
      const std::string old = id->item(2).string();
      auto& [opcode, key] = keys[old];
      if (opcode.empty()) {
        const std::string& name =
            storages.emplace_back(concat("value", storages.size()), zip.read("data/" + old)).first;
        append_as<std::uint32_t>(opcode += 'X', name.size());
        key.kind = PickleObject::Kind::Text;
        key.source = opcode += name;
      }
      id->items[2] = &key;
    }
    values_[array] = make_excerpt(pickle.root(), pickle.protocol()).pickle;
    if (pickle.protocol() > 2 || std::ranges::any_of(pickle.objects(), is_unusual))
      unusual_.push_back(job_->plan->name_of(array));
  }

  static bool is_unusual(const PickleObject& object) {
    const std::set<std::string_view> usual{"__builtin__",  "builtins", "_codecs",
                                           "collections",  "torch",    "torch._utils",
                                           "torch.storage"};
    return object.kind == PickleObject::Kind::Global && !usual.contains(object.source);
  }

  void write(int number) {
    const Node& node = job_->plan->nodes[number];
    if (node.kind == NodeKind::Value) {
      out_.splice(values_.at(node.array));
    } else if (node.kind == NodeKind::Tensor) {
      const DType& dtype = *job_->plan->dtypes[node.array];
      if (!dtype.in_torch)
        fail(job_->plan->name_of(node.array), " is ", dtype.name,
             ", which torch lacks; leave it out with --exclude");
      pickle_tensor(out_, dtype, job_->shape_of(node.array), std::to_string(node.array));
    } else if (node.kind == NodeKind::Mapping || !is_indexed(number)) {
      out_.dict([&] {
        for (const int child : children_[number]) {
          write_key(job_->plan->nodes[child].key);
          write(child);
        }
      });
    } else if (node.kind == NodeKind::List) {
      out_.list([&] { write_items(number); });
    } else {
      out_.tuple([&] { write_items(number); });
    }
  }

  [[nodiscard]] bool is_indexed(int number) const {
    return std::ranges::all_of(children_[number],
                               [&](int child) { return job_->plan->nodes[child].key.is_index(); });
  }

  void write_items(int number) {
    std::map<std::int64_t, int> by_index;
    for (const int child : children_[number])
      by_index[std::stoll(job_->plan->nodes[child].key.text)] = child;
    std::int64_t next = 0;
    for (const auto& [index, child] : by_index) {
      for (; next++ < index;) out_.none();
      write(child);
    }
  }

  void write_key(const Key& key) {
    if (key.kind == Key::Kind::Text) out_.string(key.text);
    if (key.kind == Key::Kind::Integer) out_.integer(std::stoll(key.text));
    if (key.kind != Key::Kind::Pickled) return;
    const std::string bytes = from_hex(key.pickle);
    const Pickle pickle(bytes);
    out_.splice(make_excerpt(pickle.root(), pickle.protocol()).pickle);
  }

  const Export* job_;
  std::vector<std::vector<int>> children_;
  std::map<int, std::string> values_;
  std::vector<std::string> unusual_;
  PickleWriter out_;
};

}  // namespace

void export_torch_file(const Export& job, Output& output, const std::string& name) {
  TreePickler pickler(job);
  std::vector<std::pair<std::string, std::string>> small{
      {"data.pkl", pickler.run()}, {"byteorder", "little"}, {"version", "3\n"}};
  for (auto& [key, contents] : pickler.storages)
    small.emplace_back("data/" + key, std::move(contents));
  std::vector<ZipWriter::Entry> entries;
  entries.reserve(small.size());
  for (const auto& [entry, contents] : small)
    entries.push_back({"archive/" + entry, std::ssize(contents)});
  std::vector<Opened::Request> requests;
  for (const int array : job.plan->arrays_of(NodeKind::Tensor)) {
    entries.push_back({concat("archive/data/", array), job.bytes_of(array)});
    requests.push_back({array, job.plan->dtypes[array]});
    job.context->progress->total += job.bytes_of(array);
  }
  ZipWriter zip(std::move(entries));
  const auto file = output.create(name, job.result->bytes = zip.size());
  for (const auto& [entry, contents] : small) zip.append(*file, bytes_of(contents));
  job.source->stream(requests, [&](const Slab& slab) { zip.append(*file, slab.bytes()); });
  file->close();
}

}  // namespace shardkeep
