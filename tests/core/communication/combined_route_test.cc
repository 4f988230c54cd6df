// Sessions of a large job, whose messages are combined within each host.
#include <algorithm>
#include <thread>

#include "communication/bundle.h"
#include "communication/session.h"
#include "communication/thread_group.h"
#include "support/job.h"
#include "support/properties.h"

namespace shardkeep::test {
namespace {

using namespace std::chrono_literals;

/// Two hosts of three ranks. Ranks 1 and 3 are the speakers.
class CombiningJob {
 public:
  static constexpr int kRanks = 6;

  CombiningJob() {
    EXPECT_TRUE(succeeded(call([](Session&) {})));
  }

  /// Runs one call on all ranks but `absent`, whose outcome is left out.
  Outcome call(const std::function<void(Session&)>& work, int absent = kNone,
               Clock::Duration timeout = 60s) {
    const std::string path = concat("step-", ++calls_);
    Outcome outcome = run_ranks(kRanks, [&](int rank) {
      if (rank == absent) return;
      Session session(*groups_[rank], {.verb = "save", .typed_path = path, .resolved_path = path},
                      {.timeout = timeout});
      session.run([&] { work(session); });
    });
    if (absent != kNone) {
      outcome.erase(outcome.begin() + absent);
      outcome.details.erase(outcome.details.begin() + absent);
    }
    return outcome;
  }

  Group& group(int rank) { return *groups_[rank]; }

 private:
  std::vector<std::unique_ptr<Group>> groups_ = make_thread_groups(kRanks, 3);
  int calls_ = 0;
};

void expect_all_rounds_work(Session& session, std::size_t message_bytes) {
  const auto message_of = [&](int rank) {
    return std::string(message_bytes, static_cast<char>('a' + (rank % session.size())));
  };
  const std::string next = session.gather_scatter(message_of(session.rank()), [](auto all) {
    std::ranges::rotate(all, all.begin() + 1);
    return all;
  });
  EXPECT_TRUE(next == message_of(session.rank() + 1));
  EXPECT_TRUE(session.maximum(message_of(session.rank())) == message_of(session.size() - 1));
  EXPECT_EQ(session.offer("text", session.rank() == 4), session.rank() % 4 == 0 ? "text" : "");
}

TEST(CombinedRoute, CarriesMessagesOfAnyLength) {
  CombiningJob job;
  for (const std::size_t bytes : {0UL, 999UL, limits::kBundleBytes, limits::kRelayedBytes + 1}) {
    EXPECT_TRUE(
        succeeded(job.call([&](Session& session) { expect_all_rounds_work(session, bytes); })));
  }
}

TEST(CombinedRoute, NamesJustTheRankThatIsMissingEvenIfThatIsASpeaker) {
  std::vector<std::jthread> cases;
  for (const int absent : {0, 3, 4}) {
    cases.emplace_back([absent] {
      CombiningJob job;
      EXPECT_TRUE(all_fail_with(job.call([](Session&) {}, absent, 4s),
                                {.code = ErrorCode::RankMissing, .rank = absent},
                                {concat(": rank ", absent, " did not call save")}));
      EXPECT_TRUE(succeeded(job.call([](Session& session) { session.barrier(); })));
    });
  }
}

TEST(CombinedRoute, RaisesAnyRanksFailureOnAllAndGoesOn) {
  CombiningJob job;
  for (const int culprit : {0, 3, 5}) {
    const Outcome outcome = job.call([&](Session& session) {
      if (session.rank() == culprit) fail(ErrorCode::StorageFailed, "the disk is full");
      session.wait_until([] { return false; });
    });
    EXPECT_TRUE(all_fail_with(outcome, {.code = ErrorCode::StorageFailed, .rank = culprit}));
    EXPECT_TRUE(succeeded(job.call([](Session& session) { expect_all_rounds_work(session, 1); })));
  }
}

TEST(CombinedRoute, WorksWhereASpeakerHasLostItsHostsStore) {
  CombiningJob job;
  job.group(3).combiner()->set_host(std::make_shared<const Host>(Host{.speaker = 3}));
  EXPECT_TRUE(succeeded(job.call([](Session&) {})));
}

TEST(Bundle, GivesBackEveryMessageAndReply) {
  check_property(300, []() -> std::string {
    Bundle bundle;
    std::vector<std::string> replies(pick(1, 6));
    for (std::string& text : replies) {
      for (int i = pick(0, 24); i > 0; --i) text += pick(0, 5) == 0 ? 'b' : 'a';
      bundle.emplace_back(pick(0, 99), text);
    }
    for (int rank = 0; rank < std::ssize(replies); ++rank) {
      if (unpack_reply(pack_replies(replies), rank) != replies[rank]) return "a reply differs";
    }
    return unpack_bundle(pack_bundle(bundle)) == bundle ? "" : "a message differs";
  });
}

TEST(Bundle, GivesBackRepliesThatRepeat) {
  check_property(300, []() -> std::string {
    std::vector<std::string> replies(pick(1, 40));
    for (std::string& text : replies) text = concat(pick(0, 2));
    const std::string packed = pack_replies(replies);
    for (int rank = 0; rank < std::ssize(replies); ++rank) {
      if (unpack_reply(packed, rank) != replies[rank]) return "a reply differs";
    }
    return "";
  });
}

TEST(Bundle, TakesNoRoomForEachHostWhereItsFirstRankGetsAnotherReply) {
  std::vector<std::string> replies(16384, "a");
  for (std::size_t rank = 0; rank < replies.size(); rank += 8) replies[rank] = "b";
  const std::string packed = pack_replies(replies);
  EXPECT_LT(packed.size(), 40);
  EXPECT_EQ(unpack_reply(packed, 16376), "b");
  EXPECT_EQ(unpack_reply(packed, 16383), "a");
}

}  // namespace
}  // namespace shardkeep::test
