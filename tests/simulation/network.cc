#include "network.h"

#include <algorithm>

#include "base/error.h"

namespace shardkeep::simulation {

using namespace std::chrono_literals;

class Network::Wire final : public Link {
 public:
  Wire(Network& network, std::string name, int rank)
      : network_(&network), name_(std::move(name)), rank_(rank) {}

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives,
                const Poll& poll) override {
    auto& in_transit = network_->in_transit_;
    network_->perform("exchange", name_, poll, [&] {
      for (const Transfer& send : sends) {
        in_transit[{name_, rank_, send.ticket.peer, send.ticket.number}] = text_of(send.data());
      }
    });
    for (const Transfer& receive : receives) {
      const std::tuple route{name_, receive.ticket.peer, rank_, receive.ticket.number};
      network_->wait_until([&] { return in_transit.contains(route); }, poll);
      std::string bytes = std::move(in_transit.extract(route).mapped());
      if (std::ssize(bytes) != receive.bytes) {
        throw std::logic_error("a transfer has the wrong length");
      }
      // A faulty network may change what it delivers. The bytes alone tell nobody of it.
      if (network_->chaos_->meet(Chaos::Medium::Network, "deliver", name_, poll) !=
          Chaos::Fate::Succeeds) {
        bytes.front() ^= 1;
        network_->chaos_->count(Event::DamagedTransfer);
      }
      std::ranges::copy(bytes_of(bytes), receive.data().begin());
      network_->chaos_->count(Event::PeerTransfer);
    }
    // A send ends only once it has been received, so a wrong order of transfers is a deadlock.
    for (const Transfer& send : sends) {
      const std::tuple route{name_, rank_, send.ticket.peer, send.ticket.number};
      network_->wait_until([&] { return !in_transit.contains(route); }, poll);
    }
  }

 private:
  Network* network_;
  std::string name_;
  int rank_;
};

class Network::Member final : public Group {
 public:
  Member(Network& network, int rank, std::unique_ptr<Combiner> combiner)
      : network_(&network), keys_(network.keys_), rank_(rank), combiner_(std::move(combiner)) {}
  /// A client of a host's store.
  Member(Network& network, HostStore& store)
      : network_(&network), keys_(&store.keys), host_store_(&store) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return network_->ranks_; }

  /// One at a time, so that a fault can reach some ranks' replies and not the others'.
  void set(const Entries& entries, const Poll& poll) override {
    for (const auto& entry : entries) {
      ask("set", entry.first, poll, [&] { (*keys_)[entry.first] = entry.second; });
    }
  }

  Values get(const Keys& keys, const Poll& poll) override {
    Values values(keys.size());
    ask("look", keys.front(), poll, [&] {
      for (std::size_t i = 0; i < keys.size(); ++i) {
        if (const auto found = keys_->find(keys[i]); found != keys_->end())
          values[i] = found->second;
      }
    });
    return values;
  }

  void erase(const Keys& keys, const Poll& poll) override {
    ask("erase", keys.front(), poll, [&] {
      for (const std::string& key : keys) keys_->erase(key);
    });
  }

  std::string claim(const std::string& key, const std::string& value, const Poll& poll) override {
    std::string held;
    ask("claim", key, poll, [&] { held = keys_->try_emplace(key, value).first->second; });
    return held;
  }

  std::unique_ptr<Link> connect(const std::string& name, Time /*timeout*/,
                                const Poll& poll) override {
    ask("connect", name, poll, [] {});
    return std::make_unique<Wire>(*network_, name, rank_);
  }

  Combiner* combiner() override { return combiner_.get(); }

 private:
  void ask(std::string_view verb, std::string_view key, const Poll& poll,
           const std::function<void()>& effect) {
    if (host_store_ == nullptr) {
      network_->ask_store(verb, key, poll, effect);
      return;
    }
    network_->perform("relay", key, poll, effect);
    if (host_store_->server->is_dead) fail(ErrorCode::Other, "the host's store is gone");
    network_->chaos_->count(Event::Relayed);
  }

  Network* network_;
  Network::Keys* keys_;
  int rank_ = 0;
  std::unique_ptr<Combiner> combiner_;
  const HostStore* host_store_ = nullptr;
};

class Network::HostCombiner final : public Combiner {
 public:
  HostCombiner(Network& network, int host) : network_(&network), name_(std::to_string(host)) {}

  void append(const Group::Entries& entries, const Poll& poll) override {
    for (const auto& entry : entries) {
      network_->ask_store("append", entry.first, poll,
                          [&] { (*network_->keys_)[entry.first] += entry.second; });
    }
  }

  std::string host_name() override { return name_; }

  std::string serve(const Poll& poll) override {
    const Process* server = &network_->chaos_->scheduler().process();
    network_->perform("serve", name_, poll, [&] { network_->host_stores_[name_].server = server; });
    return name_;
  }

  std::unique_ptr<Group> reach(const std::string& address, const Poll& poll) override {
    network_->perform("reach", address, poll, [] {});
    return std::make_unique<Member>(*network_, network_->host_stores_.at(address));
  }

 private:
  Network* network_;
  std::string name_;
};

std::unique_ptr<Group> Network::make_group(int rank, std::optional<int> host) {
  return std::make_unique<Member>(*this, rank,
                                  host ? std::make_unique<HostCombiner>(*this, *host) : nullptr);
}

void Network::perform(std::string_view verb, std::string_view object, const Poll& poll,
                      const std::function<void()>& effect) {
  const Chaos::Fate fate = chaos_->meet(Chaos::Medium::Network, verb, object, poll);
  if (fate != Chaos::Fate::Fails) effect();
  if (fate != Chaos::Fate::Succeeds) fail(ErrorCode::Other, "the connection was reset");
}

void Network::ask_store(std::string_view verb, std::string_view key, const Poll& poll,
                        const std::function<void()>& effect) {
  if (host_ != nullptr && host_->is_dead) {
    chaos_->scheduler().pass(0us);
    if (!std::exchange(is_store_lost_, true)) chaos_->count(Event::LostRendezvous);
    fail(ErrorCode::Other, "the rendezvous store is gone");
  }
  perform(verb, key, poll, effect);
}

void Network::wait_until(const std::function<bool()>& done, const Poll& poll) {
  Scheduler& scheduler = chaos_->scheduler();
  for (const Time start = scheduler.now(); !done(); poll()) {
    scheduler.sleep(std::min<Time>((scheduler.now() - start) / 16, limits::kPollInterval));
  }
}

}  // namespace shardkeep::simulation
