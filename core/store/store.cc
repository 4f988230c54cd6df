// Helpers that work on any Store.
#include "store/store.h"

#include <algorithm>

#include "base/contains.h"
#include "base/error.h"
#include "base/workers.h"

namespace shardkeep {

void Store::rename(const std::string& from, const std::string& /*to*/) {
  fail({.code = ErrorCode::UnsupportedByStore, .path = path_of(from)},
       "this storage cannot rename ", path_of(from));
}

void Store::clone(const std::string& from, const std::string& /*to*/) {
  fail({.code = ErrorCode::UnsupportedByStore, .path = path_of(from)},
       "this storage can neither link nor copy ", path_of(from));
}

std::unique_ptr<FileReader> open_if_present(Store& store, const std::string& name) {
  try {
    return store.open(name);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::FileNotFound) throw;
    return nullptr;
  }
}

bool is_in_root(Store& store, const std::string& name) {
  const auto names = store.list("");
  return names && contains(*names, name);
}

std::string read_range(FileReader& file, std::int64_t offset, std::int64_t bytes) {
  std::string contents(bytes, '\0');
  file.read(offset, mutable_bytes_of(contents));
  return contents;
}

std::optional<std::string> read_file(Store& store, const std::string& name,
                                     std::int64_t max_bytes) {
  for (int attempt = 1;; ++attempt) {
    try {
      const auto file = store.open(name);
      return read_range(*file, 0, std::min(file->size(), max_bytes));
    } catch (const Error& error) {
      if (error.code() == ErrorCode::FileNotFound) return std::nullopt;
      if (error.code() != ErrorCode::Stale || attempt == limits::kAttemptsInRace) throw;
    }
  }
}

void write_file(Store& store, const std::string& name, Bytes contents) {
  const auto file = store.create(name, {.bytes = std::ssize(contents)});
  file->append(contents);
  file->close();
  require_kept(store, name, std::ssize(contents));
}

void require_kept(Store& store, const std::string& name, std::int64_t bytes) {
  const std::int64_t kept = store.open(name)->size();
  if (kept != bytes) {
    fail({.code = ErrorCode::ShortWrite, .path = store.path_of(name)}, "the storage kept ", kept,
         " of the ", bytes, " bytes written to ", store.path_of(name));
  }
}

void for_each_request(const Store& store, std::size_t count,
                      const std::function<void(std::size_t)>& request, int at_once) {
  if (store.traits().is_remote && count > 1) {
    Workers(at_once, count, [&](const Workers::Context& context) {
      request(context.task);
    }).wait(PollScope::poll);
    return;
  }
  for (std::size_t i = 0; i < count; ++i) request(i);
}

void remove_files(Store& store, const std::vector<std::string>& names) {
  const auto remove = [&](std::size_t i) { store.remove(names[i]); };
  for_each_request(store, names.size(), remove, limits::kRemoteDeletions);
}

void repeat_lost_upload(const std::function<void()>& write) {
  for (int attempt = 1; attempt < limits::kUploadAttempts; ++attempt) {
    if (!catch_lost_upload(write)) return;
  }
  write();
}

std::optional<Error> catch_lost_upload(const std::function<void()>& step) {
  try {
    step();
    return std::nullopt;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::UploadLost) throw;
    return error;
  }
}

void fail_for_file(const std::string& path) {
  fail({.code = ErrorCode::NotADirectory, .path = path}, "a checkpoint is a directory, but ", path,
       " is or runs through a file");
}

void fail_for_change(const std::string& path) {
  fail({.code = ErrorCode::Stale, .path = path}, path,
       " was replaced while it was being read; load it again");
}

void fail_truncated(const std::string& path, std::int64_t end) {
  fail({.code = ErrorCode::Damaged, .path = path}, path, " is truncated: it ends before byte ",
       end);
}

}  // namespace shardkeep
