#pragma once

#include "rotary/plan.h"

namespace kv::cpu {

// Norms and rotates the job's queries or keys into `dst`, which may be the same array. `positions` are
// checked.
void rotate(const RotateJob& job, const Heads& heads, const std::vector<int32_t>& positions, const View& dst);

}  // namespace kv::cpu
