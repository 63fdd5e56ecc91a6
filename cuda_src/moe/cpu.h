// The mixture-of-experts operations on the host. Indices come checked, as row-major vectors.
#pragma once

#include "moe/plan.h"

namespace kv::cpu {

// `experts` holds each route's local expert, or -1.
void moe_prepare(const PrepareJob& job, const std::vector<int32_t>& experts);

// `row_tokens` is the input permutation of the rows in use.
void moe_dispatch(const DispatchJob& job, const std::vector<int32_t>& route_rows,
                  const std::vector<int32_t>& row_tokens);
void moe_dispatch_scaled(const ScaledDispatchJob& job, const std::vector<int32_t>& route_rows,
                         const std::vector<int32_t>& row_tokens);

void moe_combine(const CombineJob& job, const std::vector<int32_t>& route_rows);

}  // namespace kv::cpu
