// The rotary kernels. The job has tokens, its indices lie on the launch's GPU, and that is current.
#pragma once

#include "core/launch.h"
#include "rotary/plan.h"

namespace kv::cuda {

// The condition that rules out fused_write, or null. Only this one takes a job whose indices lie anywhere.
const char* fused_write_needs(const RotateJob& job);

// All of the job in one kernel.
void fused_write(const RotateJob& job, Launch& launch);

// Norms and rotates the job's queries or keys into `dst`, which may be the same array and is not empty.
void rotate(const RotateJob& job, const Heads& heads, const View& dst, Launch& launch);

// The same, one number at a time.
void rotate_scalars(const RotateJob& job, const Heads& heads, const View& dst, Launch& launch);

}  // namespace kv::cuda
