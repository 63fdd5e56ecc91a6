#pragma once

#include "attention/sparse_table/plan.h"
#include "core/launch.h"

namespace kv::cuda {

// Every array lies on the launch's GPU, which is current. There is at least one head and one sequence.
void sparse_block_table(const SparseJob& job, Launch& launch);

}  // namespace kv::cuda
