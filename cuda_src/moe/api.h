// Entry points of the mixture-of-experts operations. Each takes a job that moe/plan.h has checked, checks
// its host indices, and runs it on the launch's device.
#pragma once

#include "core/launch.h"
#include "moe/plan.h"

namespace kv {

size_t moe_prepare_scratch_bytes(const PrepareJob& job, const Launch& launch);
void moe_prepare(PrepareJob& job, Launch& launch);
void moe_dispatch(DispatchJob& job, Launch& launch);
void moe_dispatch_scaled(ScaledDispatchJob& job, Launch& launch);
void moe_combine(CombineJob& job, Launch& launch);

}  // namespace kv
