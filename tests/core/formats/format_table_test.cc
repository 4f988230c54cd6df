// The table of formats: its rows are complete, and files are told apart through it.
#include "formats/format_table.h"

#include "formats/discover.h"
#include "formats/file_kind.h"
#include "formats/torch/item_writer.h"
#include "refusal.h"
#include "support/memory_store.h"

namespace shardkeep::test {
namespace {

using namespace std::string_literals;

TEST(FormatTable, EachRowIsAtItsEnumeratorAndCanReadWhatItRecognises) {
  std::size_t position = 0;
  for (const FormatRow* row : format_table()) {
    SCOPED_TRACE(row->traits.name);
    EXPECT_EQ(static_cast<std::size_t>(row->format), position++);
    const bool reads_files = row->traits.may_be_one_file || row->recognises_name != nullptr;
    EXPECT_EQ(row->read_header != nullptr, reads_files);
    EXPECT_EQ(row->build_manifest != nullptr, reads_files || row->read_discovered != nullptr);
  }
}

TEST(FormatTable, AFileIsToldByItsStart) {
  EXPECT_EQ(format_of_file(frame_value("\x80\x02N.")), Format::TorchSave);
  EXPECT_EQ(format_of_file("\2\0\0\0\0\0\0\0{}"s), Format::Safetensors);
  EXPECT_EQ(format_of_file(R"( {"weight_map": {}})"), std::nullopt);
  const auto is = [](ErrorCode code, const std::string& head) {
    return is_refused({.code = code}, "", [&] { format_of_file(head); });
  };
  EXPECT_TRUE(is(ErrorCode::Usage, R"({"crc32":"00000000",)"));
  EXPECT_TRUE(is(ErrorCode::Usage, "\x80\x02"s + "ctorch.distributed.checkpoint.metadata\n"));
  EXPECT_TRUE(is(ErrorCode::Unsupported, "\x80\x02}(K\1K\2K\3K\4u."));
  EXPECT_TRUE(is(ErrorCode::NotDownloaded, "version https://git-lfs.github.com/spec/v1"));
  EXPECT_TRUE(is(ErrorCode::Damaged, "<html>404: Not Found</html>"));
}

TEST(FormatTable, ANameComesBeforeTheContents) {
  MemoryStore store;
  for (const char* name : {"__3.metadata", "other"}) store.put(name, frame_value("\x80\x02N."));
  EXPECT_EQ(read_header(store, "__3.metadata").first, Format::StockDcp);
  EXPECT_EQ(read_header(store, "other").first, Format::TorchSave);
  EXPECT_TRUE(is_refused({.code = ErrorCode::FileLost, .path = store.path_of("gone")}, "gone",
                         [&] { read_header(store, "gone"); }));
}

}  // namespace
}  // namespace shardkeep::test
