// Each method takes the GIL, starts the work in Python, and awaits the Pending that it gets.
#include "python_group.h"

#include "conversions.h"
#include "pending.h"

namespace shardkeep::bindings {
namespace {

/// Each transfer as its peer, its number and a NumPy array.
nb::list to_python(std::span<const Link::Transfer> transfers) {
  nb::list all;
  for (const auto& [ticket, buffer, offset, bytes] : transfers) {
    const nb::object array = lend(buffer, offset + bytes)[nb::slice(offset, offset + bytes)];
    all.append(nb::make_tuple(ticket.peer, ticket.number, array));
  }
  return all;
}

nb::list to_python(const Group::Entries& entries) {
  nb::list items;
  for (const auto& [key, value] : entries) items.append(nb::make_tuple(key, to_bytes(value)));
  return items;
}

class PythonLink final : public Link {
 public:
  explicit PythonLink(nb::object link) : link_(std::move(link)) {}

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives,
                const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    await(link_->attr("exchange")(to_python(sends), to_python(receives)), poll);
  }

  void close(const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    await(link_->attr("close")(), poll);
  }

 private:
  Held link_;
};

class PythonGroup final : public Group {
 public:
  PythonGroup(int rank, int size, nb::object peers, std::unique_ptr<Combiner> combiner = nullptr)
      : rank_(rank), size_(size), peers_(std::move(peers)), combiner_(std::move(combiner)) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void set(const Entries& entries, const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    await(peers_->attr("set")(to_python(entries)), poll);
  }

  Values get(const Keys& keys, const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    Values values;
    const nb::object found = await(peers_->attr("get")(keys), poll);
    for (const nb::handle value : found) {
      values.emplace_back();
      if (!value.is_none()) values.back() = from_bytes(nb::cast<nb::bytes>(value));
    }
    return values;
  }

  void erase(const Keys& keys, const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    await(peers_->attr("erase")(keys), poll);
  }

  std::string claim(const std::string& key, const std::string& value, const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    return from_bytes(
        nb::cast<nb::bytes>(await(peers_->attr("claim")(key, to_bytes(value)), poll)));
  }

  std::unique_ptr<Link> connect(const std::string& name, std::chrono::microseconds timeout,
                                const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    const double seconds = std::chrono::duration<double>(timeout).count();
    return std::make_unique<PythonLink>(await(peers_->attr("connect")(name, seconds), poll));
  }

  Combiner* combiner() override { return combiner_.get(); }

 private:
  int rank_;
  int size_;
  Held peers_;
  std::unique_ptr<Combiner> combiner_;
};

class PythonCombiner final : public Combiner {
 public:
  explicit PythonCombiner(nb::object combiner) : combiner_(std::move(combiner)) {}

  void append(const Group::Entries& entries, const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    await(combiner_->attr("append")(to_python(entries)), poll);
  }

  std::string host_name() override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<std::string>(combiner_->attr("host_name")());
  }

  std::string serve(const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<std::string>(await(combiner_->attr("serve")(), poll));
  }

  std::unique_ptr<Group> reach(const std::string& address, const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    return std::make_unique<PythonGroup>(/*rank=*/0, /*size=*/1,
                                         await(combiner_->attr("reach")(address), poll));
  }

 private:
  Held combiner_;
};

}  // namespace

std::unique_ptr<Group> make_python_group(int rank, int size, nb::object peers,
                                         nb::object combiner) {
  return std::make_unique<PythonGroup>(
      rank, size, std::move(peers),
      combiner.is_none() ? nullptr : std::make_unique<PythonCombiner>(std::move(combiner)));
}

}  // namespace shardkeep::bindings
