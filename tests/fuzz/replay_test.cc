// Keeps the fuzzers' targets working, and what they have found mended.
#include <gtest/gtest.h>

#include "base/error.h"
#include "store/directory_store.h"
#include "targets.h"

namespace shardkeep::fuzz {
namespace {

TEST(FuzzTargets, AcceptTheirSeeds) {
  for (const Target& target : all_targets()) {
    const std::vector<std::string> seeds = target.seeds();
    EXPECT_FALSE(seeds.empty()) << target.name;
    for (std::size_t i = 0; i < seeds.size(); ++i) {
      EXPECT_NO_THROW(target.run(seeds[i])) << target.name << " " << i;
    }
  }
}

TEST(FuzzTargets, RefuseWhatOnceDidHarm) {
  const auto findings = make_directory_store(TESTS_DIRECTORY "/fuzz/findings");
  const auto names = findings->list("").value_or(std::vector<std::string>{});
  std::size_t replayed = 0;
  for (const Target& target : all_targets()) {
    for (const std::string& name : names) {
      if (!name.starts_with(concat(target.name, "-"))) continue;
      const std::string input = read_file(*findings, name, limits::kMiB).value_or("");
      EXPECT_THROW(target.run(input), Error) << name;
      ++replayed;
    }
  }
  EXPECT_GT(replayed, 0);
  EXPECT_EQ(replayed, names.size()) << "a finding's name starts with that of its target";
}

}  // namespace
}  // namespace shardkeep::fuzz
