// Every size and time bound of the core.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace shardkeep::limits {

inline constexpr std::int64_t kKiB = 1024;
inline constexpr std::int64_t kMiB = 1024 * kKiB;
inline constexpr std::int64_t kGiB = 1024 * kMiB;

// The fuzzers shrink the largest limits. So they reach them, and any great use of memory or time
// that remains is a fault.
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
inline constexpr std::int64_t kShrink = 1024;
#else
inline constexpr std::int64_t kShrink = 1;
#endif

// What a checkpoint may hold.
inline constexpr std::size_t kDimensions = 64;
inline constexpr int kNesting = 200;
inline constexpr std::int64_t kEntries = (1 << 22) / kShrink;  // tensors, values and containers
inline constexpr std::int64_t kNameBytes = kGiB / kShrink;     // of all their dotted names
inline constexpr std::int64_t kListIndex = 1 << 24;
inline constexpr std::int64_t kListHoles = 1 << 24;  // in all lists, which are still built in full
inline constexpr int kRanks = 1 << 22;
inline constexpr std::int64_t kPieces = (std::int64_t{1} << 33) / kShrink / kShrink;
inline constexpr std::int64_t kTensorBytes = std::int64_t{1} << 56;
inline constexpr std::int64_t kValueBytes = 2 * kGiB / kShrink;  // keeps its zip clear of zip64
inline constexpr std::int64_t kManifestBytes = kGiB;
inline constexpr std::int64_t kManifestNumbers = (1 << 27) / kShrink;  // with run lists expanded
inline constexpr std::int64_t kFileIndexBytes = kGiB / kShrink;
inline constexpr std::int64_t kDcpIndexPieces = 4'000'000;
// To prove that the pieces of one tensor, if they form no grid, hold each element once.
inline constexpr std::int64_t kTilingSteps = (1 << 26) / kShrink;
inline constexpr std::int64_t kTilingFaults = (1 << 20) / kShrink;  // in all tensors

// JSON, pickles and zips, whoever wrote them.
inline constexpr std::int64_t kJsonNesting = 64;
inline constexpr std::int64_t kJsonValues = (1 << 27) / kShrink;
inline constexpr std::int64_t kPickleMemo = (1 << 27) / kShrink;
inline constexpr int kPickleNesting = 1000;
inline constexpr std::int64_t kZipDirectoryBytes = 512 * kMiB / kShrink;

// What another program's checkpoint may hold.
inline constexpr std::int64_t kPickleBytes = 4 * kGiB / kShrink;     // .metadata, or torch.save's
inline constexpr std::int64_t kPickleObjects = (1 << 27) / kShrink;  // some 30 for a stock piece
inline constexpr std::int64_t kPickleFields = 256;  // of an object whose fields are looked up
inline constexpr std::int64_t kStockPieces = (1 << 24) / kShrink;     // in one index
inline constexpr std::int64_t kSafetensorsHeaderBytes = 100'000'000;  // that format's own limit
inline constexpr std::int64_t kJsonIndexBytes = 256 * kMiB;
inline constexpr std::int64_t kFileNameBytes = 4096;
inline constexpr std::int64_t kDecompressedBytes = 4 * kGiB / kShrink;  // besides the elements
// No more of a file or an item is kept before it is known to be within its limit.
inline constexpr std::int64_t kUnmeasuredBytes = 128 * kMiB / kShrink;
inline constexpr std::size_t kPlainKeys = 1024;  // a larger foreign dict of values stays one value

// How data is cut. Small pieces spread evenly over ranks and threads, and small blocks keep a
// partial read close to the bytes that it wants.
inline constexpr std::int64_t kPieceBytes = 64 * kMiB;
inline constexpr std::int64_t kBlockBytes = 64 * kKiB;
inline constexpr std::int64_t kAlignment = 4 * kKiB;
inline constexpr std::int64_t kAlignedPieceBytes = 256 * kKiB;
inline constexpr std::int64_t kSmallPieceAlignment = 64;
inline constexpr std::int64_t kBytesPerExtraFile = 16 * kMiB;

