#include "object_server.h"

#include <algorithm>

#include "base/error.h"

namespace shardkeep::simulation {

using namespace std::chrono_literals;

class ObjectServer::Client final : public Bucket {
 public:
  Client(ObjectServer& server, std::string directory)
      : server_(&server), objects_(&server.objects_), directory_(std::move(directory)) {}

  std::string connect(const Poll& poll) override {
    server_->request("connect", "", poll);
    return std::to_string(server_->chaos_->scheduler().process().host);
  }

  std::vector<Entry> list(const std::string& within, const Poll& poll) override {
    const std::string directory = key_of(within);
    server_->request("list", directory, poll);
    const std::string prefix = directory.empty() ? "" : directory + "/";
    std::vector<Entry> entries;
    for (const auto& [name, bytes] : *objects_) {
      if (!name.starts_with(prefix)) continue;
      const std::size_t slash = name.find('/', prefix.size());
      Entry entry{name.substr(prefix.size(), slash - prefix.size()), {}};
      if (slash == std::string::npos) entry.size = std::ssize(bytes);
      if (entries.empty() || entries.back().name != entry.name) entries.push_back(std::move(entry));
    }
    return entries;
  }

  std::int64_t size(const std::string& within, const Poll& poll) override {
    const std::string name = key_of(within);
    server_->request("head", name, poll);
    return std::ssize(object(name));
  }

  Received read(const std::string& within, std::int64_t offset, MutableBytes out,
                const Poll& poll) override {
    const std::string name = key_of(within);
    server_->request("get", name, poll);
    const Bytes all = bytes_of(object(name));
    const Bytes rest = all.subspan(std::min(offset, std::ssize(all)));
    const Bytes sent = rest.first(std::min(rest.size(), out.size()));
    std::ranges::copy(sent, out.begin());
    return {std::ssize(sent), std::ssize(all)};
  }

  void put(const std::string& within, const Payload& contents, bool overwrites,
           const Poll& poll) override {
    const std::string name = key_of(within);
    const auto is_stored = std::make_shared<bool>();
    server_->request("put", name, poll, [=, objects = objects_] {
      *is_stored = overwrites || !objects->contains(name);
      if (*is_stored) (*objects)[name] = text_of(contents.buffer->slice(0, contents.bytes));
    });
    if (!*is_stored) throw Error("412 Precondition Failed", ErrorCode::AlreadyExists);
  }

  std::unique_ptr<Upload> upload(const std::string& name, std::int64_t /*part_bytes*/) override {
    throw std::logic_error(name +
                           " is too large for the simulation, which has no uploads in parts");
  }

  void remove(const std::string& within, const Poll& poll) override {
    const std::string name = key_of(within);
    server_->request("delete", name, poll, [name, objects = objects_] { objects->erase(name); });
  }

  [[nodiscard]] bool can_copy() const override { return true; }

  void copy(const std::string& from, const std::string& to, const Poll& poll) override {
    const std::string source = key_of(from);
    const std::string name = key_of(to);
    server_->request("copy", name, poll, [source, name, objects = objects_] {
      if (objects->contains(source)) (*objects)[name] = objects->at(source);
    });
    static_cast<void>(object(name));  // throws if there was nothing to copy
  }

  std::string version(const std::string& within, const Poll& poll) override {
    const std::string name = key_of(within);
    server_->request("head", name, poll);
    return std::to_string(std::hash<std::string>{}(object(name)));
  }

  // A bucket has no directories.
  void make_directory(const std::string& /*directory*/, const Poll& /*poll*/) override {}
  void remove_directory(const std::string& /*directory*/, const Poll& /*poll*/) override {}

 private:
  [[nodiscard]] std::string key_of(const std::string& name) const {
    return directory_ + (directory_.empty() || name.empty() ? "" : "/") + name;
  }

  [[nodiscard]] const std::string& object(const std::string& name) const {
    const auto found = objects_->find(name);
    if (found == objects_->end()) throw Error("404 Not Found", ErrorCode::FileNotFound);
    return found->second;
  }

  ObjectServer* server_;
  std::map<std::string, std::string>* objects_;
  std::string directory_;
};

std::unique_ptr<Bucket> ObjectServer::make_client(const std::string& directory) {
  return std::make_unique<Client>(*this, directory);
}

void ObjectServer::request(std::string_view verb, const std::string& name, const Poll& poll,
                           const Effect& change) {
  using enum Chaos::Fate;
  const Chaos::Fate fate = chaos_->meet(Chaos::Medium::Bucket, verb, name, poll);
  const Time now = chaos_->scheduler().now();
  while (!stragglers_.empty() && stragglers_.begin()->first <= now) {
    chaos_->count(Event::LateRequest);
    chaos_->note("LANDED", "an earlier request, just before that");
    stragglers_.extract(stragglers_.begin()).mapped()();
  }
  Dice& dice = chaos_->dice();
  if (change && fate == LandsLate) {
    has_had_stragglers_ = true;
    stragglers_.emplace(now + dice.below(dice.pick<Time>({30ms, 300ms})), change);
  }
  if (change && (fate == Succeeds || fate == LosesReply)) change();
  if (fate == Fails && dice.one_in(2)) fail(ErrorCode::StorageFailed, "403 Forbidden");
  if (fate != Succeeds) throw Error("the connection was reset", ErrorCode::Transient);
}

}  // namespace shardkeep::simulation
