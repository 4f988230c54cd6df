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
  Member(Network& network, int rank) : network_(&network), keys_(network.keys_), rank_(rank) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return network_->ranks_; }

  /// One at a time, so that a fault can reach some ranks' replies and not the others'.
  void set(const Entries& entries, const Poll& poll) override {
    for (const auto& entry : entries) {
      network_->ask_store("set", entry.first, poll, [&] { (*keys_)[entry.first] = entry.second; });
    }
  }

  Values get(const Keys& keys, const Poll& poll) override {
    Values values(keys.size());
    network_->ask_store("look", keys.front(), poll, [&] {
      for (std::size_t i = 0; i < keys.size(); ++i) {
        if (const auto found = keys_->find(keys[i]); found != keys_->end())
          values[i] = found->second;
      }
    });
    return values;
  }

  void erase(const Keys& keys, const Poll& poll) override {
    network_->ask_store("erase", keys.front(), poll, [&] {
      for (const std::string& key : keys) keys_->erase(key);
    });
  }

  std::string claim(const std::string& key, const std::string& value, const Poll& poll) override {
    std::string held;
    network_->ask_store("claim", key, poll,
                        [&] { held = keys_->try_emplace(key, value).first->second; });
    return held;
  }

  std::unique_ptr<Link> connect(const std::string& name, Time /*timeout*/,
                                const Poll& poll) override {
    network_->ask_store("connect", name, poll, [] {});
    return std::make_unique<Wire>(*network_, name, rank_);
  }

 private:
  Network* network_;
  Network::Keys* keys_;
  int rank_;
};

std::unique_ptr<Group> Network::make_group(int rank) {
  return std::make_unique<Member>(*this, rank);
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