// I/O. A buffer stays in the L2 cache from its copy through its checksum to the system call.
inline constexpr std::int64_t kDefaultMemory = 512 * kMiB;
inline constexpr std::int64_t kWriteBytes = 256 * kKiB;
inline constexpr std::int64_t kReadBytes = kMiB;
inline constexpr std::int64_t kMemoryReadBytes = 512 * kKiB;
inline constexpr std::int64_t kReadGapBytes = 16 * kKiB;  // read through, to save a request
inline constexpr std::int64_t kInPlaceReadBytes = 128 * kKiB;
inline constexpr std::int64_t kItemWindowBytes = 4 * kKiB;  // holds either end of a stock item
inline constexpr std::int64_t kFileSampleWindows = 8;       // to tell two foreign files apart
inline constexpr std::int64_t kStagingAlignment = 64;
inline constexpr std::int64_t kTransferBytes = 8 * kMiB;
inline constexpr std::int64_t kUntrimmedBytes = 8 * kMiB;  // freed, but not yet given back
inline constexpr std::int64_t kCopyBytes = 2 * kMiB;       // of a snapshot, by one thread at a time
inline constexpr int kThreads = 16;
inline constexpr int kFilesPerRank = 8;

// Disks.
inline constexpr int kDiskReads = 8;                      // at once, at least
inline constexpr std::int64_t kBulkFileBytes = 8 * kMiB;  // a smaller file may stay in the cache
inline constexpr std::int64_t kHugePageBytes = 2 * kMiB;
inline constexpr std::int64_t kDirectWriteBytes = 4 * kMiB;
inline constexpr std::int64_t kWritebackBytes = 4 * kMiB;
inline constexpr std::int64_t kWritebackBacklogBytes = 64 * kMiB;  // in the cache, for each file
inline constexpr std::int64_t kReadBacklogBytes = 16 * kMiB;       // likewise, for each thread
inline constexpr std::int64_t kStretchBytes = 32 * kMiB;           // of a file, written in one mode
inline constexpr std::int64_t kTrialStageBytes = 64 * kMiB;
inline constexpr std::int64_t kBytesBetweenTrials = 64 * kGiB;

// Object stores, where a request costs as much time as a megabyte or so.
inline constexpr int kRemoteRequests = 16;  // at once, for each rank
inline constexpr std::int64_t kRemoteReadBytes = 8 * kMiB;
inline constexpr std::int64_t kRemoteGapBytes = 256 * kKiB;
inline constexpr std::int64_t kParts = 10'000;  // this and the next are the stores' own limits
inline constexpr std::int64_t kSmallestPartBytes = 5 * kMiB;
inline constexpr std::int64_t kUsualPartBytes = 8 * kMiB;
inline constexpr std::int64_t kUsualParts = 1000;
inline constexpr std::int64_t kPartsAtOnce = 4;  // for each file
inline constexpr std::chrono::milliseconds kFirstPause{20};
inline constexpr std::chrono::seconds kLongestPause{8};
inline constexpr std::chrono::seconds kFirstAttempt{10};
inline constexpr std::int64_t kSlowBytesPerSecond = kMiB;
inline constexpr std::chrono::milliseconds kSlowRequest{500};
inline constexpr std::chrono::seconds kFirstContact{2};
inline constexpr std::chrono::seconds kDeletePatience{5};

// Mounts.
inline constexpr std::chrono::seconds kMountCacheLife{65};  // NFS's and gcsfuse's default is 60
inline constexpr int kGcsfuseStreams = 4;  // it stages any further file on the local disk

// Replicas that differ. On another layout, so small a tensor or value takes the lowest rank's.
inline constexpr std::int64_t kSmallBytes = kMiB;

