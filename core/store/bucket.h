// The client of an object store, as an ObjectStore sees it. Each method is one attempt.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "base/poll.h"

namespace shardkeep {

/// Shared, because a client may read it long after the call that it was passed to.
struct Payload {
  std::shared_ptr<Buffer> buffer;
  std::int64_t bytes = 0;
};

/// An object on its way in parts. Only its client can repeat a part, and so does that itself.
class Upload {
 public:
  virtual ~Upload() = default;

  /// Waits until the parts of the call before are stored, and then starts these all at once.
  virtual void send(const Payload& parts, const Poll& poll) = 0;
  virtual void complete(const Poll& poll) = 0;
  /// Goes on by itself if `poll` ends the wait.
  virtual void abort(const Poll& poll) = 0;
};

/// Names are those of Store. Any thread may call it. When `poll` throws, the request is given up.
/// A failure that may pass has ErrorCode::Transient. Only connect() throws ErrorCode::Unreachable.
class Bucket {
 public:
  struct Entry {
    std::string name;
    /// Nothing for a directory, or if the client does not know.
    std::optional<std::int64_t> size;
  };
  struct Received {
    std::int64_t bytes = 0;
    std::optional<std::int64_t> object_size;
  };

  virtual ~Bucket() = default;

  /// Comes before all else. Returns what tells this place from others that one machine can see.
  virtual std::string connect(const Poll& poll) = 0;

  virtual std::vector<Entry> list(const std::string& directory, const Poll& poll) = 0;
  virtual std::int64_t size(const std::string& name, const Poll& poll) = 0;
  /// `out` is not empty, and is not touched after this returns.
  virtual Received read(const std::string& name, std::int64_t offset, MutableBytes out,
                        const Poll& poll) = 0;

  /// Without `overwrites`, it throws ErrorCode::AlreadyExists if it can tell that the name is
  /// taken.
  virtual void put(const std::string& name, const Payload& contents, bool overwrites,
                   const Poll& poll) = 0;
  /// Sends nothing yet.
  virtual std::unique_ptr<Upload> upload(const std::string& name, std::int64_t part_bytes) = 0;
  virtual void remove(const std::string& name, const Poll& poll) = 0;

  /// For those that have real directories.
  virtual void make_directory(const std::string& directory, const Poll& poll) = 0;
  virtual void remove_directory(const std::string& directory, const Poll& poll) = 0;
};

}  // namespace shardkeep
