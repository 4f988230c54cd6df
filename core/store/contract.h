// The contract of Store as a list of checks, for every implementation and any real storage.
#pragma once

#include <string>
#include <vector>

#include "store/store.h"

namespace shardkeep {

/// Returns the clauses that `store` breaks. Its directory must not exist, and is left empty.
std::vector<std::string> check_contract(Store& store);

}  // namespace shardkeep
