#pragma once

#include "core/launch.h"
#include "attention/merge/plan.h"

namespace kv {

// For a checked call whose results are set.
void merge_attention(const MergeCall& call, Launch& launch);

}  // namespace kv
