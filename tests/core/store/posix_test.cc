// Files on a real disk, through the page cache and past it.
#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>

#include "store/descriptor.h"
#include "store/posix_reader.h"
#include "store/posix_writer.h"
#include "support/faulty_mount.h"
#include "support/job.h"

namespace shardkeep::test {
namespace {

using limits::kMiB;

/// No two aligned words are alike, so a block in the wrong place shows.
std::string ramp(std::int64_t bytes) {
  std::string text(round_up(bytes, 512), '\0');
  for (std::size_t at = 0; at < text.size(); at += 512)
    store_as(&text[at + (at / 512 % 500)], at + 1);
  text.resize(bytes);
  return text;
}

void write(const std::filesystem::path& path, const std::string& text, IoMode mode,
           std::int64_t memory = 8 * kMiB) {
  const auto file =
      make_posix_writer(path, O_TRUNC, {.bytes = std::ssize(text), .memory = memory}, mode);
  constexpr std::size_t kOddLength = 300'001;
  for (std::size_t at = 0; at < text.size(); at += kOddLength) {
    file->append(bytes_of(std::string_view(text).substr(at, kOddLength)));
  }
  file->close();
}

std::int64_t cached_bytes(const std::filesystem::path& path) {
  const Descriptor file(path, O_RDONLY);
  const auto size = static_cast<std::int64_t>(std::filesystem::file_size(path));
  const std::int64_t page = ::sysconf(_SC_PAGESIZE);
  void* view = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, file.get(), 0);
  std::vector<unsigned char> states(ceil_div(size, page));
  EXPECT_EQ(::mincore(view, size, states.data()), 0);
  ::munmap(view, size);
  return page * std::ranges::count_if(states, [](unsigned state) { return (state & 1U) != 0; });
}

void expect_ranges(const std::filesystem::path& path, const std::string& text, IoMode mode) {
  const auto file = make_posix_reader(path, mode);
  const std::int64_t size = std::ssize(text);
  ASSERT_EQ(file->size(), size);
  for (const auto& [offset, bytes] : std::vector<FileReader::Range>{
           {1, 5 * kMiB}, {size - kMiB - 7, kMiB + 7}, {6 * kMiB, kMiB}, {4095, 2}, {0, size}}) {
    EXPECT_TRUE(read_range(*file, offset, bytes) == text.substr(offset, bytes)) << offset;
  }
  EXPECT_TRUE(all_fail_with(error_of([&] { read_range(*file, size - kMiB, kMiB + 1); }),
                            {.code = ErrorCode::Damaged, .path = path.string()}));
}

TEST(PosixFile, HoldsTheSameBytesInEveryModeAndAtAnyEnd) {
  const Scratch scratch;
  const auto path = scratch.path() / "file";
  for (const std::int64_t bytes : {8 * kMiB, (9 * kMiB) + 4096, limits::kStretchBytes + 1}) {
    const std::string text = ramp(bytes);
    for (const IoMode mode : {IoMode::Direct, IoMode::Buffered, IoMode::Plain}) {
      for (const std::int64_t memory : {std::int64_t{1}, 3 * kMiB}) {
        write(path, text, mode, memory);
        expect_ranges(path, text, mode);
      }
    }
  }
}

TEST(PosixFile, ChangesModeWithinAFileAndLeavesLittleInThePageCache) {
  const Scratch scratch;
  const auto path = scratch.path() / "file";
  const std::string text = ramp((4 * limits::kTrialStageBytes) + kMiB + 1);
  const bool is_on_disk = !Mount::of(path).is_memory();
  for (const IoMode mode : {IoMode::Auto, IoMode::Buffered}) {
    write(path, text, mode);
    EXPECT_TRUE(!is_on_disk || cached_bytes(path) < kMiB);
    auto file = make_posix_reader(path, mode);
    for (std::int64_t at = 0; at < std::ssize(text); at += kMiB) {
      const std::string_view expected = std::string_view(text).substr(at, kMiB);
      ASSERT_TRUE(read_range(*file, at, std::ssize(expected)) == expected) << at;
    }
    EXPECT_TRUE(!is_on_disk || cached_bytes(path) <= limits::kReadBacklogBytes + kMiB);
    file.reset();
    EXPECT_TRUE(!is_on_disk || cached_bytes(path) < kMiB);
  }
}

TEST(PosixFile, LeavesInTheCacheWhatWasThere) {
  const Scratch scratch;
  const auto path = scratch.path() / "file";
  const std::string text = ramp(16 * kMiB);
  write(path, text, IoMode::Plain);
  expect_ranges(path, text, IoMode::Buffered);
  EXPECT_GT(cached_bytes(path), 12 * kMiB);
}

TEST(Descriptor, GoesOnThroughTheCacheIfADirectTransferIsRefused) {
  const Scratch scratch;
  const auto path = scratch.path() / "file";
  Descriptor file(path, O_RDWR | O_CREAT);
  file.set_direct(true);
  file.write(bytes_of("unaligned"));
  EXPECT_EQ(read_range(*make_posix_reader(path, IoMode::Plain), 0, 9), "unaligned");
}

/// Whether a device that takes these seconds for each MiB is then used directly.
bool chooses_direct(IoTrial& trial, double direct, double buffered) {
  IoTrial::Choice choice;
  while ((choice = trial.next(IoMode::Auto, kMiB)).is_timed) {
    trial.record(choice, kMiB, std::chrono::duration<double>(choice.is_direct ? direct : buffered));
  }
  return choice.is_direct;
}

TEST(IoTrial, KeepsThreadsThatStartTogetherInOneMode) {
  IoTrial trial;
  for (int lane = 0; lane < limits::kFilesPerRank; ++lane) {
    EXPECT_TRUE(trial.next(IoMode::Auto, limits::kStretchBytes).is_direct);
  }
}

TEST(IoTrial, ChoosesTheFasterModeUnlessItIsToldAndLooksAgainLater) {
  IoTrial trial;
  EXPECT_TRUE(chooses_direct(trial, 1, 3));
  EXPECT_FALSE(trial.next(IoMode::Buffered, kMiB).is_direct);
  trial.next(IoMode::Auto, limits::kBytesBetweenTrials);
  EXPECT_FALSE(chooses_direct(trial, 2, 1));
  EXPECT_TRUE(trial.next(IoMode::Direct, kMiB).is_direct);
  trial.next(IoMode::Auto, limits::kBytesBetweenTrials);
  EXPECT_TRUE(chooses_direct(trial, 1.05, 1));
}

TEST(IoMode, AnUnknownNameIsRefusedWithTheKnownOnes) {
  EXPECT_TRUE(all_fail_with(error_of([] { io_mode_named("fast"); }), {.code = ErrorCode::Usage},
                            {"SHARDKEEP_IO", "'fast'", "direct"}));
}

}  // namespace
}  // namespace shardkeep::test
