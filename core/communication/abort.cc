// Reading and claiming a session's abort key.
#include "communication/abort.h"

#include <algorithm>
#include <utility>

#include "base/limits.h"
#include "base/wire.h"

namespace shardkeep {

void AbortKey::check(const Poll& poll) {
  if (const auto posted = mailbox_->peek({keys_->abort()}, poll).front()) {
    failure_ = wire::decode<Abort>(*posted);
    fail(ErrorCode::Other, failure_->message);
  }
}

void AbortKey::publish(Abort own, const std::string& place, const std::string& cause,
                       const Poll& poll) {
  const auto post = [&] {
    // A claim takes a single value. A rank's number is four bytes long at most.
    own.message.resize(std::min(own.message.size(), limits::kFailureBytes));
    own.missing.resize(std::min(own.missing.size(), limits::kFailureBytes / 4));
    const std::string posted = wire::encode(own);
    const std::string first = mailbox_->claim(keys_->abort(), posted, poll);
    if (first == posted) return;
    own = wire::decode<Abort>(first);
    if (own.message.find(cause) == std::string::npos) own.message += "\nThen, " + place + cause;
  };
  try {
    if (!keys_->id().empty()) post();
  } catch (const Error& error) {
    // The rank that hosts the store is gone. Any other that this rank misses may have left for
    // that.
    const std::optional<int> host = error.details().rank;
    if (own.details.code == ErrorCode::RankMissing && host && own.details.rank != host) {
      own.message += concat("\nAlso, ", error.what());
      own.details.rank = host;
    }
  }
  failure_ = std::move(own);
}

}  // namespace shardkeep
