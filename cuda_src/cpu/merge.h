#pragma once

#include "plan/merge.h"

namespace kv::cpu {

void merge_attention(const MergePlan& plan);

}  // namespace kv::cpu
