#pragma once

#include "attention/cuda/schedule.h"
#include "core/launch.h"

namespace kv {

// For a checked call whose results are set. On the host there is nothing to schedule, and no scratch.
AttentionSchedule prepare_attention(const AttentionCall& call, const Launch& launch);

// `scratch` has schedule.scratch_bytes on the launch's GPU.
void paged_attention(AttentionCall& call, const AttentionSchedule& schedule, void* scratch, Launch& launch);

}  // namespace kv
