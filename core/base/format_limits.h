// What a checkpoint may hold. Input that is past one of these limits is refused as unsupported
// (see base/budget.h), so that no file can make a reader use unbounded memory, stack or time.
//
// A save obeys the same limits as a load. A limit may therefore be raised, but never lowered.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardkeep::limits {

inline constexpr std::int64_t kKiB = 1024;
inline constexpr std::int64_t kMiB = 1024 * kKiB;
inline constexpr std::int64_t kGiB = 1024 * kMiB;

/// The fuzzers divide the largest limits by this factor. So their inputs reach those limits, and
/// any great use of memory or time that remains is a fault.
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
inline constexpr std::int64_t kShrink = 1024;
#else
inline constexpr std::int64_t kShrink = 1;
#endif

// ---- The state, in any format ----

/// Axes of one tensor.
inline constexpr std::size_t kDimensions = 64;
/// Levels of containers within containers.
inline constexpr int kNesting = 200;
/// Tensors, values and containers together.
inline constexpr std::int64_t kEntries = (1 << 22) / kShrink;
/// The dotted names of all entries together.
inline constexpr std::int64_t kNameBytes = kGiB / kShrink;
/// An integer key counts as a position in a list only if it is below this.
inline constexpr std::int64_t kListIndex = 1 << 24;
/// Positions without an entry, in all lists together. A load builds each list at its full length.
inline constexpr std::int64_t kListHoles = 1 << 24;
inline constexpr int kRanks = 1 << 22;
/// Pieces of all tensors together.
inline constexpr std::int64_t kPieces = (std::int64_t{1} << 33) / kShrink / kShrink;
/// One tensor, and also any offset in a file. Sums of such numbers stay clear of overflow.
inline constexpr std::int64_t kTensorBytes = std::int64_t{1} << 56;
/// One pickled value. The zip archive around it then needs no zip64 records.
inline constexpr std::int64_t kValueBytes = 2 * kGiB / kShrink;
/// Steps to prove that the pieces of one tensor, if they form no grid, hold each element once.
inline constexpr std::int64_t kTilingSteps = (1 << 26) / kShrink;
/// Gaps and overlaps that such proofs find, in all tensors together.
inline constexpr std::int64_t kTilingFaults = (1 << 20) / kShrink;
/// The parts of one tensor that a layout map makes.
inline constexpr std::int64_t kMappedParts = (1 << 20) / kShrink;

// ---- The files of shardkeep's native format ----

inline constexpr std::int64_t kManifestBytes = kGiB;
/// Numbers in a manifest, once its run-length lists are expanded.
inline constexpr std::int64_t kManifestNumbers = (1 << 27) / kShrink;
/// The index within one data file.
inline constexpr std::int64_t kFileIndexBytes = kGiB / kShrink;
/// With more pieces than this, the index for stock DCP (.metadata) is only a stub.
inline constexpr std::int64_t kDcpIndexPieces = 4'000'000;
/// The index of a run's steps.
inline constexpr std::int64_t kStepIndexBytes = kGiB;

// ---- JSON, pickles and zip archives, whoever wrote them ----

inline constexpr std::int64_t kJsonNesting = 64;
inline constexpr std::int64_t kJsonValues = (1 << 27) / kShrink;
/// Slots in the memo through which a pickle refers to its earlier objects.
inline constexpr std::int64_t kPickleMemo = (1 << 27) / kShrink;
inline constexpr int kPickleNesting = 1000;
/// The central directory of a zip archive.
inline constexpr std::int64_t kZipDirectoryBytes = 512 * kMiB / kShrink;

// ---- Other programs' checkpoints ----

/// Stock DCP's .metadata, or the pickle within a file of torch.save.
inline constexpr std::int64_t kPickleBytes = 4 * kGiB / kShrink;
/// Objects in one pickle. Stock DCP's index takes some 30 for each piece.
inline constexpr std::int64_t kPickleObjects = (1 << 27) / kShrink;
/// Fields of a pickled object whose fields are looked up by name.
inline constexpr std::int64_t kPickleFields = 256;
/// Pieces in one index of stock DCP.
inline constexpr std::int64_t kStockPieces = (1 << 24) / kShrink;
/// Pieces of all tensors in a checkpoint of any other stack.
inline constexpr std::int64_t kForeignPieces = (1 << 24) / kShrink;
/// All nodes of an OCDBT tree once they are decompressed, and also all its keys and file names.
inline constexpr std::int64_t kOcdbtBytes = 4 * kGiB / kShrink;
/// The keys and the nodes of an OCDBT tree.
inline constexpr std::int64_t kOcdbtEntries = (1 << 25) / kShrink;
/// The limit that the safetensors format sets itself.
inline constexpr std::int64_t kSafetensorsHeaderBytes = 100'000'000;
/// A file such as model.safetensors.index.json.
inline constexpr std::int64_t kJsonIndexBytes = 256 * kMiB;
/// A file such as a config or a tokenizer, which accompanies a model's weights.
inline constexpr std::int64_t kCompanionBytes = 256 * kMiB;
inline constexpr std::int64_t kFileNameBytes = 4096;
/// What a compressed item may expand to, not counting its tensor's elements.
inline constexpr std::int64_t kDecompressedBytes = 4 * kGiB / kShrink;
/// How much of a file or an item is held in memory before it is known to be within its limit.
inline constexpr std::int64_t kUnmeasuredBytes = 128 * kMiB / kShrink;
/// A container without tensors stays one pickled value if it has more items than this.
inline constexpr std::size_t kPlainKeys = 1024;

}  // namespace shardkeep::limits
