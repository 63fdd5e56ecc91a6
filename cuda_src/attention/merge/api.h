#pragma once

#include "attention/merge/plan.h"
#include "core/launch.h"

namespace kv {

// For a checked call whose results are set.
void merge_attention(const MergeCall& call, Launch& launch);

}  // namespace kv
