#pragma once

#include "core/launch.h"
#include "attention/merge/plan.h"

namespace kv::cuda {

void merge_attention(const MergePlan& plan, Launch& launch);

}  // namespace kv::cuda
