#pragma once

#include "core/launch.h"
#include "plan/merge.h"

namespace kv {

// For a checked call whose results are set.
void merge_attention(const MergeCall& call, Launch& launch);

}  // namespace kv
