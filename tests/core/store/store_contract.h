// The contract of Store as a list of checks, for every implementation and any real storage.
// tests/python/storage/test_contract.py compiles it too, so it must not depend on GoogleTest.
#pragma once

#include <string>
#include <vector>

#include "store/store.h"

namespace shardkeep::test {

/// Returns the clauses that `store` breaks. Its directory must not exist, and is left empty.
std::vector<std::string> check_contract(Store& store);

}  // namespace shardkeep::test
