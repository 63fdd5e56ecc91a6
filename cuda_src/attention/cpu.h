#pragma once

#include "attention/problem.h"

namespace kv::cpu {

// For a checked call. The result does not depend on the number of threads.
void paged_attention(const AttentionCall& call);

}  // namespace kv::cpu
