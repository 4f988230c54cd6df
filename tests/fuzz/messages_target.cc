// Fuzzes the messages between ranks. An input is one message, or all that one of two ranks receives
// during a load.
//
// The messages of a save are only decoded. What they say is trusted, as ranks run the same code.
#include <future>
#include <set>

#include "communication/thread_group.h"
#include "directory/contents.h"
#include "manager/retention.h"
#include "manager/schedule.h"
#include "samples.h"
#include "save/plan/coverage_check.h"
#include "save/plan/description.h"
#include "save/replicas.h"
#include "support/sample.h"
#include "targets.h"
#include "transfer/read_plan.h"

namespace shardkeep::fuzz {
namespace {

/// A script is a list of values, each followed by this marker. With length prefixes instead, few
/// mutations would leave a valid script.
constexpr std::string_view kEnd = "<end>";
using Script = std::string;

/// Records the values that a rank reads from a real group, or plays such a script back.
class ScriptedGroup final : public Group {
 public:
  explicit ScriptedGroup(Group& real) : real_(&real), rank_(real.rank()) {}
  ScriptedGroup(int rank, Script script) : rank_(rank), script_(std::move(script)) {}

  [[nodiscard]] const Script& script() const { return script_; }
  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return 2; }

  void set(const Entries& entries, const Poll& poll) override {
    if (real_ != nullptr) real_->set(entries, poll);
  }
  Values get(const Keys& keys, const Poll& poll) override {
    Values values = real_ == nullptr ? Values(keys.size()) : real_->get(keys, poll);
    for (std::size_t i = 0; i < keys.size(); ++i) {
      if (real_ == nullptr) {
        const std::size_t end = script_.find(kEnd, played_);
        if (end == std::string::npos) fail(ErrorCode::Other, "the script has ended");
        values[i] = script_.substr(played_, end - played_);
        played_ = end + kEnd.size();
      } else if (const auto& value = values[i]; value && seen_.insert(keys[i]).second) {
        (script_ += *value) += kEnd;
      }
    }
    return values;
  }
  void erase(const Keys& /*keys*/, const Poll& /*poll*/) override {}
  std::string claim(const std::string& /*key*/, const std::string& /*value*/,
                    const Poll& /*poll*/) override {
    fail(ErrorCode::Other, "a load claims no key");
  }
  std::unique_ptr<Link> connect(const std::string& /*name*/, std::chrono::microseconds /*timeout*/,
                                const Poll& /*poll*/) override {
    fail(ErrorCode::Other, "a script has no bulk bytes");
  }

 private:
  Group* real_ = nullptr;
  int rank_;
  Script script_;
  std::size_t played_ = 0;
  std::set<std::string> seen_;
};

/// A clock that stands still, so that a rank never polls the abort key, which no script has.
class StillClock final : public Clock {
 public:
  Duration now() override { return {}; }
};

/// For each kind of checkpoint, the directories of the two ranks.
struct Hosts {
  Hosts() {
    test::save_sample(native[0], 2);
    for (const std::string& name : native[0].files()) native[1].put(name, native[0].contents(name));
    native[1].remove(native[1].files("manifest.").front());
    for (test::MemoryStore& store : stock) put_stock_checkpoint(store);
    stock[0].put(kDcpIndexName, sample("short.metadata"));
    stock[1].remove(kDcpIndexName);
    for (test::MemoryStore& store : file) store.put("m.safetensors", sample("model.safetensors"));
  }

  std::array<test::MemoryStore, 2> native;
  std::array<test::MemoryStore, 2> stock;
  std::array<test::MemoryStore, 2> file;
};

constexpr std::size_t kLoads = 6;  // each of the two ranks, for each kind of checkpoint

void load(std::size_t choice, Group& group) {
  static Hosts hosts;
  Store& store =
      std::array{&hosts.native, &hosts.stock, &hosts.file}.at(choice / 2)->at(choice % 2);
  StillClock clock;
  Session session(group, {.verb = "load", .typed_path = "ckpt", .resolved_path = "ckpt"},
                  {.clock = &clock});
  session.run([&] { test::read_everything(session, store, 0); });
}

template <typename T>
void decode(std::string_view bytes) {
  const std::string again = wire::encode(wire::decode<T>(bytes));
  expect(again.size() <= bytes.size() && wire::encode(wire::decode<T>(again)) == again,
         "to read back what was written");
}

struct Message {
  void (*decode)(std::string_view bytes);
  std::string seed;
};

template <typename T>
Message message(const T& seed) {
  return {decode<T>, wire::encode(seed)};
}

const std::vector<Message>& messages() {
  const Node leaf{0, Key::of("w"), NodeKind::Tensor, "torch", 0, kNone, {}};
  static const std::vector<Message> all{
      message(TreeSection{{Node{}, leaf}, {{"float32", {4, 6}, 0, 1}}}),
      message(SectionHashes{{{{0, Fingerprint{96, 7, 8}}}, {}}, {{0, {300}}}}),
      message(AxisShares{{}, {4, 1, 0}, {0, 2, 3}}),
      message(BoxPatterns{{{1, 0}}, {}}),
      message(std::vector{FileReceipt{1, 900, 800, 5, 6, 7}}),
      message(ReplicaComparison::Digests{{1, Fingerprint{2, 3, 4}}}),
      message(Predecessors{"id", {"10:00"}, {}}),
      message(std::vector{Step{}}),
      message(Schedule::Rules{10, 0, {15}}),
      message(std::vector{std::pair(1, std::vector{FileRange{0, 64, 96}})})};
  return all;
}

void run(std::string_view input) {
  const std::size_t choice = take_choice(input, kLoads + messages().size());
  if (choice >= kLoads) {
    messages()[choice - kLoads].decode(input);
    return;
  }
  ScriptedGroup group(static_cast<int>(choice % 2), Script(input));
  load(choice, group);
}

std::vector<std::string> seeds() {
  std::vector<std::string> all;
  while (all.size() < kLoads) {
    const auto groups = make_thread_groups(2);
    const auto record = [&](std::size_t choice) {
      ScriptedGroup group(*groups[choice % 2]);
      load(choice, group);
      return with_choice(choice, group.script());
    };
    auto second = std::async(std::launch::async, record, all.size() + 1);
    all.push_back(record(all.size()));
    all.push_back(second.get());
  }
  for (const Message& one : messages()) all.push_back(with_choice(all.size(), one.seed));
  return all;
}

}  // namespace

Target messages_target() { return {"messages", run, seeds, false}; }

}  // namespace shardkeep::fuzz
