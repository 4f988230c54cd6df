// Binds Store, and presents a Client of shardkeep/_storage/client.py to the core as a Bucket.
#include "store.h"

#include <nanobind/stl/unique_ptr.h>

#include "conversions.h"
#include "directory/store_scope.h"
#include "pending.h"
#include "store/directory_store.h"
#include "store/object_store.h"

namespace shardkeep::bindings {
namespace {

/// Runs a coroutine method of a Client or of its Upload, and returns the result. The caller holds
/// the GIL.
nb::object request(const Held& client, nb::handle method, const Poll& poll, auto&&... arguments) {
  return await(client->attr("start")(method, arguments...), poll);
}

class PythonUpload final : public Upload {
 public:
  PythonUpload(const Held& client, nb::object upload)
      : client_(&client), upload_(std::move(upload)) {}

  void send(const Payload& parts, const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    request(*client_, upload_->attr("send"), poll, lend(parts.buffer, parts.bytes));
  }
  void complete(const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    request(*client_, upload_->attr("complete"), poll);
  }
  void abort(const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    request(*client_, upload_->attr("abort"), poll);
  }

 private:
  const Held* client_;
  Held upload_;
};

class PythonBucket final : public Bucket {
 public:
  explicit PythonBucket(nb::object client)
      : can_copy_(nb::cast<bool>(client.attr("can_copy"))), client_(std::move(client)) {}

  std::string connect(const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<std::string>(call("connect", poll));
  }

  std::vector<Entry> list(const std::string& directory, const Poll& poll) override {
    using Listed = std::vector<std::pair<std::string, std::optional<std::int64_t>>>;
    const nb::gil_scoped_acquire gil;
    std::vector<Entry> entries;
    for (auto& [name, size] : nb::cast<Listed>(call("list", poll, to_text(directory)))) {
      entries.push_back({.name = std::move(name), .size = size});
    }
    return entries;
  }

  std::int64_t size(const std::string& name, const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<std::int64_t>(call("size", poll, to_text(name)));
  }

  Received read(const std::string& name, std::int64_t offset, MutableBytes out,
                const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    const nb::object reply = call("read", poll, to_text(name), offset, offset + out.size());
    Py_buffer view;
    if (PyObject_GetBuffer(reply[0].ptr(), &view, PyBUF_SIMPLE) != 0) throw nb::python_error();
    const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&view, PyBuffer_Release);
    if (view.len == std::ssize(out))
      without_gil([&] { std::memcpy(out.data(), view.buf, view.len); });
    return {.bytes = view.len, .object_size = nb::cast<std::optional<std::int64_t>>(reply[1])};
  }

  void put(const std::string& name, const Payload& contents, bool overwrites,
           const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    call("put", poll, to_text(name), lend(contents.buffer, contents.bytes), overwrites);
  }

  std::unique_ptr<Upload> upload(const std::string& name, std::int64_t part_bytes) override {
    const nb::gil_scoped_acquire gil;
    return std::make_unique<PythonUpload>(client_, client_->attr("upload")(name, part_bytes));
  }

  void remove(const std::string& name, const Poll& poll) override {
    call_with_name("remove", name, poll);
  }

  [[nodiscard]] bool can_copy() const override { return can_copy_; }
  void copy(const std::string& from, const std::string& to, const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    call("copy", poll, to_text(from), to_text(to));
  }
  std::string version(const std::string& name, const Poll& poll) override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<std::string>(call("version", poll, to_text(name)));
  }

  void make_directory(const std::string& directory, const Poll& poll) override {
    call_with_name("make_directory", directory, poll);
  }
  void remove_directory(const std::string& directory, const Poll& poll) override {
    call_with_name("remove_directory", directory, poll);
  }

 private:
  /// Runs a method of the client. The caller holds the GIL.
  nb::object call(const char* method, const Poll& poll, auto&&... arguments) {
    return request(client_, client_->attr(method), poll, arguments...);
  }

  /// Takes the GIL, and runs a method of the client that takes a name and returns nothing.
  void call_with_name(const char* method, const std::string& name, const Poll& poll) {
    const nb::gil_scoped_acquire gil;
    call(method, poll, to_text(name));
  }

  bool can_copy_;
  Held client_;
};

}  // namespace

void bind_store(const nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Store>(module, "Store", "One checkpoint directory as this rank sees it.")
      .def_static(
          "directory", [](const nb::bytes& root) { return make_directory_store(from_bytes(root)); },
          "root"_a)
      .def_static(
          "remote",
          [](const nb::bytes& url, nb::object client) {
            return make_object_store(from_bytes(url),
                                     std::make_unique<PythonBucket>(std::move(client)));
          },
          "url"_a, "client"_a, "The store for a URL. `client` is a _storage.client.Client.")
      .def(
          "has",
          [](Store& self, Session& session, const std::string& name) {
            const StoreScope scope(session, self);
            return is_in_root(self, name);
          },
          "session"_a, "name"_a, NoGil(), "Whether the directory lists `name`. Not collective.")
      .def_prop_ro(
          "address", [](Store& self) { return reinterpret_cast<std::uintptr_t>(&self); },
          "Where the C++ object lies, for native code outside this module.");
}

}  // namespace shardkeep::bindings