// Of a foreign chunk that was read in part, the rest is read for the sake of its checksum if that
// is no more than this, or no more than the part.
inline constexpr std::int64_t kChecksumOnlyBytes = 8 * kMiB;

// The command's tools.
inline constexpr std::int64_t kToolMemory = 128 * kMiB;
inline constexpr std::int64_t kCheckedAtOnce = 20'000;  // pieces, and MiB of data
inline constexpr std::int64_t kHuggingFaceShardBytes = 5'000'000'000;
inline constexpr std::int64_t kCompanionBytes = 256 * kMiB;  // of a config or a tokenizer
inline constexpr std::int64_t kDoctorsTrialBytes = 8 * kGiB;
// Of an entry that is shown alone, and of one in a list.
inline constexpr std::size_t kShownValueBytes = 64 * kKiB;
inline constexpr std::size_t kListedValueBytes = 120;
inline constexpr std::int64_t kShownElements = 64;
inline constexpr std::int64_t kListedElements = 4;

// A manager's run.
inline constexpr std::size_t kUnindexedSteps = 16;  // a longer run has an index of its steps
inline constexpr std::int64_t kStepIndexBytes = kGiB;
inline constexpr int kOvertakenLoads = 8;  // in a row, before a load or restore gives up
inline constexpr int kSearchDepth = 3;     // folders below a root that is taken for a new one
inline constexpr std::chrono::milliseconds kQueuePollInterval{2};
inline constexpr std::chrono::seconds kFollowInterval{5};  // between two listings, at most

// After a signal.
inline constexpr std::chrono::milliseconds kWatchdogTick{20};
inline constexpr std::chrono::seconds kReaderGrace{5};  // to show that it trains, by a first step
inline constexpr std::chrono::seconds kHeartbeatInterval{1};
inline constexpr int kSilentLooks = 20;  // for a machine's heartbeat, before it counts as dead

// Control messages and waits.
inline constexpr std::size_t kControlValueBytes = 3 * kMiB;  // torch's store hangs up at 8 MiB
inline constexpr std::int64_t kMessageParts = 4096;          // each of that size
inline constexpr std::size_t kFailureBytes = kMiB;           // of a message that tells of one
inline constexpr std::chrono::seconds kDefaultTimeout{1800};
inline constexpr int kHeartbeatsPerTimeout = 8;  // of a call that waits while there is progress
inline constexpr std::chrono::microseconds kShortestSleep{50};
inline constexpr std::chrono::milliseconds kPollInterval{50};
inline constexpr std::chrono::milliseconds kShortestAbortCheckInterval{5};
inline constexpr std::chrono::milliseconds kLongestAbortCheckInterval{200};
inline constexpr std::chrono::seconds kGrace{2};  // to tell the other ranks, past the deadline
// Each rank leaves the store so long, for every rank of the job, between two looks for a message.
inline constexpr std::chrono::microseconds kStoreTimePerLook{20};
inline constexpr int kSectionNodes = 32;  // of a state's tree, on average
// Past this for all ranks together, they read the manifest themselves and spare rank 0's store.
inline constexpr std::int64_t kBroadcastBytes = 64 * kMiB;
inline constexpr std::size_t kListingPage = 1000;
inline constexpr std::size_t kSampledFiles = 16;  // to tell that a directory is shared
inline constexpr int kUnlistedFilesTried = 64;
// All holders read what is replicated. Above this many, its small tensors go in few files.
inline constexpr std::size_t kFewHolders = 16;
inline constexpr std::size_t kSampledPieces = 4;  // to tell that two ranks read the same
inline constexpr int kAttemptsInRace = 5;
inline constexpr int kSourcesTried = 3;  // hosts, for a block that is damaged
inline constexpr std::size_t kCachedPlans = 4;
inline constexpr std::size_t kItemsInMessage = 8;
inline constexpr std::size_t kFoldersForHint = 64;

}  // namespace shardkeep::limits
