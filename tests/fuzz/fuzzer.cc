// libFuzzer's entry points. FUZZ_TARGET names the target, its seeds are written to the directory
// FUZZ_SEEDS, and it runs for FUZZ_SECONDS of processor time.
#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <fstream>
#include <random>

#include "base/error.h"
#include "targets.h"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

namespace shardkeep::fuzz {
namespace {

std::string setting(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets any
  if (value == nullptr) fail(ErrorCode::Usage, "set ", name, ", or use scripts/fuzz");
  return value;
}

const Target& target() {
  static const Target chosen = [] {
    for (const Target& one : all_targets()) {
      if (one.name == setting("FUZZ_TARGET")) return one;
    }
    fail(ErrorCode::Usage, "there is no target called ", setting("FUZZ_TARGET"));
  }();
  return chosen;
}

/// Changes to single bytes seldom give the decimal numbers at which sums overflow.
std::string with_another_number(std::string text, std::minstd_rand& random) {
  constexpr const char* kDigits = "-0123456789";
  const std::size_t start = text.find_first_of(kDigits, random() % text.size());
  if (start == std::string::npos) return text;
  const std::uint64_t number =
      (std::uint64_t{1} << (random() % (random() % 2 == 0 ? 3 : 64))) + (random() % 3) - 1;
  return text.replace(start, text.find_first_not_of(kDigits, start) - start,
                      concat(random() % 8 == 0 ? "-" : "", number));
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  int number = 0;
  for (const std::string& seed : target().seeds()) {
    std::ofstream(concat(setting("FUZZ_SEEDS"), "/seed-", number++)) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  // libFuzzer's own limit counts wall time, which says little on a busy machine.
  static const std::clock_t end = std::stol(setting("FUZZ_SECONDS")) * CLOCKS_PER_SEC;
  if (std::clock() > end) std::raise(SIGUSR1);  // libFuzzer then ends in good order
  const auto run = target().run;
  try {
    run({reinterpret_cast<const char*>(data), size});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal is no finding
  }
  return 0;
}

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  if (!target().is_text || size == 0 || random() % 2 == 0)
    return LLVMFuzzerMutate(data, size, most);
  const std::string text = with_another_number({data, data + size}, random).substr(0, most);
  std::ranges::copy(text, data);
  return text.size();
}

#pragma GCC visibility pop

}  // namespace shardkeep::fuzz
