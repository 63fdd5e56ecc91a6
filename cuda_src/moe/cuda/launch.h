// The mixture-of-experts kernels. Every array of a job lies on the launch's GPU, which is current.
#pragma once

#include "core/launch.h"
#include "moe/plan.h"

namespace kv::cuda {

size_t moe_prepare_scratch_bytes(const PrepareJob& job);
void moe_prepare(const PrepareJob& job, Launch& launch);

// The results of these three are not empty.
void moe_dispatch(const DispatchJob& job, Launch& launch);
void moe_dispatch_scaled(const ScaledDispatchJob& job, Launch& launch);
void moe_combine(const CombineJob& job, Launch& launch);

}  // namespace kv::cuda
