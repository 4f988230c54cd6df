// Sessions of ranks that are threads: their rounds, their failures, and which calls get paired.
#include "communication/session.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <latch>
#include <thread>

#include "communication/thread_group.h"
#include "support/job.h"

namespace shardkeep::test {
namespace {

using namespace std::chrono_literals;

constexpr Clock::Duration kPatient = 60s;
constexpr Clock::Duration kImpatient = 500ms;

Call saving_to(const std::string& path) {
  return {.verb = "save", .typed_path = path, .resolved_path = "/" + path};
}

/// As all_fail_with(), but no rank may be blamed if `rank` is absent.
void expect_blame(const Outcome& outcome, ErrorCode code, std::optional<int> rank,
                  const std::vector<std::string>& facts = {}) {
  EXPECT_TRUE(all_fail_with(outcome, {.code = code}, facts));
  for (const ErrorDetails& details : outcome.details) EXPECT_EQ(details.rank, rank);
}

/// The sum of every rank's `number`.
int add_up(Group& group, int number, Clock::Duration timeout, const std::string& path = "p") {
  int sum = 0;
  Session session(group, saving_to(path), {.timeout = timeout});
  session.run([&] {
    session.enter("adding");
    sum = session.reduce(number, std::plus());
  });
  return sum;
}

/// Passes everything on, and keeps what an earlier run of the job would have left behind.
class Recorder final : public Group {
 public:
  enum class Verb : std::uint8_t { Set, Get };
  /// Runs before each set and get, with its first key.
  using Hook = std::function<void(Verb, const std::string&)>;

  explicit Recorder(Group& real, Hook hook = {}) : real_(&real), hook_(std::move(hook)) {}

