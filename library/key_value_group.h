// Connects ranks through a key-value store that the caller provides.
#pragma once

#include <memory>

#include "communication/group.h"
#include "shardkeep/rank.h"

namespace shardkeep {

/// A Group on the caller's store. Bulk bytes pass through the store too, as there is no other way.
std::unique_ptr<Group> make_key_value_group(int rank, int size,
                                            std::shared_ptr<KeyValueStore> store);

}  // namespace shardkeep
