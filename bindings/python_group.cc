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
  PythonGroup(int rank, int size, nb::object peers)
      : rank_(rank), size_(size), peers_(std::move(peers)) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void set(const Entries& entries, const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    nb::list items;
    for (const auto& [key, value] : entries) items.append(nb::make_tuple(key, to_bytes(value)));
    await(peers_.attr("set")(items), poll);
  }

  Values get(const Keys& keys, const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    Values values;
    const nb::object found = await(peers_.attr("get")(keys), poll);
    for (const nb::handle value : found) {
      values.emplace_back();
      if (!value.is_none()) values.back() = from_bytes(nb::cast<nb::bytes>(value));
    }
    return values;
  }

  void erase(const Keys& keys, const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    await(peers_.attr("erase")(keys), poll);
  }

  std::string claim(const std::string& key, const std::string& value, const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    return from_bytes(nb::cast<nb::bytes>(await(peers_.attr("claim")(key, to_bytes(value)), poll)));
  }

  std::unique_ptr<Link> connect(const std::string& name, std::chrono::microseconds timeout,
                                const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    const double seconds = std::chrono::duration<double>(timeout).count();
    return std::make_unique<PythonLink>(await(peers_.attr("connect")(name, seconds), poll));
  }

 private:
  int rank_;
  int size_;
  nb::object peers_;
};

}  // namespace

std::unique_ptr<Group> make_python_group(int rank, int size, nb::object peers) {
  return std::make_unique<PythonGroup>(rank, size, std::move(peers));
}

}  // namespace shardkeep::bindings
