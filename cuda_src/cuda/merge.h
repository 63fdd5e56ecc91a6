#pragma once

#include "core/launch.h"
#include "plan/merge.h"

namespace kv::cuda {

void merge_attention(const MergePlan& plan, Launch& launch);

}  // namespace kv::cuda
