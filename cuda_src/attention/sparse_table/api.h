#pragma once

#include "attention/sparse_table/plan.h"
#include "core/launch.h"

namespace kv {

// Takes a job that plan_sparse has checked, checks its host indices, and runs it on the launch's device.
void sparse_block_table(SparseJob& job, Launch& launch);

}  // namespace kv
