#include "manager/watchdog.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>

#include "store/mount.h"

namespace shardkeep {
namespace {

/// How many managers of this process have a training loop. One that only reads leaves it to those.
std::atomic<int> training_managers = 0;

/// One that has ended and not been waited for still has an entry, in state Z.
bool is_running(int process) {
  std::string status;
  std::getline(std::ifstream(concat("/proc/", process, "/stat")), status);
  const std::size_t name_end = status.rfind(") ");
  return name_end != std::string::npos && status.substr(name_end + 2, 1) != "Z";
}

/// Equal only for processes that know each other by the same ids. Empty if /proc does not tell.
std::string process_namespace() {
  std::error_code unknown;
  const bool has_own_proc =
      std::filesystem::read_symlink("/proc/self", unknown) == std::to_string(::getpid());
  const std::string name = std::filesystem::read_symlink("/proc/self/ns/pid", unknown);
  return has_own_proc && !name.empty() ? concat(machine_identity(), "/", name) : "";
}

}  // namespace

std::optional<Watchdog::Neighbour> Watchdog::find_neighbour(Session& session) {
  return session.route(std::pair(process_namespace(), ::getpid()), [](const auto& all) {
    std::map<std::string, std::vector<int>> by_namespace;
    for (int rank = 0; rank < std::ssize(all); ++rank)
      by_namespace[all[rank].first].push_back(rank);
    by_namespace.erase("");
    std::vector<std::optional<Neighbour>> neighbours(all.size());
    for (const auto& [name, ranks] : by_namespace) {
      for (std::size_t i = 0; i < ranks.size(); ++i) {
        const int next = ranks[(i + 1) % ranks.size()];
        neighbours[ranks[i]] = {next, all[next].second};
      }
    }
    return neighbours;
  });
}

Watchdog::Watchdog(Group& group, std::vector<int> signals, std::optional<Neighbour> neighbour)
    : group_(&group),
      neighbour_(neighbour),
      process_(::getpid()),
      watch_(std::move(signals)),
      thread_(Threads::current().make_crew()) {
  thread_->start([this] { run(); });
}

Watchdog::~Watchdog() {
  is_closing_ = true;
  if (is_training_) --training_managers;
  // A forked child has a copy of the object, and no thread to join.
  // NOLINTNEXTLINE(bugprone-unused-return-value)
  if (::getpid() != process_) static_cast<void>(thread_.release());
}

void Watchdog::note_training() {
  if (!is_training_.exchange(true)) ++training_managers;
}

void Watchdog::require_peers() const {
  if (const int rank = lost_rank_; rank != kNobody) {
    fail("rank ", rank,
         " has died or cannot be reached, and the job has been told to stop; it will ",
         "resume from its last saved step");
  }
}

void Watchdog::run() {
  Clock& clock = Clock::system();
  next_look_ = clock.now() + limits::kHeartbeatInterval;
  while (!is_closing_) {
    clock.sleep(limits::kWatchdogTick);
    const Time now = clock.now();
    if (const int number = watch_.take_quietly(); number != 0 && signal_ == 0) {
      signal_ = number;
      signalled_at_ = now;
    }
    if (group_->size() > 1 && dead_rank_ == kNobody && now >= next_look_) follow_peers(now);
    const bool is_alarmed = is_alarmed_ || signal_ != 0;
    if (is_alarmed && dead_rank_ != kNobody && now - dead_since_ > limits::kGrace) {
      lost_rank_ = dead_rank_;
    }
    if (signal_ != 0 && !has_stopped_) end_process_if_hopeless(now);
  }
}

void Watchdog::end_process_if_hopeless(Time now) {
  const bool only_reads = training_managers == 0 && now - signalled_at_ > limits::kReaderGrace;
  // A call that waits for the dead rank has had time to fail with its name.
  const bool is_stranded =
      dead_rank_ != kNobody && now - std::max(dead_since_, signalled_at_) > 2 * limits::kGrace;
  if (only_reads || is_stranded) SignalWatch::act_as_unwatched(signal_);
}

void Watchdog::follow_peers(Time now) {
  Clock& clock = Clock::system();
  const Time interval =
      std::max<Time>(limits::kHeartbeatInterval, 10 * limits::kStoreTimePerLook * group_->size());
  const Poll poll = [&] {
    if (is_closing_) fail("the manager is closed");
    if (signal_ != 0 && clock.now() - now > limits::kLongestSilence) fail("the store is silent");
    if (const int number = watch_.take_quietly(); number != 0 && signal_ == 0) {
      signal_ = number;
      signalled_at_ = now = clock.now();
    }
  };
  try {
    if (!is_alarmed_) {
      if (signal_ != 0) group_->set({{"alarm", "signalled"}}, poll);
      is_alarmed_ = group_->get({"alarm"}, poll).front().has_value();
      last_heartbeat_at_ = now;
    }
    if (is_alarmed_) dead_rank_ = find_dead_rank(now, poll);
  } catch (const std::exception&) {
    dead_rank_ = 0;  // it normally hosts the store
  }
  dead_since_ = clock.now();
  next_look_ = clock.now() + interval;
}

int Watchdog::find_dead_rank(Time now, const Poll& poll) {
  const auto heartbeat_key = [](int rank) { return concat("heartbeat/", rank); };
  const int next = (group_->rank() + 1) % group_->size();
  group_->set({{heartbeat_key(group_->rank()), concat("at ", now.count())}}, poll);
  const Group::Values found = group_->get({heartbeat_key(next), "dead"}, poll);
  if (const auto& dead = found.back()) return wire::decode<std::pair<bool, int>>(*dead).second;

  const std::string heartbeat = found.front().value_or("");
  if (std::exchange(last_heartbeat_, heartbeat) != heartbeat) last_heartbeat_at_ = now;
  int dead = now - last_heartbeat_at_ > limits::kLongestSilence ? next : kNobody;
  if (neighbour_ && !is_running(neighbour_->process)) dead = neighbour_->rank;
  if (dead != kNobody) group_->set({{"dead", wire::encode(std::pair(true, dead))}}, poll);
  return dead;
}

}  // namespace shardkeep
