#pragma once

#include "attention/merge/plan.h"

namespace kv::cpu {

void merge_attention(const MergePlan& plan);

}  // namespace kv::cpu
