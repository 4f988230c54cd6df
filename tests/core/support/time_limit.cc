// Gives every C++ test a time limit, so that one that hangs fails by its name.
#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <string>

namespace shardkeep {
namespace {

/// Generous, as the tests also run under sanitizers and beside other work.
constexpr unsigned kSecondsForEachTest = 900;

std::string& complaint() {
  static std::string text;
  return text;
}

class TimeLimit final : public ::testing::EmptyTestEventListener {
 public:
  void OnTestStart(const ::testing::TestInfo& test) override {
    complaint() = std::string(test.test_suite_name()) + "." + test.name() + " has timed out\n";
    static_cast<void>(std::signal(SIGALRM, [](int /*signal*/) {
      ::_exit(::write(STDERR_FILENO, complaint().data(), complaint().size()) < 0 ? 2 : 1);
    }));
    ::alarm(kSecondsForEachTest);
  }
  void OnTestEnd(const ::testing::TestInfo& /*test*/) override { ::alarm(0); }
};

bool install_time_limit() noexcept {
  ::testing::UnitTest::GetInstance()->listeners().Append(new (std::nothrow) TimeLimit);
  return true;
}

[[maybe_unused]] const bool kIsInstalled = install_time_limit();

}  // namespace
}  // namespace shardkeep
