#pragma once

#include "core/launch.h"
#include "attention/cuda/schedule.h"

namespace kv::cuda {

// All of the call's arrays lie on the launch's GPU, and `scratch` has schedule.scratch_bytes.
void paged_attention(const AttentionCall& call, const AttentionSchedule& schedule, void* scratch,
                     Launch& launch);

}  // namespace kv::cuda
