// One consumer thread's online softmax.
//
// As wgmma lays them out, lane i has rows i / 4 and i / 4 + 8 of its warp's 16, and of every 8 keys the pair
// from 2 * (i % 4). A mask has a bit for each of those keys.
#pragma once

#include "attention/cuda/epilogue.cuh"
#include "attention/cuda/sm90/masks.cuh"

namespace kv::cuda::sm90 {

__device__ __forceinline__ int own_row(int half) {
  return threadIdx.x % 128 / 32 * 16 + half * 8 + threadIdx.x % 32 / 4;
}

template <int kKeys>
class Softmax {
 public:
  using Scores = float[kKeys / 8][4];

  RowState states[2];  // each row_sum is the lane's own until the end

  __device__ __forceinline__ Softmax(const Params& params, const RowTile& rows, KeyRange keys,
                                     const RowTile& item_tile)
      : params_(params), modifiers_(item_tile) {
    const AttentionProblem& problem = params.problem;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const KeyRange seen =
          problem.range_of(rows, problem.query_of(rows, min(own_row(half), rows.num_rows - 1)));
      seen_[half] = {max(seen.begin, keys.begin), min(seen.end, keys.end)};
    }
    common_ = {__reduce_max_sync(kAllLanes, max(seen_[0].begin, seen_[1].begin)),
               __reduce_min_sync(kAllLanes, min(seen_[0].end, seen_[1].end))};
    if (rarely(problem.tree_nodes)) common_.end = warp_uniform(problem.before_tree(rows, common_).end);
    factors_[0] = factors_[1] = problem.score_factor * params.head_scale(0, rows.kv_head);
    scales_first_ = problem.cap_factor != 0 || problem.has_slopes || !(factors_[0] > kSmallestFoldedFactor);
  }

  // For queries that were divided by these powers of two.
  __device__ __forceinline__ void scale_rows(const float (&row_scales)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) factors_[half] *= row_scales[half];
    scales_first_ =
        __any_sync(kAllLanes, scales_first_ || !(fminf(factors_[0], factors_[1]) > kSmallestFoldedFactor));
  }

  // From the products of the tile that starts at `first_key` to weights. Returns whether the sums of values
  // must be multiplied by `rescale`.
  __device__ __forceinline__ bool weigh(Scores& scores, int first_key, uint32_t present,
                                        float (&rescale)[2]) {
    // Usually the factor is folded into the exponent's subtraction, and the mask is not needed.
    if (scales_first_) {
      scale(scores);
      if (params_.problem.has_slopes) modifiers_.add_alibi(params_.problem, first_key, scores);
    }
    if (present != kAllKeys || first_key < common_.begin || first_key + kKeys > common_.end)
      mask(scores, first_key, present);

    // Raise row_max only if a score has outgrown it by much.
    float largest[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float pair[2] = {scores[0][2 * half], scores[0][2 * half + 1]};
#pragma unroll
      for (int i = 2; i < kKeys / 4; ++i) pair[i % 2] = fmaxf(pair[i % 2], scores[i / 2][2 * half + i % 2]);
      largest[half] = __fmul_rn(fmaxf(pair[0], pair[1]), folded_factor(half));
    }
    const bool outgrown = __any_sync(
        kAllLanes, fmaxf(largest[0] - states[0].row_max, largest[1] - states[1].row_max) > kRescaleThreshold);
    if (outgrown) {
      bool is_huge = false;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float new_max = quad_max(fmaxf(largest[half], states[half].row_max));
        rescale[half] = states[half].raise_max(new_max);
        is_huge |= fabsf(new_max) > kLargestFoldedScore && new_max != kEmptyRowMax;
      }
      if (!scales_first_ && __any_sync(kAllLanes, is_huge)) {
        scale(scores);
        scales_first_ = true;
      }
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float pair[2] = {states[half].row_sum, 0};
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = fast_exp2(fmaf(score, folded_factor(half), -states[half].row_max));
        pair[i % 2] += score;
      }
      states[half].row_sum = pair[0] + pair[1];
    }
    return outgrown;
  }

 private:
  static constexpr uint32_t kAllKeys = uint32_t((uint64_t{1} << kKeys / 4) - 1);
  // A folded score is not rounded, as row_max was. Past this size they could differ by enough to matter.
  static constexpr float kLargestFoldedScore = 1024;

  // Folding needs a factor that keeps the order of the scores, and that of a masked one at -inf.
  static constexpr float kSmallestFoldedFactor = 0x1p-126f;

  __device__ __forceinline__ float folded_factor(int half) const {
    return scales_first_ ? 1 : factors_[half];
  }

  // The mask of the lane's keys that come before `key`, which counts from the tile's first.
  static __device__ __forceinline__ uint32_t keys_before(int key) {
    key = min(max(key, 0), kKeys);
    const int count = key / 8 * 2 + min(max(key % 8 - int(threadIdx.x % 4) * 2, 0), 2);
    return __funnelshift_lc(~0u, 0, count);
  }

  __device__ __forceinline__ void scale(Scores& scores) const {
    const float cap = params_.problem.cap_factor;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i)
      scores[i / 4][i % 4] = __fmul_rn(scores[i / 4][i % 4], factors_[i % 4 / 2]);
    if (cap == 0) return;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i / 4][i % 4] = cap * fast_tanh(scores[i / 4][i % 4]);
  }

  __device__ __forceinline__ void mask(Scores& scores, int first_key, uint32_t present) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t visible =
          present & keys_before(seen_[half].end - first_key) & ~keys_before(seen_[half].begin - first_key);
      if (rarely(params_.problem.tree_nodes))
        visible &= ~modifiers_.hidden_by_tree(params_.problem, first_key, half);
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        if (!(visible & 1u << i)) scores[i / 2][2 * half + i % 2] = -INFINITY;
      }
    }
  }

  const Params& params_;
  RowModifiers<kKeys> modifiers_;
  KeyRange seen_[2];
  KeyRange common_;  // the keys that all of the warp's rows see
  float factors_[2];
  bool scales_first_;
};

}  // namespace kv::cuda::sm90
