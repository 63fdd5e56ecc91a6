#pragma once

#include "attention/merge/plan.h"
#include "core/launch.h"

namespace kv::cuda {

void merge_attention(const MergePlan& plan, Launch& launch);

}  // namespace kv::cuda
