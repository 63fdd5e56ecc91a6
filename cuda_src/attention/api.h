#pragma once

#include "attention/cuda/latent/dispatch.h"
#include "attention/cuda/schedule.h"
#include "core/launch.h"

namespace kv {

struct AttentionPlan {
  bool is_latent = false;  // whether `latent` runs the call, or else `schedule`
  LatentPlan latent;
  AttentionSchedule schedule;
  size_t scratch_bytes = 0;

  bool uses_tensor_cores() const { return is_latent || schedule.tensor_dim; }
};

// For a checked call whose results are set. On the host there is nothing to plan, and no scratch.
AttentionPlan prepare_attention(const AttentionCall& call, const Launch& launch);

// Paged or sparse attention. `scratch` has plan.scratch_bytes on the launch's GPU.
void attend(AttentionCall& call, const AttentionPlan& plan, void* scratch, Launch& launch);

}  // namespace kv
