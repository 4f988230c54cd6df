// The ways out of a failure that depend on the front end.
//
// The core says what went wrong. How to get past it is often an option, which Python, the command
// and the C++ library each spell in their own way, or lack. So each front end supplies those words.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace shardkeep {

/// The situations for which a front end may have advice.
enum class Advice : std::uint8_t {
  /// The call needs more time.
  RaiseTimeout,
  /// The same, for a call that waits as long as any rank makes progress.
  RaiseProgressTimeout,
  /// Some ranks did not make the call, so the caller may have meant it for one.
  ActAlone,
  /// Ranks cannot connect to each other.
  NameNetwork,
  /// The ranks have passed different paths.
  PassSamePath,
  /// A folder holds both a model's weights and a checkpoint of shardkeep's.
  PreferNative,
  /// A folder holds both a model's weights and a checkpoint of stock DCP's.
  PreferStock,
  /// Stock DCP has saved to a directory after shardkeep did.
  PreferEither,
  /// A save has gone to a folder that holds a model's weights.
  PreferOnLoad,
  /// A process that saves alone holds only a part of some tensor.
  JoinGroup,
  /// Replicas differ, although the caller has not said that they would.
  MarkPerRank,
  /// The ranks give one tensor different shapes or dtypes.
  MarkPerRankOrSharded,
  /// A second copy was asked for on a directory that all ranks share.
  CopiesArePrivate,
  /// A tensor has another dtype than the saved one.
  Cast,
  /// The same, where the tensor is JAX's and has half the width of the saved 64 bits.
  CastNarrowed,
  /// A quantized tensor would lose its scales.
  Dequantize,
  /// A random key is of another generator than the saved one.
  SameKeyType,
  /// An entry is of another kind than the saved one.
  ReceiveAnything,
  /// Per-rank state cannot go back to its ranks.
  SkipOrListPerRank,
  /// The same, where it cannot be left as it is.
  ListPerRank,
  /// Large replicas differed, and the layout has changed.
  ChooseVersion,
  /// The rank that the caller has chosen saved no version.
  ChooseSavedRank,
  /// The checkpoint has keys that the state lacks.
  IgnoreUnexpected,
  /// The checkpoint lacks only the optimizer state of some parameters.
  StartMomentsFresh,
  /// The checkpoint lacks keys of the state.
  Rename,
  /// Two entries would get one name.
  RenameOrExclude,
  /// Policy::refuses_doubtful_loads has made an error of a warning.
  StrictRefuses,
  /// A run has steps, but none can be taken unasked.
  ChooseStep,
  /// A step was asked for at a path that is no run.
  LeaveStepOut,
  /// The best step was asked for, and none has a metric.
  RecordMetric,
  /// The best step was asked for, and the run does not say which end is best.
  AskManagerForBest,
  /// A manager finds a checkpoint in its root that is not one of its steps.
  LoadDirectly,
  /// A manager has nothing to restore.
  StartNewRun,
  /// The step to restore is damaged.
  FallBack,
  /// A step is saved below one that is there already.
  RollBack,
  /// A manager ranks the metric in another way than its run does.
  KeepRanking,
  /// The ranks would save at different steps.
  SameSchedule,
  /// A manager was called from within one of its own calls.
  WatchSignal,
  /// A forked process has used a manager of several ranks.
  ManageAlone,
};

using AdviceTable = std::map<Advice, std::string>;

/// Sets the front end's words for all later messages of this program. Any thread may call it.
void set_advice(AdviceTable table);

/// `lead` and the front end's words, for the end of a message. Empty if it has no advice.
std::string advice(Advice situation, const char* lead = "; ");

}  // namespace shardkeep
