// How the names of a load are paired with saved ones, chosen and rewritten.
#include <gtest/gtest.h>

#include "base/error.h"
#include "load/match/pattern.h"
#include "load/match/wrappers.h"
#include "manifest/tree.h"

namespace shardkeep::test {
namespace {

using Positions = std::vector<int>;

TEST(Wrappers, TheirWordsAreIgnoredAtAnyDepthButNotAsATensorsOwnName) {
  EXPECT_EQ(without_wrappers("module._orig_mod.a._checkpoint_wrapped_module.w"), "a.w");
  EXPECT_EQ(without_wrappers("_fsdp_wrapped_module.a.module"), "a.module");
  EXPECT_EQ(pair_names({"b._orig_mod.w", "a.w", "c.w"}, {"module.a.w", "module.b.w"}),
            (Positions{1, 0, kNone}));
}

TEST(Wrappers, ALayerThatIsCalledModuleKeepsItsOwnWeights) {
  EXPECT_EQ(pair_names({"w", "module.w"}, {"module.module.w", "module.w"}), (Positions{1, 0}));
  EXPECT_EQ(pair_names({"w", "module.w"}, {"module.w"}), (Positions{kNone, 0}));
  // DDP has come or gone, so "module.w" may be either layer's.
  EXPECT_EQ(pair_names({"a.w", "w", "module.w"}, {"module.a.w", "module.w"}),
            (Positions{0, kNone, kNone}));
}

/// What `text` makes of `name`, or "-" if it does not fit.
std::string rewritten(const std::string& text, const std::string& name, const std::string& to) {
  const std::optional<Pattern> pattern = Pattern::fitting(text, {name});
  return pattern ? pattern->rewrite(name, to).value_or("?") : "-";
}

TEST(Pattern, ItFitsWholeWordsOnly) {
  EXPECT_EQ(rewritten("a.b", "a.b.w", "x"), "x.w");
  EXPECT_EQ(rewritten("a.b", "a.bb.w", "x"), "-");
  EXPECT_EQ(rewritten("a.?", "a.bb.w", "x"), "-");
  EXPECT_EQ(rewritten("a.[a-c]", "a.b.w", ""), "w");
  EXPECT_EQ(rewritten("a.[!a-c]", "a.b.w", ""), "-");
}

TEST(Pattern, StarsCarryOverInTheirOrder) {
  EXPECT_EQ(rewritten("h.*.attn.*_proj", "h.12.attn.q_proj.w", "blocks.*.*"), "blocks.12.q.w");
  EXPECT_EQ(rewritten("*.bias", "a.b.bias", "*.offset"), "a.b.offset");
}

TEST(Pattern, ANewNameMayNotHaveMoreStarsThanItsGlob) {
  try {
    FAIL() << rewritten("a.*", "a.b", "*.*");
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ErrorCode::Usage);
  }
}

TEST(Pattern, ANameThatLooksLikeAGlobIsItself) {
  const std::optional<Pattern> pattern = Pattern::fitting("w[0]", {"w0", "w[0]"});
  EXPECT_TRUE(pattern && pattern->fits("w[0]") && !pattern->fits("w0"));
}

}  // namespace
}  // namespace shardkeep::test
