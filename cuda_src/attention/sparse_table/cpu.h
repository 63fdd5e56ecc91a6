#pragma once

#include "attention/sparse_table/plan.h"

namespace kv::cpu {

void sparse_block_table(const SparseJob& job);

}  // namespace kv::cpu
