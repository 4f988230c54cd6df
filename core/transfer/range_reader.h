// Reads ranges of data files from this rank's own storage.
#pragma once

#include <cstdint>
#include <memory>

#include "store/store.h"
#include "transfer/read_plan.h"

namespace shardkeep {

/// One thread's reader of data files. It keeps the last file open, as ranges come in file order.
class RangeReader {
 public:
  /// `is_shared_read` is for FileReader::expect_shared_reads. The store and the manifest must
  /// outlive the reader.
  RangeReader(Store& store, const Manifest& manifest, bool is_shared_read)
      : store_(&store), manifest_(&manifest), is_shared_read_(is_shared_read) {}

  /// A reader of the same files, for another thread.
  [[nodiscard]] RangeReader another() const { return {*store_, *manifest_, is_shared_read_}; }

  /// Throws, naming the file and its keys, if the file is absent, unreadable or of the wrong size.
  void read(const FileRange& range, std::byte* out);
  /// The same by FileReader::read_or_lend().
  Bytes read_or_lend(const FileRange& range, std::byte* scratch);

 private:
  /// Returns what `read` returns for the range's file, and has any error name that file.
  auto read_with(const FileRange& range, auto read);
  void open(int number);

  Store* store_;
  const Manifest* manifest_;
  bool is_shared_read_;
  std::unique_ptr<FileReader> file_;
  int open_number_ = kNone;
};

/// Throws unless the data file with this number is as long as the manifest says.
void require_size(FileReader& file, const Manifest& manifest, int number);

/// Makes `buffer` hold at least `bytes`. Its contents are lost if it has to grow.
void ensure_capacity(std::shared_ptr<Buffer>& buffer, std::int64_t bytes);

}  // namespace shardkeep
