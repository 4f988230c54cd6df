// Which steps are live, best and kept, worked out from steps and notes alone.
#include <gtest/gtest.h>

#include <map>

#include "base/wire.h"
#include "manager/retention.h"
#include "manager/step_index.h"
#include "manifest/file_names.h"

namespace shardkeep::test {
namespace {

using StepList = std::vector<std::int64_t>;

/// A run whose commits and notes are made one after the other.
class Story {
 public:
  /// As the first release saved: with no note of a rollback.
  Story& save_as_released(std::int64_t number) {
    save(number);
    steps_.at(number).record.abandons_higher_steps = true;
    return *this;
  }
  Story& save(std::int64_t number, std::optional<double> metric = {}) {
    const std::string id = next_id();
    steps_[number] = {
        .number = number,
        .kind = Step::Kind::Managed,
        .time = now_,
        .metric = metric,
        .record = {.id = id, .manifest_id = id, .highest_id = id, .ranking = Ranking::Default}};
    return *this;
  }
  Story& put_foreign(std::int64_t number) {
    steps_[number] = {.number = number, .kind = Step::Kind::Unmanaged};
    return *this;
  }
  Story& note(Note::Kind kind, std::int64_t number) {
    notes.push_back({.kind = kind,
                     .step = number,
                     .id = next_id(),
                     .save_id = steps_.at(number).record.id,
                     .highest_step = steps_.rbegin()->first});
    return *this;
  }
  Story& go_back(std::int64_t number) { return note(Note::Kind::Rollback, number); }
  Story& lose(std::int64_t number) {
    steps_.erase(number);
    return *this;
  }

  [[nodiscard]] History history(StepStyle style = StepStyle::Native) const {
    std::vector<Step> steps;
    steps.reserve(steps_.size());
    for (const auto& [number, step] : steps_) steps.push_back(step);
    return History::of(style, steps, notes);
  }
  [[nodiscard]] StepList live() const { return history().newest_first(); }

  std::vector<Note> notes;

 private:
  std::string next_id() { return make_save_id("", std::chrono::microseconds(++now_), 0); }

  std::map<std::int64_t, Step> steps_;
  std::int64_t now_ = 0;
};

TEST(History, ARollbackLastsWhenTheNewLinePassesTheOldAndLosesItsFirstSteps) {
  Story story;
  story.save(1).save(20).save(30).go_back(1);
  EXPECT_EQ(story.live(), StepList{1});
  story.save(2).save(25).lose(1).lose(2);
  EXPECT_EQ(story.live(), StepList{25});
  EXPECT_EQ(story.save(30).live(), (StepList{30, 25}));
}

TEST(History, ARunCanReturnToALineThatItLeft) {
  Story story;
  story.save(1).save(5).save(6).go_back(1).save(2).save(3).go_back(5).save(7);
  EXPECT_EQ(story.live(), (StepList{7, 5, 1}));
  EXPECT_EQ(story.go_back(2).live(), (StepList{2, 1}));
}

TEST(History, StepsThatNoManagerSavedAreAbandonedOnlyByARollbackPastThem) {
  Story story;
  story.save_as_released(1).put_foreign(5);
  EXPECT_EQ(story.live(), (StepList{5, 1}));
  EXPECT_EQ(story.go_back(1).save(2).put_foreign(9).live(), (StepList{9, 2, 1}));
}

TEST(History, ARollbackOfTheFirstReleaseIsWrittenDownBeforeItsLastWitnessGoes) {
  Story story;
  for (const int step : {1, 20, 2, 3}) story.save_as_released(step);
  story.save(21);
  EXPECT_EQ(story.live(), (StepList{21, 3, 2, 1}));
  EXPECT_TRUE(story.history().rollbacks_known_only_from({1, 2}, {}).empty());
  story.notes = story.history().rollbacks_known_only_from({1, 2, 3}, {});
  EXPECT_EQ(story.lose(1).lose(2).lose(3).live(), StepList{21});
}

TEST(Retention, CountsOnlySoundStepsOfTheLiveLineAndSparesPins) {
  Story story;
  story.save(1, 0.5).save(2).save(3).save(4, 0.2).save(6, 0.1).go_back(4).save(5, 0.3).save(7);
  story.note(Note::Kind::Pinned, 2).note(Note::Kind::Damaged, 4);
  const History history = story.history();
  EXPECT_EQ(history.best_first(), (StepList{5, 1}));
  EXPECT_EQ(choose_expired(history, StepStyle::Native, 7, {.last = 3}), StepList{1});
  EXPECT_EQ(choose_expired(history, StepStyle::Native, 7, {.last = 1, .best = 1}),
            (StepList{3, 1}));
}

TEST(Retention, ByTimeSparesTheStepJustSavedWhateverTheClockSays) {
  const History history = Story().save(1).save(3).save(2).history(StepStyle::Xla);
  EXPECT_EQ(choose_expired(history, StepStyle::Xla, 1, {.last = 2}), StepList{3});
}

TEST(Note, ItsNameGivesItBackAndNoOtherNameIsTakenForOne) {
  const std::string id = make_save_id("", std::chrono::seconds(5), 7);
  for (const double metric : {0.1, -1e-300, 1e20, 3.0}) {
    const Note note{Note::Kind::Metric, 12, id, id, 0, Ranking::Highest, metric};
    EXPECT_EQ(Note::named(note.name()).value_or(Note{}).metric, metric);
    EXPECT_FALSE(Note::named(note.name() + ".bak"));
  }
  EXPECT_TRUE(Note::named("pinned.3." + id + ".none"));
  for (const char* name : {"pinned.txt", "metric.json", "rollback.3", "damaged."}) {
    EXPECT_FALSE(Note::named(name));
  }
}

TEST(StepIndex, IsReadBackAndEveryCutOrFlipOfItIsRefused) {
  const std::vector<Step> steps =
      Story().save(1, 0.25).save_as_released(2).put_foreign(3).history().steps;
  const std::string text = encode_step_index(steps);
  EXPECT_EQ(wire::encode(decode_step_index(text).value_or(std::vector<Step>{})),
            wire::encode(steps));
  for (std::size_t at = 0; at < text.size(); ++at) {
    std::string flipped = text;
    flipped[at] = static_cast<char>(flipped[at] ^ 1);
    EXPECT_FALSE(decode_step_index(flipped) || decode_step_index(text.substr(0, at))) << at;
  }
}

}  // namespace
}  // namespace shardkeep::test
