#include "save/plan/coverage_check.h"

#include <algorithm>

#include "base/crc32.h"
#include "base/error.h"
#include "base/wire.h"

namespace shardkeep {
namespace {

constexpr std::uint64_t kPrime = (std::uint64_t{1} << 61U) - 1;

std::uint64_t plus(std::uint64_t a, std::uint64_t b) { return (a + b) % kPrime; }

std::uint64_t times(std::uint64_t a, std::uint64_t b) {
  __extension__ using Wide = unsigned __int128;
  return static_cast<std::uint64_t>(Wide{a} * b % kPrime);
}

/// Pseudo-random weights. A piece weighs its array's weight times the weight of its number in that
/// array. So the expected sum takes one product for each array, and not one for each piece.
class Weights {
 public:
  explicit Weights(const std::string& id) : seed_(std::hash<std::string>{}(id)) {}

  [[nodiscard]] std::uint64_t of_array(std::uint64_t array) const { return draw(2 * array); }
  [[nodiscard]] std::uint64_t of_piece(std::uint64_t piece) const { return draw((2 * piece) + 1); }

 private:
  /// Returns the output of SplitMix64 at a position.
  [[nodiscard]] std::uint64_t draw(std::uint64_t position) const {
    std::uint64_t bits = seed_ + (position * 0x9E3779B97F4A7C15U);
    bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
    return (bits ^ (bits >> 31U)) % kPrime;
  }

  std::uint64_t seed_;
};

std::uint32_t crc_of(const std::vector<Item>& items) {
  return crc32(bytes_of(wire::encode(items)));
}

[[noreturn]] void fail_for_bug(const std::string& finding) {
  fail(ErrorCode::Other, finding,
       ", so nothing was committed; this is a bug in shardkeep, unless the ranks run ",
       "different versions of it");
}

}  // namespace

FileReceipt FileReceipt::of(const Manifest& manifest, const WrittenFile& file) {
  FileReceipt receipt{.number = file.number,
                      .size = file.size,
                      .index_offset = file.index_offset,
                      .index_crc = file.index_crc,
                      .items_crc = crc_of(file.items),
                      .crc = file.crc,
                      .content = file.content};
  const Weights weights(manifest.id);
  for (const Item& item : file.items) {
    receipt.piece_sum = plus(
        receipt.piece_sum, times(weights.of_array(item.id.array), weights.of_piece(item.id.piece)));
  }
  return receipt;
}

bool piece_sums_agree(const Manifest& manifest, const std::vector<FileReceipt>& receipts) {
  const Weights weights(manifest.id);
  std::vector<std::uint64_t> of_first_pieces{0};  // prefix sums of the weights of piece numbers
  std::uint64_t expected = 0;
  for (int array = 0; array < std::ssize(manifest.arrays); ++array) {
    const int pieces = manifest.layout_of(array).pieces.size();
    while (std::ssize(of_first_pieces) <= pieces) {
      const std::uint64_t next = weights.of_piece(of_first_pieces.size() - 1);
      of_first_pieces.push_back(plus(of_first_pieces.back(), next));
    }
    expected = plus(expected, times(weights.of_array(array), of_first_pieces[pieces]));
  }
  std::uint64_t reported = 0;
  for (const FileReceipt& receipt : receipts) reported = plus(reported, receipt.piece_sum);
  return reported == expected;
}

void fail_for_piece_sum(const Manifest& manifest, const std::vector<PieceId>& written) {
  std::vector<std::vector<int>> times_written(manifest.arrays.size());
  for (int array = 0; array < std::ssize(manifest.arrays); ++array) {
    times_written[array].resize(manifest.layout_of(array).pieces.size());
  }
  for (const PieceId id : written) ++times_written.at(id.array).at(id.piece);
  manifest.for_each_piece([&](PieceId id) {
    const int count = times_written[id.array][id.piece];
    if (count == 1) return;
    fail_for_bug(concat(box_text(manifest.box_of(id)), " of ", manifest.array_names()[id.array],
                        count == 0 ? " was not written" : " was written twice"));
  });
  fail_for_bug("the ranks' sums of what they wrote do not add up");
}

std::vector<DataFile> complete_files(const Manifest& manifest, const PlacedItems& placed,
                                     const std::vector<FileReceipt>& receipts) {
  std::vector<DataFile> files = manifest.files;
  for (const FileReceipt& file : receipts) {
    if (!placed.empty() && file.items_crc != crc_of(placed.at(file.number))) {
      fail_for_bug(concat("data file ", file.number, " is not laid out as planned"));
    }
    files.at(file.number) = {.stream = files.at(file.number).stream,
                             .size = file.size,
                             .index_offset = file.index_offset,
                             .index_crc = file.index_crc,
                             .crc = file.crc,
                             .content = file.content};
  }
  if (std::ranges::count(files, 0, &DataFile::size) > 0) {
    fail_for_bug("a data file was not written");
  }
  return files;
}

}  // namespace shardkeep
