// The process-wide table of the front end's advice.
#include "base/advice.h"

#include <mutex>

namespace shardkeep {
namespace {

struct CurrentAdvice {
  std::mutex mutex;
  AdviceTable table;
};

/// The table is never destroyed, as a background save may still fail while the process exits.
CurrentAdvice& current_advice() {
  static auto* const current = new CurrentAdvice;
  return *current;
}

}  // namespace

void set_advice(AdviceTable table) {
  const std::scoped_lock lock(current_advice().mutex);
  current_advice().table = std::move(table);
}

std::string advice(Advice situation, const char* lead) {
  const std::scoped_lock lock(current_advice().mutex);
  const AdviceTable& table = current_advice().table;
  const auto found = table.find(situation);
  return found == table.end() ? "" : lead + found->second;
}

}  // namespace shardkeep
