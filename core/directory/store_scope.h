#pragma once

#include "base/poll.h"
#include "communication/session.h"
#include "store/store.h"

namespace shardkeep {

/// While it lives, the store's waits end with the session's, and a timeout says what they were for.
class StoreScope {
 public:
  StoreScope(Session& session, Store& store) : session_(&session), scope_(session.poll()) {
    session.explain_delays([&store] { return store.stall_reason(); });
  }
  StoreScope(const StoreScope&) = delete;
  StoreScope& operator=(const StoreScope&) = delete;
  ~StoreScope() { session_->explain_delays(nullptr); }

 private:
  Session* session_;
  PollScope scope_;
};

}  // namespace shardkeep
