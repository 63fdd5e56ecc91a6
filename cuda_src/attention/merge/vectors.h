#pragma once

#include "attention/merge/plan.h"
#include "core/launch.h"

namespace kv::cuda {

// Launches the kernel for usual calls, or returns false if it can't take this one.
bool try_merge_vectors(const MergePlan& plan, Launch& launch);

}  // namespace kv::cuda
