#pragma once

#include "plan/sparse.h"

namespace kv::cpu {

void sparse_block_table(const SparseJob& job);

}  // namespace kv::cpu