  [[nodiscard]] int rank() const override { return real_->rank(); }
  [[nodiscard]] int size() const override { return real_->size(); }
  void set(const Entries& entries, const Poll& poll) override {
    if (hook_ && !entries.empty()) hook_(Verb::Set, entries.front().first);
    history_.insert(history_.end(), entries.begin(), entries.end());
    real_->set(entries, poll);
  }
  Values get(const Keys& keys, const Poll& poll) override {
    if (hook_ && !keys.empty()) hook_(Verb::Get, keys.front());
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

/// Where a follower's connection fails in the first round.
enum class LostAt : std::uint8_t { PostingItsMessage, AwaitingTheReply };

/// Runs `work` on two ranks, in this order. Rank 0 welcomes rank 1, and pauses before it reads the
/// hellos again. Meanwhile rank 1 fails, and says hello for its next call. Then rank 0 goes on.
Outcome with_quick_retry(LostAt lost_at, const std::function<void(Recorder&)>& work) {
  using enum Recorder::Verb;
  const auto groups = make_thread_groups(2);
  std::latch rank_0_has_paused(1);
  std::latch rank_1_has_retried(1);
  const std::string hello = SessionKeys::hello(1);

  bool has_welcomed = false;
  bool has_paused = false;
  const auto on_rank_0 = [&](Recorder::Verb verb, const std::string& key) {
    has_welcomed |= verb == Set;
    if (!has_welcomed || key != hello || std::exchange(has_paused, true)) return;
    rank_0_has_paused.count_down();
    rank_1_has_retried.wait();
  };

  enum class Stage : std::uint8_t { Joining, Posted, Failed, Retried };
  Stage stage = Stage::Joining;
  const auto on_rank_1 = [&](Recorder::Verb verb, const std::string& key) {
    const bool posts_message = stage == Stage::Joining && verb == Set && key != hello;
    if (posts_message) {
      rank_0_has_paused.wait();
      stage = Stage::Posted;
    }
    if (stage == Stage::Posted && (lost_at == LostAt::PostingItsMessage || verb == Get)) {
      stage = Stage::Failed;
      fail(ErrorCode::Other, "the connection was lost");
    }
    if (stage == Stage::Failed && verb == Get) {  // it waits for its next welcome
      stage = Stage::Retried;
      rank_1_has_retried.count_down();
    }
  };

  return run_ranks(2, [&](int rank) {
    Recorder group(*groups[rank], rank == 0 ? Recorder::Hook(on_rank_0) : on_rank_1);
    work(group);
  });
}

/// Runs `work` in a session of one rank and in one of three.
void on_any_size(const std::function<void(Session&)>& work) {
  for (const int size : {1, 3}) EXPECT_TRUE(succeeded(run_call(size, work))) << size;
}

TEST(Session, NoRankLeavesABarrierBeforeAllHaveReachedIt) {
  std::atomic<int> arrived = 0;
  EXPECT_TRUE(succeeded(run_call(3, [&](Session& session) {
    std::this_thread::sleep_for(session.rank() * 20ms);
    ++arrived;
    session.barrier();
    EXPECT_EQ(arrived, 3);
  })));
}

TEST(Session, ABroadcastIsMadeOnRank0AloneOnceAllHaveCome) {
  std::atomic<int> arrived = 0;
  EXPECT_TRUE(succeeded(run_call(3, [&](Session& session) {
    std::this_thread::sleep_for(session.rank() * 20ms);
    ++arrived;
    EXPECT_EQ(session.broadcast([&] { return concat(arrived.load(), " by ", session.rank()); }),
              "3 by 0");
  })));
}

TEST(Session, ReductionsJoinTheValuesInTheOrderOfTheRanks) {
  on_any_size([](Session& session) {
    const bool is_alone = session.size() == 1;
    EXPECT_EQ(session.reduce(concat(session.rank()), std::plus()), is_alone ? "0" : "012");
    EXPECT_EQ(session.maximum(session.rank() % 2), is_alone ? 0 : 1);
    EXPECT_EQ(session.unite(std::vector{9, session.rank() / 2}),
              (is_alone ? std::vector{0, 9} : std::vector{0, 1, 9}));
  });
}

TEST(Session, GathersHaveEveryRanksMessageAtItsPosition) {
  on_any_size([](Session& session) {
    std::vector expected{0, 10, 20};
    expected.resize(session.size());
    const int own = 10 * session.rank();
    EXPECT_EQ(session.all_gather(own), expected);
    EXPECT_EQ(session.gather(own, [](const auto& all) { return all.back(); }), expected.back());
    const auto reversed = [](const auto& all) { return std::vector(all.rbegin(), all.rend()); };
    EXPECT_EQ(session.gather_scatter(own, reversed), expected.back() - own);
  });
}

TEST(Session, ADeduplicatedGatherHoldsEachDistinctPartOnce) {
  EXPECT_TRUE(succeeded(run_call(3, [](Session& session) {
    const auto [parts, by_rank] = session.gather_deduplicated(
        {"common", concat("own ", session.rank() / 2)},
        [](const DedupGather& all) { return std::pair(all.parts, all.by_rank); });
    EXPECT_EQ(parts, (DedupGather::Parts{"common", "own 0", "own 1"}));
    EXPECT_EQ(by_rank, (std::vector<std::vector<int>>{{0, 1}, {0, 1}, {0, 2}}));
  })));
}

TEST(Session, ADeduplicatedGatherIsRightWhateverTheRanksExpectToSend) {
  const std::vector<std::vector<int>> needed{{0, 1}, {}, {1}};
  for (const std::vector<int>& expected : std::vector<std::vector<int>>{{}, {0}, {1}, {0, 1, 7}}) {
    EXPECT_TRUE(succeeded(run_call(3, [&](Session& session) {
      std::vector<int> own_parts = expected;
      const auto parts =
          session.gather_deduplicated({"common", concat("own ", session.rank() / 2)}, own_parts,
                                      [](const DedupGather& all) { return all.parts; });
      EXPECT_EQ(parts, (DedupGather::Parts{"common", "own 0", "own 1"}));
      EXPECT_EQ(own_parts, needed[session.rank()]);
    })));
  }
}

TEST(Session, ARepeatedDeduplicatedGatherTakesOneRound) {
  EXPECT_TRUE(succeeded(run_call(2, [](Session& session) {
    const DedupGather::Parts parts{concat("own ", session.rank())};
    const auto count = [](const DedupGather& all) { return all.parts.size(); };
    std::vector<int> own_parts;
    session.gather_deduplicated(parts, own_parts, count);
    if (session.rank() == 0) {
      EXPECT_EQ(session.gather_deduplicated(parts, own_parts, count), 2);
    } else {  // its one round by hand, so a second on rank 0 would meet the barrier
      session.gather(DedupGather::Offer::of(parts, own_parts), [](const auto&) {
        return std::pair<std::string, std::optional<std::size_t>>{};
      });
    }
    session.barrier();
  })));
}

TEST(Session, AnOfferReachesOnlyTheRanksThatWantIt) {
  on_any_size([](Session& session) {
    const int rank = session.rank();
    EXPECT_EQ(session.offer(concat("of ", rank), /*is_wanted=*/rank == 2), rank == 1 ? "" : "of 0");
    EXPECT_EQ(session.offer("unwanted", /*is_wanted=*/false), rank == 0 ? "unwanted" : "");
  });
}

TEST(Session, RanksInDifferentKindsOfRoundAreToldSo) {
  const Outcome outcome = run_call(3, [](Session& session) {
    if (session.rank() == 2) {
      session.maximum(1);
    } else {
      session.barrier();
    }
  });
  expect_blame(outcome, ErrorCode::Mismatch, std::nullopt,
               {"rank 0 is at a barrier", "rank 2 is at a reduction"});
  expect_blame(run_call(2,
                        [](Session& session) {
                          if (session.rank() == 0) session.all_gather(1);
                        }),
               ErrorCode::Mismatch, std::nullopt, {"rank 1 is at the end of the call"});
}

TEST(Session, TheTotalsAddUpTheBytesAndNameTheSlowestRank) {
  const auto groups = make_thread_groups(3);
  EXPECT_TRUE(succeeded(run_ranks(3, [&](int rank) {
    Session session(*groups[rank], saving_to("p"), {.timeout = kPatient});
    const Totals totals =
        session.run([&] { session.count(100, session.clock().now() - (rank == 1 ? 1h : 0h)); });
    EXPECT_EQ(totals.bytes, 300);
    EXPECT_EQ(totals.slowest_rank, 1);
  })));
}

TEST(Session, LargeMessagesTravelInSmallValuesAndLeaveNoKeyBehind) {
  const auto groups = make_thread_groups(3);
  EXPECT_TRUE(succeeded(run_ranks(3, [&](int rank) {
    Recorder group(*groups[rank]);
    Session session(group, saving_to("p"), {.timeout = kPatient});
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

TEST(Session, AFailureOnAnyRankIsRaisedOnAllWithItsDetails) {
  for (int culprit = 0; culprit < 3; ++culprit) {
    const Outcome outcome = run_call(3, [&](Session& session) {
      session.enter("juggling");
      if (session.rank() == culprit) fail({.code = ErrorCode::Damaged, .key = "w"}, "a ball fell");
    });
    expect_blame(outcome, ErrorCode::Damaged, culprit,
                 {concat("on rank ", culprit, ", while juggling: a ball fell")});
    EXPECT_TRUE(all_fail_with(outcome, {.code = ErrorCode::Damaged, .key = "w", .path = "ckpt"}));
  }
}

TEST(Session, AFailedDecisionBlamesNoRankUnlessItNamesOne) {
  for (const std::optional<int> named : {std::optional<int>(), std::optional(2)}) {
    const Outcome outcome = run_call(3, [&](Session& session) {
      session.broadcast([&]() -> int { fail({.code = ErrorCode::Mismatch, .rank = named}, "no"); });
    });
    expect_blame(outcome, ErrorCode::Mismatch, named);
  }
}

TEST(Session, ARankThatFindsAnotherDeadIsNotBlamedForIt) {
  for (const std::optional<int> dead : {std::optional<int>(), std::optional(2)}) {
    const Outcome outcome = run_call(3, [&](Session& session) {
      if (session.rank() == 1) fail({.code = ErrorCode::RankMissing, .rank = dead}, "it has died");
    });
    expect_blame(outcome, ErrorCode::RankMissing, dead);
  }
}

TEST(Session, AFailureStopsRanksThatAreStillWorking) {
  const Outcome outcome = run_call(2, [&](Session& session) {
    if (session.rank() == 1) fail(ErrorCode::StorageFailed, "the disk is full");
    session.wait_until([] { return false; });
  });
  expect_blame(outcome, ErrorCode::StorageFailed, 1, {"the disk is full"});
}

TEST(Session, ARankThatNeverCallsIsNamed) {
  for (int absent = 0; absent < 3; ++absent) {
    const auto groups = make_thread_groups(3);
    run_ranks(3, [&](int rank) {
      if (rank == absent) return;
      expect_blame(error_of([&] { add_up(*groups[rank], 1, kImpatient); }), ErrorCode::RankMissing,
                   absent, {concat("rank ", absent, " did not call save")});
    });
  }
}

TEST(Session, ARankThatStallsIsNamedWithThePhaseByWhoeverTimesOutFirst) {
  for (const auto& [stalled, impatient] : {std::pair{2, 0}, {2, 1}, {0, 1}}) {
    const auto groups = make_thread_groups(3);
    std::promise<void> given_up;
    run_ranks(3, [&](int rank) {
      Session session(*groups[rank], saving_to("p"),
                      {.timeout = rank == impatient ? kImpatient : kPatient});
      const auto work = [&] {
        session.enter("writing");
        if (rank == stalled) given_up.get_future().wait();
        session.barrier();
      };
      expect_blame(error_of([&] { session.run(work); }), ErrorCode::RankMissing, stalled,
                   {concat("rank ", stalled, " did not finish writing")});
      if (rank == impatient) given_up.set_value();
    });
  }
}

TEST(Session, ALateCallFailsAloneAndTheNextGoesAhead) {
  for (int late = 0; late < 2; ++late) {
    const auto groups = make_thread_groups(2);
    expect_blame(error_of([&] { add_up(*groups[1 - late], 1, 20ms, "a"); }), ErrorCode::RankMissing,
                 late);
    EXPECT_TRUE(succeeded(run_ranks(2, [&](int rank) {
      if (rank == late) {
        expect_blame(error_of([&] { add_up(*groups[rank], 1, kPatient, "a"); }),
                     ErrorCode::RankMissing, late, {"gave up"});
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
      expect_blame(save_to("latest"), ErrorCode::Mismatch, behind, {"missed an earlier save"});
    }
    EXPECT_TRUE(succeeded(save_to("another")));
    EXPECT_TRUE(succeeded(save_to("latest")));
  }
}

TEST(Session, ACallIsNotTakenForOneThatHasArrivedAndFailed) {
  EXPECT_TRUE(succeeded(with_quick_retry(LostAt::AwaitingTheReply, [](Recorder& group) {
    EXPECT_TRUE(all_say(error_of([&] { add_up(group, 1, kPatient); }), {"was lost"}));
    const auto is_welcome = [](const auto& entry) {
      return entry.first.starts_with(SessionKeys::welcome(""));
    };
    EXPECT_LE(std::ranges::count_if(group.ever_set(), is_welcome), 1);
    EXPECT_EQ(add_up(group, 10, kPatient), 20);
  })));
}

TEST(Session, NothingIsCommittedOnceARankHasRuledThatOut) {
  std::atomic<bool> has_ended = false;  // rank 0 may give up before rank 1 has seen its welcome
  const auto interrupt = [&] {
    if (has_ended) fail(ErrorCode::Other, "rank 0 was lost");
  };
  const Outcome outcome = with_quick_retry(LostAt::PostingItsMessage, [&](Recorder& group) {
    if (group.rank() == 1) error_of([&] { add_up(group, 1, kPatient, "another"); });
    Session session(group, saving_to("p"), {.timeout = kPatient, .interrupt = interrupt});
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
  expect_blame(error_of([&] { add_up(*groups[0], 1, 20ms, "a"); }), ErrorCode::RankMissing, 1);
  EXPECT_TRUE(succeeded(run_ranks(2, [&](int rank) {
    EXPECT_EQ(add_up(*groups[rank], 2, kPatient, "b"), 4);
    EXPECT_EQ(add_up(*groups[rank], 3, kPatient, "a"), 6);
  })));
}

TEST(Session, RanksMustAgreeOnTheVerbAndOnOneFormOfThePath) {
  const Call first{.verb = "save", .typed_path = "~/c", .resolved_path = "/a/c"};
  const auto meet = [&](const Call& second) {
    const auto groups = make_thread_groups(2);
    return run_ranks(2, [&](int rank) {
      Session(*groups[rank], rank == 0 ? first : second, {.timeout = kPatient}).run([] {});
    });
  };
  EXPECT_TRUE(succeeded(meet({.verb = "save", .typed_path = "~/c", .resolved_path = "/b/c"})));
  EXPECT_TRUE(succeeded(meet({.verb = "save", .typed_path = "c", .resolved_path = "/a/c"})));
  expect_blame(meet(saving_to("d")), ErrorCode::PathsDiffer, std::nullopt, {"/a/c", "/d"});
  expect_blame(meet({.verb = "load", .typed_path = "~/c", .resolved_path = "/a/c"}),
               ErrorCode::Mismatch, std::nullopt, {"rank 1 called load"});
}

}  // namespace
}  // namespace shardkeep::test
