// The clauses of the contract. They run in order, and each starts from what the one before has
// left.
#include "store/store_contract.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace shardkeep::test {
namespace contract {
namespace {

using Names = std::vector<std::string>;

void require(bool holds, const char* what) {
  if (!holds) fail(ErrorCode::Other, "expected ", what);
}

bool fails_with(ErrorCode code, const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    if (error.code() != code) throw;
    return true;
  }
  return false;
}

Names names_in(Store& store, const std::string& directory) {
  Names names = store.list(directory).value_or(Names{});
  std::ranges::sort(names);
  return names;
}

void check_missing(Store& store) {
  require(!store.list("") && !store.list("d"), "no listing");
  require(fails_with(ErrorCode::FileNotFound, [&] { store.open("f"); }), "no file");
  store.make_directory("");
  store.make_directory("");
  require(names_in(store, "").empty(), "an empty directory");
  require(!store.identity().empty(), "an identity");
}

void check_ranges(Store& store) {
  store.make_directory("d");
  const auto writer = store.create("d/f", {});
  writer->append(bytes_of("abc"));
  writer->append(bytes_of("defg"));
  writer->close();
  require(names_in(store, "") == Names{"d"} && names_in(store, "d") == Names{"f"}, "its name");
  const auto reader = store.open("d/f");
  require(reader->size() == 7 && read_range(*reader, 2, 3) == "cde", "its bytes");
  require(read_range(*reader, 7, 0).empty(), "an empty range to be no error");
  require(fails_with(ErrorCode::Damaged, [&] { read_range(*reader, 5, 3); }),
          "an error past the end");
  reader->expect({{4, 2}, {0, 1}, {6, 9}});
  require(read_range(*reader, 4, 2) + read_range(*reader, 0, 2) == "efab", "the expected ranges");
}

void check_removal(Store& store) {
  store.remove_directory("d");
  require(names_in(store, "d") == Names{"f"}, "the directory to keep its file");
  for (int twice = 0; twice < 2; ++twice) {
    store.remove("d/f");
    store.remove_directory("d");
  }
  require(names_in(store, "").empty(), "nothing to be left");
}

void check_replacement(Store& store) {
  store.replace("r", "scratch1", bytes_of("one"));
  require(fails_with(ErrorCode::AlreadyExists, [&] { write_file(store, "r", bytes_of("two")); }),
          "the name to be taken");
  require(read_file(store, "r", 100) == "one", "the first contents");
  store.replace("r", "scratch2", bytes_of("three"));
  require(read_file(store, "r", 100) == "three", "the new contents");
  require(names_in(store, "") == Names{"r"}, "no scratch file");
  store.remove("r");
}

void check_names(Store& store) {
  const Names names{"#?%20 *[a]", ".hidden", "\xc3\xa9+&=.txt"};
  for (const std::string& name : names) write_file(store, name, bytes_of(name));
  write_file(store, "empty", {});
  require(read_file(store, "empty", 100) == "", "an empty file");
  store.remove("empty");
  require(names_in(store, "") == names, "the names as they were given");
  for (const std::string& name : names) {
    require(read_file(store, name, 100) == name, "each name's own contents");
    store.remove(name);
  }
}

void check_large_file(Store& store) {
  constexpr std::int64_t kChunks = 21;
  constexpr std::int64_t kChunkBytes = limits::kMiB + 1;
  const auto writer = store.create(
      "large", {.bytes = kChunks * kChunkBytes, .memory = 3 * limits::kSmallestPartBytes});
  std::string chunk;
  for (char fill = 0; fill < kChunks; ++fill)
    writer->append(bytes_of(chunk.assign(kChunkBytes, fill)));
  writer->close();
  {
    const auto reader = store.open("large");
    require(reader->size() == kChunks * kChunkBytes, "all its bytes");
    for (char fill = 0; fill < kChunks; ++fill) {
      require(
          read_range(*reader, fill * kChunkBytes, kChunkBytes) == chunk.assign(kChunkBytes, fill),
          "each write's bytes as they were at the time");
    }
  }
  store.remove("large");
}

}  // namespace
}  // namespace contract

std::vector<std::string> check_contract(Store& store) {
  using namespace contract;
  constexpr std::array<std::pair<const char*, void (*)(Store&)>, 6> kClauses{{
      {"what is missing says so", check_missing},
      {"a file is written in parts and read in ranges", check_ranges},
      {"removal spares a directory that holds anything", check_removal},
      {"create never overwrites, and replace does", check_replacement},
      {"any name works", check_names},
      {"a large file arrives whole from one reused buffer", check_large_file},
  }};
  std::vector<std::string> broken;
  for (const auto& [clause, check] : kClauses) {
    try {
      check(store);
    } catch (const Error& error) {
      broken.push_back(concat(clause, ": ", error.what()));
    }
  }
  return broken;
}

}  // namespace shardkeep::test
