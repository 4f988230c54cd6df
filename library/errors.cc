// The library's words for the ways out of a failure. A situation that is not listed gets none.
#include "errors.h"

#include <mutex>

#include "base/advice.h"

namespace shardkeep {

CheckpointError to_public(const Error& error) {
  const ErrorDetails& details = error.details();
  return {error.what(),
          {.kind = kind_of(details.code),
           .key = details.key,
           .rank = details.rank,
           .path = details.path}};
}

void use_library_advice() {
  static std::once_flag once;
  std::call_once(once, [] {
    set_advice({
        {Advice::RaiseTimeout, "raise Options::timeout"},
        {Advice::ActAlone, "every rank must make the call; a default Rank acts alone"},
        {Advice::PassSamePath,
         "pass the same path on all, or a default Rank for a checkpoint of one rank alone"},
        {Advice::PreferNative, "move one of them to a folder of its own"},
        {Advice::PreferStock, "move one of them to a folder of its own"},
        {Advice::PreferEither, "choose one with the command `shardkeep convert --prefer`"},
        {Advice::PreferOnLoad, "move that file away before a load"},
        {Advice::JoinGroup, "if others hold the rest, pass each its Rank"},
        {Advice::MarkPerRankOrSharded,
         "give it the whole tensor's shape and one dtype on all ranks"},
        {Advice::Cast, "set Options::cast to convert it"},
        {Advice::ReceiveAnything, "list() gives the names of the saved tensors"},
        {Advice::SkipOrListPerRank, "only Python can load it on this layout"},
        {Advice::ListPerRank, "only Python can load it on this layout"},
        {Advice::ChooseVersion, "Options::from_rank names the rank whose version to take"},
        {Advice::ChooseSavedRank, "choose one of those ranks"},
        {Advice::Rename, "list() gives the saved names"},
        {Advice::ChooseStep, "pass the directory of a step"},
        {Advice::LeaveStepOut, "check the path"},
        {Advice::LoadDirectly,
         "pass the root of the run, read that with load(), or give a new run a directory of its "
         "own"},
        {Advice::StartNewRun,
         "check the path, or set RestoreOptions::missing_ok to start a new run"},
        {Advice::FallBack, "to pass over damaged steps, set RestoreOptions::fall_back"},
        {Advice::RollBack,
         "go on from restore(), go back with RestoreOptions::step, or give a new run a root of its "
         "own"},
        {Advice::KeepRanking,
         "leave RunOptions::best as it is by default, or give a new run a root of its own"},
        {Advice::SameSchedule, "set the same RunOptions::every on all"},
        {Advice::ManageAlone, "make a manager of its own, with a default Rank"},
    });
  });
}

}  // namespace shardkeep
