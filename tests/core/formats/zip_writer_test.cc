// The zips that shardkeep writes. Their bytes are pinned, since DCP's index is rebuilt from the
// sizes of items, and `convert` finds its stamp by its place.
#include "formats/torch/zip_writer.h"

#include "base/crc32.h"
#include "formats/torch/item_writer.h"
#include "formats/torch/zip.h"
#include "refusal.h"

namespace shardkeep::test {
namespace {

std::string size_and_crc(std::string_view bytes) {
  return concat(bytes.size(), ":", to_hex(crc32(bytes_of(bytes)), 8));
}

TEST(ZipWriter, ItemsKeepTheirBytes) {
  std::string frames;
  for (const Dims& sizes : {Dims{}, Dims{3, 5}, Dims{1024, 1024}}) {
    const TensorFrame frame(dtype_named("bfloat16"), sizes);
    frame.append_head(frames, /*file_offset=*/77);
    frame.append_tail(frames, /*file_offset=*/77, /*elements_crc=*/0x12345678);
  }
  EXPECT_EQ(size_and_crc(frames), "5242:c21a99ab");
  EXPECT_EQ(size_and_crc(frame_value("\x80\x02N.", {{"0", "abc"}, {"1", ""}})), "405:c4c0b4ac");
}

TEST(ZipWriter, AFileKeepsItsBytesHoweverItsContentsAreSliced) {
  const std::string contents = "firstlast";
  for (const std::size_t slice : {1, 4, 9}) {
    ZipWriter writer({{.name = "a/x", .bytes = 5},
                      {.name = "a/none"},
                      {.name = "a/y", .bytes = 4},
                      {.name = "a/z"}},
                     "comment");
    std::string zip;
    const auto write = [&](Bytes data) { zip += text_of(data); };
    for (std::size_t at = 0; at < contents.size(); at += slice) {
      writer.append(bytes_of(contents.substr(at, slice)), write);
    }
    zip += writer.ending();
    EXPECT_EQ(size_and_crc(zip), "576:e5dc23d6");
    EXPECT_EQ(writer.size(), std::ssize(zip));
    EXPECT_EQ(Zip(zip).read("y"), "last");
    EXPECT_TRUE(zip.substr(0, zip.size() - ZipWriter::kEndBytes).ends_with("comment"));
    EXPECT_TRUE(is_refused({.code = ErrorCode::Other}, "more than",
                           [&] { writer.append(bytes_of("!"), write); }));
  }
}

TEST(ZipWriter, SizesAndOffsetsPast4GiBKeepTheirBytes) {
  ZipWriter writer({{.name = "a/x", .bytes = 5 * limits::kGiB}, {.name = "a/y", .bytes = 4}},
                   "comment");
  std::string header;
  writer.append({}, [&](Bytes data) { header += text_of(data); });
  EXPECT_EQ(size_and_crc(header + writer.ending()), "299:886c4471");
}

}  // namespace
}  // namespace shardkeep::test
