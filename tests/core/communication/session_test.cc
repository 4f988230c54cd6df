#include "communication/session.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <latch>
#include <numeric>
#include <thread>

#include "communication/thread_group.h"
#include "support/job.h"

namespace shardkeep::test {
namespace {

using namespace std::chrono_literals;

constexpr Clock::Duration kPatient = 60s;
constexpr Clock::Duration kImpatient = 500ms;

/// The sum of every rank's `number`.
int add_up(Group& group, int number, Clock::Duration timeout, const std::string& path = "p") {
  int sum = 0;
  Session session(group, {"save", path, "/" + path}, {timeout});
  session.run([&] {
    session.enter("adding");
    sum = session.gather(number, [](auto all) { return std::reduce(all.begin(), all.end()); });
  });
  return sum;
}

/// Passes everything on, and keeps what an earlier run of the job would have left behind.
class Recorder final : public Group {
 public:
  /// Is given the first key of each set and get, before that is done.
  using Hook = std::function<void(const std::string&)>;

  explicit Recorder(Group& real, Hook hook = {}) : real_(&real), hook_(std::move(hook)) {}

  [[nodiscard]] int rank() const override { return real_->rank(); }
  [[nodiscard]] int size() const override { return real_->size(); }
  void set(const Entries& entries, const Poll& poll) override {
    if (hook_ && !entries.empty()) hook_(entries.front().first);
    history_.insert(history_.end(), entries.begin(), entries.end());
    real_->set(entries, poll);
  }
  Values get(const Keys& keys, const Poll& poll) override {
    if (hook_ && !keys.empty()) hook_(keys.front());
    return real_->get(keys, poll);
  }
  void erase(const Keys& keys, const Poll& poll) override { real_->erase(keys, poll); }
  std::string claim(const std::string& key, const std::string& value, const Poll& poll) override {
    return real_->claim(key, value, poll);
  }
  std::unique_ptr<Link> connect(const std::string& name, Clock::Duration timeout,
                                const Poll& poll) override {
    return real_->connect(name, timeout, poll);
  }

  [[nodiscard]] const Entries& ever_set() const { return history_; }

