// Dispatch and combine have a second kernel each, for the arrays that engines pass. A batch of a few hundred
// tokens takes about as long as fetching a kernel's code and parameters, so these keep both short. blockIdx.y
// picks a token, and the CTAs along x share its row.
#pragma once

#include "device/launch.cuh"
#include "moe/plan.h"

namespace kv::cuda {

constexpr int64_t kMaxGridRows = 65535;
constexpr int kMinRowBytes = 512;  // a vector for each lane of a warp

// Whether each row is whole, aligned 16-byte vectors, at a stride that fits 32 bits.
inline bool has_usual_rows(const View& view) {
  const int64_t row_bytes = view.shape[1] * view.itemsize;
  return view.strides[1] == view.itemsize && (uint64_t(view.data) | view.strides[0] | row_bytes) % 16 == 0 &&
         uint64_t(view.strides[0] | row_bytes) <= kMaxIndex;
}

inline bool is_dense(const View& view, DType type) {
  return view.dtype == type && view.is_contiguous() && uint64_t(view.data) % view.itemsize == 0;
}

// CTAs of whole warps that divide `row_threads` evenly, for each of `rows` rows.
inline Grid even_grid(int64_t rows, int64_t row_threads, int64_t most_threads) {
  const int64_t ctas = ceil_div(row_threads, most_threads), warps = ceil_div(row_threads, 32 * ctas);
  return {dim3(unsigned(ctas), unsigned(rows)), unsigned(32 * warps), 0, true};
}

// Returns false if the call needs the general kernel.
bool try_usual_combine(const CombineJob& job, Launch& launch);

}  // namespace kv::cuda
