// Sealing messages, and checking their seals.
#include "communication/link.h"

#include "base/crc32.h"
#include "base/error.h"

namespace shardkeep {

void seal(MutableBytes message) {
  const MutableBytes contents = message.first(message.size() - kSealBytes);
  store_as(message.last(kSealBytes).data(), crc32(contents));
}

Bytes unseal(const Link::Transfer& received) {
  const Bytes message = received.data();
  const Bytes contents = message.first(message.size() - kSealBytes);
  if (load_as<std::uint32_t>(message.last(kSealBytes).data()) != crc32(contents)) {
    fail(ErrorCode::StorageFailed, "data from rank ", received.ticket.peer,
         " was damaged on its way; check the network, and try again");
  }
  return contents;
}

}  // namespace shardkeep