 private:
  Group* real_;
  Hook hook_;
  Entries history_;
};

/// Rank 1 is welcomed, fails at a key with this ending, and calls again, all between two looks of
/// rank 0.
Outcome with_quick_retry(const std::string& ending, const std::function<void(Recorder&)>& work) {
  const auto groups = make_thread_groups(2);
  std::latch is_away(1);
  std::latch has_retried(1);
  return run_ranks(2, [&](int rank) {
    int stage = 0;
    const auto at = [&](int expected, bool is_key) {
      if (stage != expected || !is_key) return false;
      ++stage;
      return true;
    };
    const Recorder::Hook leader = [&](const std::string& key) {
      at(0, key.starts_with("welcome/"));
      if (!at(1, key.starts_with("hello/"))) return;
      is_away.count_down();
      has_retried.wait();
    };
    const Recorder::Hook follower = [&](const std::string& key) {
      if (at(0, key.ends_with("/0/1"))) is_away.wait();
      if (at(1, key.ends_with(ending))) fail("the connection was lost");
      if (at(2, key.starts_with("welcome/"))) has_retried.count_down();
    };
    Recorder group(*groups[rank], rank == 0 ? leader : follower);
    work(group);
  });
}

TEST(Session, LargeMessagesTravelInSmallValuesAndLeaveNoKeyBehind) {
  const auto groups = make_thread_groups(3);
  EXPECT_TRUE(succeeded(run_ranks(3, [&](int rank) {
    Recorder group(*groups[rank]);
    Session session(group, {"save", "p", "p"}, {kPatient});
    session.run([&] {
      const std::string mine(7 * limits::kMiB, static_cast<char>('a' + rank));
      const std::string next = session.gather_scatter(mine, [](auto all) {
        std::ranges::rotate(all, all.begin() + 1);
        return all;
      });
      EXPECT_TRUE(next == std::string(mine.size(), static_cast<char>('a' + ((rank + 1) % 3))));
    });
    for (const auto& [key, value] : group.ever_set()) {
      EXPECT_LT(value.size(), 4 * limits::kMiB);
      if (rank != 0) continue;  // it returns last
      EXPECT_EQ(group.get({key}, [] {}).front(), std::nullopt) << key;
    }
  })));
}

TEST(Session, KeysOfAnEarlierRunOfTheJobAreIgnored) {
  const auto first_run = make_thread_groups(3);
  const auto second_run = make_thread_groups(3);
  EXPECT_TRUE(succeeded(run_ranks(3, [&](int rank) {
    Recorder group(*first_run[rank]);
    EXPECT_EQ(add_up(group, 1, kPatient), 3);
    second_run[rank]->set(group.ever_set(), [] {});
  })));
  EXPECT_TRUE(succeeded(run_ranks(3, [&](int rank) {
    if (rank != 0) std::this_thread::sleep_for(50ms);  // rank 0 meets the old keys first
    EXPECT_EQ(add_up(*second_run[rank], 10, kPatient), 30);
  })));
}

TEST(Session, AFailureOnAnyRankIsRaisedOnAll) {
  for (int culprit = 0; culprit < 3; ++culprit) {
    const Outcome outcome = run_call(3, [&](Session& session) {
      session.enter("juggling");
      if (session.rank() == culprit) fail("a ball fell");
    });
    EXPECT_TRUE(all_say(outcome, {concat("on rank ", culprit, ", while juggling: a ball fell")}));
  }
}

TEST(Session, AFailureStopsRanksThatAreStillWorking) {
  const Outcome outcome = run_call(2, [&](Session& session) {
    if (session.rank() == 1) fail("the disk is full");
    session.wait_until([] { return false; });
  });
  EXPECT_TRUE(all_say(outcome, {"the disk is full"}));
}

TEST(Session, ARankThatNeverCallsIsNamed) {
  for (int absent = 0; absent < 3; ++absent) {
    const auto groups = make_thread_groups(3);
    Outcome outcome = run_ranks(3, [&](int rank) {
      if (rank != absent) add_up(*groups[rank], 1, kImpatient);
    });
    outcome.erase(outcome.begin() + absent);
    EXPECT_TRUE(all_say(outcome, {concat("rank ", absent, " did not call save")}));
  }
}

TEST(Session, ARankThatStallsIsNamedWithThePhaseByWhoeverTimesOutFirst) {
  for (const auto& [stalled, impatient] : {std::pair{2, 0}, {2, 1}, {0, 1}}) {
    const auto groups = make_thread_groups(3);
    std::promise<void> given_up;
    const Outcome outcome = run_ranks(3, [&](int rank) {
      Session session(*groups[rank], {"save", "p", "p"},
                      {rank == impatient ? kImpatient : kPatient});
      const std::string error = error_of([&] {
                                  session.run([&] {
                                    session.enter("writing");
                                    if (rank == stalled) given_up.get_future().wait();
                                    session.barrier();
                                  });
                                }).front();
      if (rank == impatient) given_up.set_value();
      fail(error);
    });
    EXPECT_TRUE(all_say(outcome, {concat("rank ", stalled, " did not finish writing")}));
  }
}

TEST(Session, ALateCallFailsAloneAndTheNextGoesAhead) {
  for (int late = 0; late < 2; ++late) {
    const auto groups = make_thread_groups(2);
    EXPECT_TRUE(
        all_say(error_of([&] { add_up(*groups[1 - late], 1, 20ms, "a"); }), {"did not call"}));
    EXPECT_TRUE(succeeded(run_ranks(2, [&](int rank) {
      if (rank == late) {
        EXPECT_TRUE(
            all_say(error_of([&] { add_up(*groups[rank], 1, kPatient, "a"); }), {"gave up"}));
      }
      EXPECT_EQ(add_up(*groups[rank], 20, kPatient, "b"), 40);
    })));
  }
}

TEST(Session, CallsThatMayBelongToDifferentStepsAreNeverPaired) {
  for (int behind = 0; behind < 2; ++behind) {
    const auto groups = make_thread_groups(2);
    const auto save_to = [&](const std::string& path) {
      return run_ranks(2, [&](int rank) { add_up(*groups[rank], 1, kPatient, path); });
    };
    EXPECT_FALSE(succeeded(error_of([&] { add_up(*groups[1 - behind], 1, 20ms, "latest"); })));
    for (int step = 0; step < 3; ++step) {
      EXPECT_TRUE(all_say(save_to("latest"), {concat("rank ", behind, " missed an earlier save")}));
    }
    EXPECT_TRUE(succeeded(save_to("another")));
    EXPECT_TRUE(succeeded(save_to("latest")));
  }
}

TEST(Session, ACallIsNotTakenForOneThatHasArrivedAndFailed) {
  EXPECT_TRUE(succeeded(with_quick_retry("/0/reply", [](Recorder& group) {
    EXPECT_TRUE(all_say(error_of([&] { add_up(group, 1, kPatient); }), {"was lost"}));
    const auto is_welcome = [](const auto& entry) { return entry.first.starts_with("welcome/"); };
    EXPECT_LE(std::ranges::count_if(group.ever_set(), is_welcome), 1);
    EXPECT_EQ(add_up(group, 10, kPatient), 20);
  })));
}

TEST(Session, NothingIsCommittedOnceARankHasRuledThatOut) {
  std::atomic<bool> has_ended = false;  // rank 0 may give up before rank 1 has seen its welcome
  const auto interrupt = [&] {
    if (has_ended) fail("rank 0 was lost");
  };
  const Outcome outcome = with_quick_retry("/0/1", [&](Recorder& group) {
    if (group.rank() == 1) error_of([&] { add_up(group, 1, kPatient, "another"); });
    Session session(group, {"save", "p", "/p"}, {kPatient, interrupt});
    const auto try_to_commit = [&] {
      session.allow_commit();
      EXPECT_NE(group.rank(), 0);
      session.barrier();
    };
    EXPECT_TRUE(all_say(error_of([&] { session.run(try_to_commit); }), {"was lost"}));
    has_ended = true;
  });
  EXPECT_TRUE(succeeded(outcome));
}

TEST(Session, ARankThatSkippedACallCatchesUp) {
  const auto groups = make_thread_groups(2);
  EXPECT_TRUE(all_say(error_of([&] { add_up(*groups[0], 1, 20ms, "a"); }), {"did not call"}));
  EXPECT_TRUE(succeeded(run_ranks(2, [&](int rank) {
    EXPECT_EQ(add_up(*groups[rank], 2, kPatient, "b"), 4);
    EXPECT_EQ(add_up(*groups[rank], 3, kPatient, "a"), 6);
  })));
}

TEST(Session, RanksMustAgreeOnTheVerbAndOnOneFormOfThePath) {
  const auto meet = [](const Call& first, const Call& second) {
    const auto groups = make_thread_groups(2);
    return run_ranks(2, [&](int rank) {
      Session(*groups[rank], rank == 0 ? first : second, {kPatient}).run([] {});
    });
  };
  EXPECT_TRUE(succeeded(meet({"save", "~/c", "/a/c"}, {"save", "~/c", "/b/c"})));
  EXPECT_TRUE(succeeded(meet({"save", "c", "/a/c"}, {"save", "/a/c", "/a/c"})));
  EXPECT_TRUE(all_say(meet({"save", "c", "/c"}, {"save", "d", "/d"}), {"disagree", "/c", "/d"}));
  EXPECT_TRUE(all_say(meet({"save", "c", "/c"}, {"load", "c", "/c"}), {"rank 1 called load"}));
}

}  // namespace
}  // namespace shardkeep::test
