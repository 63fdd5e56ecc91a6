#pragma once

#include "copy/plan/plan.h"
#include "core/launch.h"

namespace kv::cpu {

// The least work that is worth waking a thread for.
constexpr int64_t kGrainBytes = 256 << 10;

// Runs a move between host arrays, with its ids in `host_ids`.
void run_move(const Launch& launch, const Move& move, const int32_t* host_ids);

// The part of run_move for Work::kRows.
void run_rows(const Launch& launch, const Move& move, const int32_t* host_ids);

// The part of run_move for Shape::kElements.
void convert(const Plan& plan, const int32_t* host_ids);

}  // namespace kv::cpu
