// A Store on an object store, or on anything else that a URL names.
#pragma once

#include <memory>
#include <string>

#include "base/clock.h"
#include "store/bucket.h"
#include "store/store.h"

namespace shardkeep {

/// The store for `url`, which `bucket` reaches. The URL serves only for messages and the store's
/// identity, and must hold no secret. No request is made before the store is used.
std::unique_ptr<Store> make_object_store(std::string url, std::unique_ptr<Bucket> bucket,
                                         Clock& clock = Clock::system());

}  // namespace shardkeep
