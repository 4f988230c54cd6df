// Keeps a data loader's worker alive while its trainer saves the last step.
//
// torchrun signals a rank's whole process group, and Slurm every process of the job. A worker that
// died of it would break the training loop before that reached its save.
#pragma once

#include <vector>

namespace shardkeep {

/// Called in the worker. From now on, when one of these signals comes:
///
/// - from the `trainer` process, which is how a loader ends its workers, it exits quietly;
/// - from elsewhere, while the trainer catches that signal, it works on until the trainer has gone;
/// - otherwise it dies of the signal, as before.
void outlive_signals(int trainer, const std::vector<int>& signals);

}  // namespace shardkeep
