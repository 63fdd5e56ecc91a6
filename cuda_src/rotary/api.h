// The entry point of rotate_and_write. It takes a job that rotary/plan.h has checked, and runs it on the
// launch's device, where the tokens lie.
#pragma once

#include "core/launch.h"
#include "rotary/plan.h"

namespace kv {

size_t rotate_scratch_bytes(const RotateJob& job, const Launch& launch);
void rotate_and_write(RotateJob& job, Launch& launch);

}  // namespace kv
