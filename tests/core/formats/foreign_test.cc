// The parsers of other programs' files. The Python tests compare them with those programs.
#include <gtest/gtest.h>

#include "base/limits.h"
#include "formats/dcp/index_reader.h"
#include "formats/dcp/item_reader.h"
#include "formats/safetensors/safetensors.h"
#include "formats/torch/pickle_excerpt.h"
#include "formats/torch/zip.h"
#include "refusal.h"
#include "store/directory_store.h"

namespace shardkeep::test {
namespace {

using namespace std::string_literals;

/// A file of the checkpoint that stock DCP saved.
std::string sample(const std::string& name) {
  const auto store = make_directory_store(STOCK_CHECKPOINTS "/torch-2.13.0");
  return read_file(*store, name, limits::kMiB).value_or("");
}

/// Flips a bit, and cuts the bytes short, at every `step` bytes. Returns how many of the flipped
/// copies are refused. Anything but an Error fails the test.
int count_refusals(const std::string& intact, std::size_t step,
                   const std::function<void(const std::string&)>& parse) {
  int refused = 0;
  for (std::size_t at = 0; at < intact.size(); at += step) {
    std::string changed = intact;
    changed[at] = static_cast<char>(changed[at] ^ (1U << (at % 8)));
    try {
      parse(changed);
    } catch (const Error&) {
      ++refused;
    }
    EXPECT_THROW(parse(intact.substr(0, at)), Error) << "cut at " << at;
  }
  return refused;
}

TEST(StockIndex, AnyCutIsRefusedAndNoFlippedBitDoesHarm) {
  const auto parse = [](const std::string& bytes) {
    return read_stock_indexes({{.file = ".metadata", .bytes = bytes}}, /*rank=*/0);
  };
  const std::string index = sample(".metadata");
  EXPECT_EQ(parse(index).files.size(), 3);
  EXPECT_GT(count_refusals(index, 7, parse), 100);
}

TEST(StockItem, AFlippedBitIsRefusedOrLeavesTheElementsAsTheyWere) {
  const std::string index = sample(".metadata");
  const Manifest manifest = read_stock_indexes({{.file = ".metadata", .bytes = index}}, /*rank=*/0);
  const Extent extent = manifest.arrays.at(0).placements.at(0).extent;
  const std::string item =
      sample(manifest.file_name(extent.file)).substr(extent.offset, extent.bytes);
  const auto elements = [&](const std::string& bytes) {
    const Placement found = open_item(bytes, manifest.box_of({0, 0}), *manifest.arrays[0].dtype);
    return bytes.substr(found.extent.offset, found.extent.bytes);
  };
  const std::string expected = elements(item);
  EXPECT_EQ(load_as<float>(expected.data()), 100);
  const auto check = [&](const std::string& bytes) { EXPECT_EQ(elements(bytes), expected); };
  EXPECT_GT(count_refusals(item, 1, check), std::ssize(expected));
}

TEST(Zip, FindsAnEntryOfMoreThan4GiBBeyond4GiB) {
  constexpr std::int64_t kStart = 5 * limits::kGiB;
  constexpr std::int64_t kBytes = 6 * limits::kGiB;
  const std::string header = "PK\3\4"s + std::string(22, '\0') + "\3\0\5\0"s;
  std::string tail = "PK\1\2"s + std::string(16, '\0') + std::string(8, '\xFF') + "\3\0\x1C\0"s +
                     std::string(10, '\0') + std::string(4, '\xFF') + "a/w\1\0\x18\0"s;
  for (const std::int64_t wide : {kBytes, kBytes, kStart}) append_as<std::int64_t>(tail, wide);
  const std::int64_t directory = kStart + 38 + kBytes;
  const std::int64_t directory_bytes = std::ssize(tail);
  append_as<std::int64_t>(tail += "PK\6\6"s + std::string(36, '\0'), directory_bytes);
  append_as<std::int64_t>(tail, directory);
  append_as<std::int64_t>(tail += "PK\6\7\0\0\0\0"s, directory + directory_bytes);
  tail += "\1\0\0\0PK\5\6"s + std::string(16, '\xFF') + "\0\0"s;

  const Zip zip(directory + std::ssize(tail), [&](std::int64_t offset, std::int64_t length) {
    return offset == kStart ? header : tail.substr(offset - directory, length);
  });
  EXPECT_EQ(zip.entry("w").bytes, kBytes);
  EXPECT_EQ(zip.offset_of(zip.entry("w")), kStart + 38);
}

TEST(Pickle, AnExcerptKeepsWhatIsSharedAndWhatLeadsBackToItself) {
  // {"other": 1, "loop": l}, where l = [l, "x", the same "x"]
  const std::string bytes = "\x80\x02}(X\5\0\0\0otherK\1X\4\0\0\0loop]q\0(h\0X\1\0\0\0xq\1h\1eu."s;
  const Pickle whole(bytes);
  const std::string excerpt = make_excerpt(whole.root().field("loop"), whole.protocol()).pickle;
  const Pickle part(excerpt);
  EXPECT_EQ(&part.root().item(0), &part.root());
  EXPECT_EQ(&part.root().item(1), &part.root().item(2));
  EXPECT_EQ(part.root().item(1).text, "x");
  EXPECT_EQ(excerpt.find("other"), std::string::npos);
}

TEST(Pickle, DeepNestingIsAnErrorAndNoOverflowOfTheStack) {
  const std::string bytes = "\x80\x02N" + std::string(200'000, '\x85') + ".";
  const Pickle deep(bytes);
  EXPECT_TRUE(is_refused({.code = ErrorCode::Unsupported}, "levels of nesting",
                         [&] { make_excerpt(deep.root(), /*protocol=*/2); }));
}

void read_safetensors_file(const std::string& json, std::int64_t data_bytes) {
  read_safetensors(
      {{.file = "f", .file_size = 8 + std::ssize(json) + data_bytes, .bytes = json, .path = "/f"}});
}

TEST(Safetensors, DeepNestingIsAnErrorAndNoOverflowOfTheStack) {
  const std::string json =
      R"({"__metadata__":)" + std::string(200'000, '[') + std::string(200'000, ']') + "}";
  EXPECT_TRUE(is_refused({.code = ErrorCode::Unsupported, .path = "/f"}, "levels of nesting",
                         [&] { read_safetensors_file(json, /*data_bytes=*/0); }));
}

TEST(Safetensors, AHeaderMustAccountForEveryByte) {
  const auto reading = [](const std::string& entry, std::int64_t data_bytes) {
    return [=] { read_safetensors_file(R"({"w":{)" + entry + "}}", data_bytes); };
  };
  const ErrorDetails in_file{.code = ErrorCode::Damaged, .path = "/f"};
  const ErrorDetails in_tensor{.code = ErrorCode::Damaged, .key = "w", .path = "/f"};
  const std::string good = R"("dtype":"F32","shape":[2],"data_offsets":[0,8])";
  EXPECT_NO_THROW(reading(good, 8)());
  EXPECT_TRUE(is_refused(in_tensor, "truncated", reading(good, 7)));
  EXPECT_TRUE(is_refused(in_file, "goes on after", reading(good, 9)));
  for (const char* entry : {R"("dtype":"F32","shape":[3],"data_offsets":[0,8])",
                            R"("dtype":"F32","shape":[2],"data_offsets":[8])"}) {
    EXPECT_TRUE(is_refused(in_tensor, "f: ", reading(entry, 8))) << entry;
  }
  for (const char* entry :
       {R"("dtype":"F32","shape":[2.5],"data_offsets":[0,8])",
        R"("dtype":"F32","shape":[-2,-1],"data_offsets":[0,8])", R"("dtype":"F32","shape":"2")"}) {
    EXPECT_TRUE(is_refused(in_file, "f: ", reading(entry, 8))) << entry;
  }
  // A dtype that is unknown fails only the reading of its own tensor.
  const std::string unknown = R"("dtype":"F3","shape":[8],"data_offsets":[0,3])";
  EXPECT_NO_THROW(reading(unknown, 3)());
  EXPECT_TRUE(is_refused(in_tensor, "truncated", reading(unknown, 2)));
}

}  // namespace
}  // namespace shardkeep::test
