// Which kernel takes a call with value_dim or with slots.
#pragma once

#include "attention/cuda/schedule.h"
#include "core/launch.h"

namespace kv {

struct LatentPlan {
  const char* obstacle = nullptr;  // what these kernels need and the call lacks; others then take it
  size_t scratch_bytes = 0;
};

// For a checked call whose results are set. Its queries are not empty, and not fp8.
LatentPlan plan_latent(const AttentionCall& call, GpuShape gpu);

namespace cuda {

// For a plan without an obstacle. The call's indices lie on the launch's GPU.
void latent_attention(const AttentionCall& call, const LatentPlan& plan, void* scratch, Launch& launch);

}  // namespace cuda
}  // namespace kv
