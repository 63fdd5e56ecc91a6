// rotate_and_write as both back ends see it, and its arithmetic.
#pragma once

#include <cmath>

#include "core/cache.h"
#include "core/index_array.h"
#include "core/number.h"

namespace kv {

constexpr int kMaxKeyPieces = 8;

// The queries or the keys: arrays [n, head, dim] of one dtype, to be joined along dim.
struct Heads {
  View pieces[kMaxKeyPieces];
  int num_pieces;  // 0 without a query
  View norm;
  bool has_norm;
  int64_t dim, first_rotated;  // set by plan_rotation

  DType dtype() const { return pieces[0].dtype; }
  int64_t count() const { return pieces[0].shape[1]; }
};

struct RotateJob {
  const Cache* cache;
  int64_t layer;
  Heads query, key;
  View value;  // not read for a cache without values
  View slots, positions, cos_sin;
  int64_t offset;
  bool interleaved;
  float eps;
  View out;
  void* scratch;  // rotate_scratch_bytes() of GPU memory

  int64_t num_tokens() const { return slots.shape[0]; }
  int64_t num_pairs() const { return cos_sin.shape[1] / 2; }
  bool has_query() const { return query.num_pieces && query.pieces[0].size(); }
};

// Checks the inputs, and completes `query` and `key`.
void plan_rotation(RotateJob& job, const char* op);

// The joined keys as a row-major array at `data`.
View joined_keys(const RotateJob& job, void* data);

// Turns (x, y) by an angle. Each product and each sum is rounded.
KV_HD void rotate_pair(float& x, float& y, float cos, float sin) {
#ifdef __CUDA_ARCH__
  const float turned = __fsub_rn(__fmul_rn(x, cos), __fmul_rn(y, sin));
  y = __fadd_rn(__fmul_rn(y, cos), __fmul_rn(x, sin));
#else
  const float turned = x * cos - y * sin;
  y = y * cos + x * sin;
#endif
  x = turned;
}

// What a norm multiplies a head by. Its float32 squares are added in float64, so that their order hardly
// matters.
KV_HD float norm_factor(double sum_of_squares, int64_t dim, float eps) {
  return 1 / sqrtf(float(sum_of_squares) / float(dim) + eps);
}

}  // namespace kv
