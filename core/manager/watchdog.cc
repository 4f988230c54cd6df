#include "manager/watchdog.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>

#include "store/mount.h"

namespace shardkeep {
namespace {

/// How many managers have a training loop, and in which process: a forked child has none of its
/// parent's. A manager that only reads leaves the signal to those.
std::atomic<int> counted_process = 0;
std::atomic<int> training_managers = 0;

/// The watchdogs of the managers whose training loop runs in this thread.
thread_local std::vector<std::weak_ptr<Watchdog>> training_in_this_thread;

bool has_training_manager() { return counted_process == ::getpid() && training_managers > 0; }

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

Watchdog::Neighbours Watchdog::find_neighbours(Session& session) {
  return session.gather_scatter(std::pair(process_namespace(), ::getpid()), [](const auto& all) {
    std::map<std::string, std::vector<int>> machines;
    for (int rank = 0; rank < std::ssize(all); ++rank) {
      machines[all[rank].first.empty() ? std::to_string(rank) : all[rank].first].push_back(rank);
    }
    std::vector<Neighbours> neighbours(all.size());
    int next_machine = machines.rbegin()->second.front();
    for (const auto& [name, ranks] : machines) {
      for (std::size_t i = 0; i < ranks.size(); ++i) {
        const int next = ranks[(i + 1) % ranks.size()];
        neighbours[ranks[i]] = {ranks.front(), next_machine, next,
                                ranks.size() > 1 ? all[next].second : 0};
      }
      next_machine = ranks.front();
    }
    return neighbours;
  });
}

Watchdog::Watchdog(Group& group, std::vector<int> signals, const Neighbours& neighbours)
    : group_(&group),
      neighbours_(neighbours),
      process_(::getpid()),
      watch_(std::move(signals)),
      thread_(Threads::current().make_thread_set()) {
  thread_->start([this] { run(); });
}

Watchdog::~Watchdog() {
  if (::getpid() != process_) {  // a forked child has a copy of the object, and no thread to join
    static_cast<void>(thread_.release());  // NOLINT(bugprone-unused-return-value)
    return;
  }
  is_closing_ = true;
  thread_.reset();
  if (is_training_) --training_managers;
}

void Watchdog::note_training() {
  if (is_training_) return;
  count_as_training(true);
  std::erase_if(training_in_this_thread, [&](const std::weak_ptr<Watchdog>& other) {
    return other.expired() || other.lock().get() == this;
  });
  training_in_this_thread.push_back(weak_from_this());
}

void Watchdog::note_waiting(bool is_waiting) {
  for (const std::weak_ptr<Watchdog>& one : training_in_this_thread) {
    const auto watchdog = one.lock();
    if (watchdog && watchdog->process_ == ::getpid()) watchdog->count_as_training(!is_waiting);
  }
}

void Watchdog::count_as_training(bool is_training) {
  if (is_training_.exchange(is_training) == is_training) return;
  if (counted_process.exchange(process_) != process_) training_managers = 0;
  training_managers += is_training ? 1 : -1;
}

void Watchdog::require_peers() const {
  if (const int rank = lost_rank_; rank != kNobody) {
    fail({.code = ErrorCode::RankMissing, .rank = rank}, "rank ", rank,
         " has died or cannot be reached, and the job has been told to stop; it will ",
         "resume from its last saved step");
  }
}

void Watchdog::run() {
  Clock& clock = Clock::system();
  next_look_ = clock.now() + limits::kHeartbeatInterval;
  for (; !is_closing_; clock.sleep(limits::kWatchdogTick)) {
    take_signal();
    if (group_->size() > 1 && dead_rank_ == kNobody && clock.now() >= next_look_) follow_peers();
    const Time now = clock.now();
    if (dead_rank_ != kNobody && now - dead_since_ > limits::kGrace) lost_rank_ = dead_rank_;
    if (signal_ != 0 && !is_closing_ && !watch_.is_answered()) end_process_if_hopeless(now);
  }
}

void Watchdog::take_signal() {
  const int number = watch_.take_quietly();
  if (number == 0 || signal_ != 0) return;
  signal_ = number;
  signalled_at_ = next_look_ = Clock::system().now();
}

void Watchdog::end_process_if_hopeless(Time now) {
  // The grace starts anew when training ends, so that a loop which has failed can report its error.
  if (has_training_manager()) trained_at_ = now;
  const bool only_reads = now - std::max(signalled_at_, trained_at_) > limits::kReaderGrace;
  // A call that waits for the dead rank has had time to fail with its name.
  const bool is_stranded =
      dead_rank_ != kNobody && now - std::max(dead_since_, signalled_at_) > 2 * limits::kGrace;
  if (only_reads || is_stranded) SignalWatch::act_as_unwatched(signal_);
}

void Watchdog::follow_peers() {
  Time pause =
      std::max<Time>(limits::kHeartbeatInterval, 10 * limits::kStoreTimePerLook * group_->size());
  const Poll poll = [this, polls = 0]() mutable {
    if (is_closing_) fail(ErrorCode::Usage, "the manager is closed");
    take_signal();
    constexpr auto kMostPolls =
        limits::kSilentLooks * limits::kHeartbeatInterval / limits::kPollInterval / 2;
    if (signal_ != 0 && ++polls > kMostPolls)
      fail(ErrorCode::TimedOut, "the rendezvous store is silent");
  };
  try {
    if (!is_alarmed_) {
      if (signal_ != 0) group_->set({{"alarm", "signalled"}}, poll);
      is_alarmed_ = group_->get({"alarm"}, poll).front().has_value();
    }
    if (is_alarmed_) dead_rank_ = find_dead_rank(poll);
    failed_looks_ = 0;
  } catch (const std::exception&) {
    if (signal_ == 0 && !is_alarmed_) {
      pause *= limits::kSilentLooks;  // nothing hangs on it yet
    } else if (++failed_looks_ > 1) {
      dead_rank_ = 0;  // it normally hosts the store
    }
  }
  dead_since_ = Clock::system().now();
  next_look_ = dead_since_ + pause;
}

int Watchdog::find_dead_rank(const Poll& poll) {
  const auto heartbeat_key = [](int machine) { return concat("heartbeat/", machine); };
  const std::string own = concat("rank ", group_->rank(), " at ", Clock::system().now().count());
  group_->set({{heartbeat_key(neighbours_.machine), own}}, poll);
  const Group::Values found = group_->get({heartbeat_key(neighbours_.next_machine), "dead"}, poll);
  if (const auto& dead = found.back()) return wire::decode<std::pair<bool, int>>(*dead).second;

  const std::string heartbeat = found.front().value_or("");
  silent_looks_ = std::exchange(last_heartbeat_, heartbeat) == heartbeat ? silent_looks_ + 1 : 0;
  int dead = silent_looks_ > limits::kSilentLooks ? neighbours_.next_machine : kNobody;
  if (neighbours_.process != 0 && !is_running(neighbours_.process)) dead = neighbours_.rank;
  if (dead != kNobody) group_->set({{"dead", wire::encode(std::pair(true, dead))}}, poll);
  return dead;
}

}  // namespace shardkeep
