// The C entry point through which test_contract.py runs the contract on a Store of shardkeep._core.
#include <string>

#include "store/store_contract.h"

/// Returns the broken clauses, one to a line. The text lasts until the next call.
extern "C" const char* broken_clauses(shardkeep::Store* store) {
  static std::string text;
  text.clear();
  for (const std::string& clause : shardkeep::test::check_contract(*store)) text += clause + "\n";
  return text.c_str();
}
