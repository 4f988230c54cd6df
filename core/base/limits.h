// Every size and time bound of the core, in the namespace `limits`. There are two sorts:
//
// - format_limits.h has what a checkpoint may hold. Lowering one makes old checkpoints unreadable.
// - tuning.h has buffer sizes, waits and display widths. No checkpoint depends on their values.
#pragma once

#include "base/format_limits.h"
#include "base/tuning.h"
