// Operations on indices alone.
#pragma once

#include "core/launch.h"
#include "indices/table_slots.h"

namespace kv {

// Checked indices as kernels read them: int32 or int64, on the launch's GPU, which must be current. Host
// indices are uploaded, and unsigned ones are widened into scratch memory, so that no other kernel pays for
// telling types apart. A uint64 that int64 can't hold becomes the largest int64. At most three axes.
View kernel_indices(Launch& launch, const View& indices, const char* argument);

// Checks the inputs' shapes.
void plan_table_slots(const SlotsJob& job, const char* op);

// Takes a job that plan_table_slots has checked, checks its host indices, and runs it on the launch's device.
void table_slots(SlotsJob& job, Launch& launch);

}  // namespace kv
